# Which method copes with label skew? Each has its best settings from skew-tuning.yaml.
base:
  rounds: 20
  clients_per_round: 5
  local: {lr_schedule: cosine, lr: 0.03}
  evaluate: {every: 5}
methods:
  FedAvg: {}
  Uniform: {weighting: uniform, local.lr: 0.1}
  FedProx: {algorithm: {kind: fedprox, mu: 0.01}}
  SCAFFOLD: {algorithm: scaffold}
  FedDyn: {algorithm: {kind: feddyn, alpha: 0.1}}
  Elastic: {algorithm: {kind: elastic, tau: 0.2}}
  FedVG: {weighting: {kind: fedvg, max_samples: 256}, local.lr: 0.1}
grid:
  data.name: [bloodmnist, dermamnist]
  partition.alpha: [0.5, 0.05]
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
metric: test_balanced_accuracy
