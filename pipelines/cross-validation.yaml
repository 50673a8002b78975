# Five folds by patient, with each hospital as a client. Give the data as data=FILE.
base:
  data: {folds: 5, validation: whole}
  partition: {kind: site}
  rounds: 30
methods:
  Alone: {personal: local}
  FedAvg: {}
  Ditto: {personal: ditto}
grid:
  data.fold: [0, 1, 2, 3, 4]
