# Centralised training on as many images as a run of skew.yaml sees: five passes over the data.
base:
  clients: 1
  rounds: 5
  local: {lr_schedule: cosine, lr: 0.03}
  evaluate: {every: 5}
methods:
  Centralised: {}
grid: {data.name: [bloodmnist, dermamnist]}
seeds: [0, 1, 2]
metric: test_balanced_accuracy
