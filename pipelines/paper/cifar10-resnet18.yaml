# CIFAR-10 with ResNet-18, after the FedVG paper. It needs a GPU, and has never been run at full size.
base:
  data: {name: cifar10}
  model: {name: resnet18, pretrained: true}
  clients: 100
  clients_per_round: 10
  rounds: 200
  local: {epochs: 5, batch_size: 32, lr: 0.01}
methods:
  FedAvg: {}
  Uniform: {weighting: uniform}
  FedVG: {weighting: fedvg}
grid: {partition.alpha: [100, 10, 1, 0.1, 0.05]}
