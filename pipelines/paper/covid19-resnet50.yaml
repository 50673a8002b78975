# COVID-19 with ResNet-50, after the FedVG paper. It needs a GPU, and has never been run at full size.
# Unpack the data beside this file, or pass data=FOLDER.
base:
  data: {name: ./COVID-19_Radiography_Dataset, size: 224}
  model: {name: resnet50, pretrained: true}
  clients: 20
  clients_per_round: 2
  rounds: 200
  local: {epochs: 5, batch_size: 32, lr: 0.01}
methods:
  FedAvg: {}
  Uniform: {weighting: uniform}
  FedVG: {weighting: {kind: fedvg, batch_size: 32}}
grid: {partition.alpha: [100, 10, 1, 0.1, 0.05]}
