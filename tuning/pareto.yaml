# What accuracy costs in bytes and in simulated time, over the same three keys.
base:
  data: {name: pneumoniamnist}
  rounds: 10
  devices: {upload_mbps: 0.2}
  algorithm: {kind: fedprox}
  compression: {kind: topq}
space:
  algorithm.mu: {low: 1e-4, high: 1, log: true}
  local.epochs: {low: 1, high: 5}
  compression.q: {low: 0.001, high: 0.5, log: true}
objectives: [val_accuracy, bytes_up, sim_seconds]
trials: 30
