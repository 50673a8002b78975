# DermaMNIST with ResNet-50, after the FedVG paper. It needs a GPU, and has never been run at full size.
base:
  data: {name: dermamnist}
  model: {name: resnet50, pretrained: true}
  clients: 20
  clients_per_round: 2
  rounds: 200
  local: {epochs: 5, batch_size: 32, lr: 0.01}
methods:
  FedAvg: {}
  Uniform: {weighting: uniform}
  FedVG: {weighting: fedvg}
grid: {partition.alpha: [100, 10, 1, 0.1, 0.05]}
