# A small BERT classifies the texts of a table with the columns text and label. Give it as data=FILE.
data: {max_tokens: 128}
clients: 10
partition: {kind: dirichlet, alpha: 1}
model: {name: hf/google/bert_uncased_L-2_H-128_A-2}
local: {optimizer: adamw, lr: 0.0003, batch_size: 16}
rounds: 8
