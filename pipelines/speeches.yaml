# LoRA tunes a small language model on a table with the columns text and site. Give it as data=FILE.
data: {max_tokens: 48}
partition: {kind: site}
clients_per_round: 5
model: {name: hf/EleutherAI/pythia-14m}
lora: {rank: 8}
local: {optimizer: adamw, lr: 0.002, batch_size: 8}
rounds: 20
evaluate: {every: 5}
