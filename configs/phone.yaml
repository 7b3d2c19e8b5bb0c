# A small, quick model to export to LiteRT: MobileNetV3 with a linear head.
#   stagefit train DATA --config phone --run DIR
data: {size: 224}
model: {backbone: mobilenet_v3, pooling: avg, taps: auto, hidden_units: 0, dropout: 0}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
loss: {label_smoothing: 0}
stage1: {optimizer: lbfgs, epochs: 1}
stage2: {epochs: 0}
stage3: {epochs: 0}
