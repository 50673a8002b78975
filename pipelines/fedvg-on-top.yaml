# Do FedVG's weights help FedProx and SCAFFOLD, at the rate that was tuned for those two?
base:
  data: {name: bloodmnist}
  partition: {alpha: 0.05}
  rounds: 20
  clients_per_round: 5
  local: {lr_schedule: cosine, lr: 0.03}
  evaluate: {every: 5}
methods:
  Size weights: {}
  FedVG: {weighting: {kind: fedvg, max_samples: 256}}
grid: {algorithm.kind: [fedprox, scaffold]}
seeds: [0, 1, 2, 3, 4, 5]
metric: test_balanced_accuracy
