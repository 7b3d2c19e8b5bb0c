# The published Caltech-101 recipe: ResNet-34 with every layer training, BatchNorm included.
#   stagefit download caltech101 data/caltech101
#   stagefit train data/caltech101 --config caltech101 --run runs/caltech101
# Published: 95.1%. On 2 cores, in mixed bfloat16: 94.2% in 1,954 s.
seed: 42
batch_size: 16
data: {size: 224, exclude: [BACKGROUND_Google], val_fraction: 0.2, test_fraction: 0.2}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
model: {backbone: resnet34, pooling: avg, hidden_units: 0, dropout: 0.4}
loss: {label_smoothing: 0}
stage1:
  train_from: all
  epochs: 5
  optimizer: adam
  learning_rate: 1.0e-4
  schedule: constant
  batch_norm: update
  min_epoch_steps: 0
stage2: {epochs: 0}
stage3: {epochs: 0}
