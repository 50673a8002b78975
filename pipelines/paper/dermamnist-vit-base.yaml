# DermaMNIST with ViT-B/16, after the FedVG paper. It needs a GPU, and has never been run at full size.
base:
  data: {name: dermamnist}
  model: {name: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k, pretrained: true}
  clients: 20
  clients_per_round: 2
  rounds: 200
  local: {epochs: 5, batch_size: 32, lr: 0.01}
methods:
  FedAvg: {}
  Uniform: {weighting: uniform}
  FedVG: {weighting: {kind: fedvg, batch_size: 32}}
grid: {partition.alpha: [100, 10, 1, 0.1, 0.05]}
