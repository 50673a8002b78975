# Uploads are what is scarce. It needs more rounds than dense updates do. Add data=YOURS.
compression: {kind: binary, q: 0.01, error_feedback: true}
local: {lr_schedule: cosine}
