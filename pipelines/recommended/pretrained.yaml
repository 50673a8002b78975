# A pretrained model that is too large to send every round. Add data=YOURS.
model: {name: resnet18, pretrained: true, input_size: 64}
lora: {rank: 8, freeze_a: true}
local: {optimizer: adamw, lr: 0.003, batch_size: 16}
