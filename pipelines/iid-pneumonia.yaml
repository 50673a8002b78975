# Ten IID clients on PneumoniaMNIST.
data: {name: pneumoniamnist}
clients: 10
partition: {kind: iid}
rounds: 20
local: {momentum: 0.9, lr: 0.02, lr_schedule: cosine, crop: 2}
