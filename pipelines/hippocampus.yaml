# A 3D U-Net on MRI volumes, dealt evenly to three clients. Give a table or a folder of cases as data=PATH.
clients: 3
partition: {kind: iid}
rounds: 60
local: {optimizer: adamw, lr: 0.003, batch_size: 2, lr_schedule: cosine, crop: 2}
evaluate: {every: 5}
