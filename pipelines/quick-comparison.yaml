# Four schedules on the offline digits with very unequal devices, for the same simulated time. About a minute.
base:
  rounds: 1000
  stop: {sim_seconds: 30}
  devices: {sigma: 1}
methods:
  Sync: {}
  Timeout: {schedule: {kind: timeout, seconds: 1}}
  Quorum: {schedule: {kind: quorum, fraction: 0.7}}
  FedAsync: {schedule: {kind: fedasync}}
seeds: [0, 1, 2, 3, 4, 5, 6]
target_accuracy: 0.9
