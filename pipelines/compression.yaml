# Accuracy against uploaded bytes, with and without error feedback (EF).
base:
  data: {name: bloodmnist}
  clients: 10
  rounds: 20
  local: {steps: 8, lr_schedule: cosine}
  evaluate: {every: 2}
methods:
  Dense: {}
  Top 1%, EF: {compression: {kind: topq, q: 0.01}}
  Top 1%: {compression: {kind: topq, q: 0.01, error_feedback: false}}
  Binary 1%, EF: {compression: {kind: binary, q: 0.01}}
  Binary 1%: {compression: {kind: binary, q: 0.01, error_feedback: false}}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
target_accuracy: 0.75
