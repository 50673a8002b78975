# Which method copes with label skew? Untuned: give a method `from:` a study to compare it at its best.
base:
  data: {name: bloodmnist}
  rounds: 40
methods:
  FedAvg: {}
  Uniform: {weighting: uniform}
  FedProx: {algorithm: fedprox}
  SCAFFOLD: {algorithm: scaffold}
  FedDyn: {algorithm: feddyn}
  Elastic: {algorithm: elastic}
  FedVG: {weighting: fedvg}
grid: {partition.alpha: [0.5, 0.05]}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
metric: test_balanced_accuracy
