# Some devices are far slower than others, and none may be left out. Add data=YOURS.
schedule: {kind: fedasync}
local: {lr: 0.03}
