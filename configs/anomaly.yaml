# Find defects from normal images alone: a bank of DINOv2 patches, with a threshold for a stated rate of false alarms.
#   stagefit train DATA --config anomaly --run DIR
task: anomaly
data: {size: auto}
model: {backbone: dinov2_small, pooling: token_avg, taps: auto, hidden_units: 0, dropout: 0}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
loss: {label_smoothing: 0}
stage1: {optimizer: lbfgs, epochs: 1}
stage2: {epochs: 0}
stage3: {epochs: 0}
