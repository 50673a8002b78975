# FedProx's μ, local epochs E and top-Q's share, for small devices on slow uplinks, under a budget of simulated time.
# More epochs and a larger Q each make a round longer, so each must earn its cost.
base:
  data: {name: pneumoniamnist}
  clients: 100
  clients_per_round: 20
  local: {batch_size: 10}
  rounds: 1000 # The budget ends a trial first.
  stop: {sim_seconds: 60}
  devices: {upload_mbps: 0.2}
  algorithm: {kind: fedprox}
  compression: {kind: topq}
space:
  algorithm.mu: {low: 1e-4, high: 1, log: true}
  local.epochs: {low: 1, high: 5}
  compression.q: {low: 0.001, high: 0.5, log: true}
objectives: [val_auc]
trials: 30
