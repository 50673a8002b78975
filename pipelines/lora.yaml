# Three ways to adapt an ImageNet ResNet-18. Each gets the same two rates; read off its best on validation.
base:
  data: {name: pneumoniamnist}
  model: {name: resnet18, pretrained: true, input_size: 64}
  clients: 10
  clients_per_round: 4
  rounds: 8
  local: {steps: 4, batch_size: 16, optimizer: adamw}
  evaluate: {every: 4}
methods:
  Full: {}
  LoRA: {lora: {rank: 8}}
  Frozen A: {lora: {rank: 8, freeze_a: true}}
grid: {local.lr: [0.0005, 0.003]}
seeds: [0, 1, 2]
metric: test_auc
