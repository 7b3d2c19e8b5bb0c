# The best result: one frozen pass of DINOv2 at full size, with the larger backbone where that pays.
#   stagefit train DATA --config accurate --run DIR
data: {size: auto}
model: {backbone: auto, pooling: token_avg, taps: auto, head: auto, choose_for: accuracy, hidden_units: 0, dropout: 0}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
loss: {label_smoothing: 0}
stage1: {optimizer: lbfgs, epochs: 1}
stage2: {epochs: 0}
stage3: {epochs: 0}
