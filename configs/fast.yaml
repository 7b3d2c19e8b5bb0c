# A good result soon: one frozen pass of DINOv2-small, with the size, depth and head chosen for the data.
#   stagefit train DATA --config fast --run DIR
data: {size: auto}
model: {backbone: dinov2_small, pooling: token_avg, taps: auto, head: auto, hidden_units: 0, dropout: 0}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
loss: {label_smoothing: 0}
stage1: {optimizer: lbfgs, epochs: 1}
stage2: {epochs: 0}
stage3: {epochs: 0}
