# What do more local epochs buy, and at what price when each client has two or three classes?
# LeNet has no BatchNorm, so drift is the only effect of skew.
base:
  data: {name: bloodmnist}
  model: {name: lenet}
  rounds: 10
  clients_per_round: 5
  evaluate: {every: 5}
methods:
  FedAvg: {}
  FedProx: {algorithm: {kind: fedprox, mu: 0.1}}
  SCAFFOLD: {algorithm: scaffold}
grid:
  local.epochs: [1, 2, 4]
  partition.kind: [iid, shards]
seeds: [0, 1, 2, 3, 4, 5, 6]
