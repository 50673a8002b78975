# Clients hold different classes. Add data=YOURS.
algorithm: {kind: scaffold}
local: {lr: 0.03, lr_schedule: cosine}
