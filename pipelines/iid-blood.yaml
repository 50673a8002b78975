# Ten IID clients on BloodMNIST.
data: {name: bloodmnist}
clients: 10
partition: {kind: iid}
rounds: 20
local: {momentum: 0.9, lr: 0.02, lr_schedule: cosine, flip: true}
