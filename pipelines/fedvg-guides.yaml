# Does FedVG hold with a poor guide set?
base:
  data: {name: bloodmnist}
  partition: {alpha: 0.05}
  rounds: 20
  clients_per_round: 5
  local: {lr_schedule: cosine, lr: 0.1}
  evaluate: {every: 5}
methods:
  Uniform: {weighting: uniform}
  FedVG: {weighting: {kind: fedvg, max_samples: 256}}
  Small guide: {weighting: {kind: fedvg, max_samples: 16}}
  Imbalanced guide: {weighting: {kind: fedvg, max_samples: 256, imbalance: 0.5}}
  Shifted guide: {weighting: {kind: fedvg, max_samples: 256, shift: 1}}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
metric: test_balanced_accuracy
