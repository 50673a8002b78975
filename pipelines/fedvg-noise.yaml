# Does FedVG find the clients with bad labels? Six of the twenty have 80% of theirs wrong.
base:
  data: {name: bloodmnist}
  partition: {alpha: 0.05, noisy_clients: 0.3, label_noise: 0.8}
  rounds: 20
  clients_per_round: 5
  local: {lr_schedule: cosine, lr: 0.1}
  evaluate: {every: 5}
methods:
  Uniform: {weighting: uniform}
  FedVG: {weighting: {kind: fedvg, max_samples: 256}}
seeds: [0, 1, 2, 3, 4, 5]
metric: test_balanced_accuracy
