# Each hospital in turn is left out of training, and is the test split. Give the data as data=FILE, and list its sites.
base:
  partition: {kind: site}
  rounds: 30
methods:
  FedAvg: {}
  FedVG: {weighting: fedvg}
grid:
  data.test_sites: [graz, lyon, oslo]
seeds: [0, 1, 2, 3, 4, 5]
