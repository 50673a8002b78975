# Rare classes matter, and sit with small clients. Add data=YOURS.
weighting: {kind: uniform}
local: {lr: 0.1, lr_schedule: cosine}
evaluate: {best_by: balanced_accuracy}
