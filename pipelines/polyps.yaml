# A U-Net on colonoscopy frames, with each hospital as a client. Give the table as data=FILE.
# Its column `group` names each frame's video, so that no video is both trained on and tested on.
data: {size: 64, columns: {patient: group}}
partition: {kind: site}
rounds: 24
local: {optimizer: adamw, lr: 0.002, batch_size: 8, lr_schedule: cosine, flip: true, crop: 8}
evaluate: {every: 4}
