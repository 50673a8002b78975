# Five schedules on very unequal devices, for the same simulated time. left_out.py shows whom each one neglects.
base:
  data: {name: bloodmnist}
  rounds: 1000 # The budget ends a run first.
  stop: {sim_seconds: 120}
  clients_per_round: 5
  devices: {sigma: 1}
  local: {lr: 0.03}
methods:
  Sync: {}
  Timeout: {schedule: {kind: timeout, seconds: 5}}
  Quorum: {schedule: {kind: quorum, fraction: 0.6}}
  FedAsync: {schedule: {kind: fedasync}}
  FedBuff: {schedule: {kind: fedbuff}}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
metric: test_balanced_accuracy
target_accuracy: 0.75
