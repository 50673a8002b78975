# Four candidates for each method of skew.yaml, on a seed and a skew that it does not use.
# A method's winner has the best mean validation score over the two data sets.
base:
  rounds: 20
  clients_per_round: 5
  local: {lr_schedule: cosine}
  evaluate: {every: 20}
  seed: 100
  partition: {alpha: 0.15}
methods:
  FedAvg 0.01: {local.lr: 0.01}
  FedAvg 0.03: {local.lr: 0.03}
  FedAvg 0.1: {local.lr: 0.1}
  FedAvg 0.3: {local.lr: 0.3}
  Uniform 0.01: {weighting: uniform, local.lr: 0.01}
  Uniform 0.03: {weighting: uniform, local.lr: 0.03}
  Uniform 0.1: {weighting: uniform, local.lr: 0.1}
  Uniform 0.3: {weighting: uniform, local.lr: 0.3}
  FedProx 0.03 mu 0.01: {algorithm: {kind: fedprox, mu: 0.01}, local.lr: 0.03}
  FedProx 0.03 mu 0.3: {algorithm: {kind: fedprox, mu: 0.3}, local.lr: 0.03}
  FedProx 0.1 mu 0.01: {algorithm: {kind: fedprox, mu: 0.01}, local.lr: 0.1}
  FedProx 0.1 mu 0.3: {algorithm: {kind: fedprox, mu: 0.3}, local.lr: 0.1}
  SCAFFOLD 0.01: {algorithm: scaffold, local.lr: 0.01}
  SCAFFOLD 0.03: {algorithm: scaffold, local.lr: 0.03}
  SCAFFOLD 0.1: {algorithm: scaffold, local.lr: 0.1}
  SCAFFOLD 0.3: {algorithm: scaffold, local.lr: 0.3}
  FedDyn 0.03 alpha 0.01: {algorithm: {kind: feddyn, alpha: 0.01}, local.lr: 0.03}
  FedDyn 0.03 alpha 0.1: {algorithm: {kind: feddyn, alpha: 0.1}, local.lr: 0.03}
  FedDyn 0.1 alpha 0.01: {algorithm: {kind: feddyn, alpha: 0.01}, local.lr: 0.1}
  FedDyn 0.1 alpha 0.1: {algorithm: {kind: feddyn, alpha: 0.1}, local.lr: 0.1}
  Elastic 0.03 tau 0.5: {algorithm: {kind: elastic, tau: 0.5}, local.lr: 0.03}
  Elastic 0.03 tau 0.2: {algorithm: {kind: elastic, tau: 0.2}, local.lr: 0.03}
  Elastic 0.1 tau 0.5: {algorithm: {kind: elastic, tau: 0.5}, local.lr: 0.1}
  Elastic 0.1 tau 0.2: {algorithm: {kind: elastic, tau: 0.2}, local.lr: 0.1}
  FedVG 0.01: {weighting: {kind: fedvg, max_samples: 256}, local.lr: 0.01}
  FedVG 0.03: {weighting: {kind: fedvg, max_samples: 256}, local.lr: 0.03}
  FedVG 0.1: {weighting: {kind: fedvg, max_samples: 256}, local.lr: 0.1}
  FedVG 0.3: {weighting: {kind: fedvg, max_samples: 256}, local.lr: 0.3}
grid: {data.name: [bloodmnist, dermamnist]}
metric: val_balanced_accuracy
