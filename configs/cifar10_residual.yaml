# A small residual network from scratch, with augmentation and BatchNorm.
#   stagefit train data/cifar10 --config cifar10_residual --run runs/cifar10_residual
# On 2 cores, in mixed bfloat16, from JPEG copies of the images: 83.6% in 1,007 s.
batch_size: 64
data: {size: 32, val_fraction: 0.2}
augment:
  rotation_range: 0
  zoom_range: 0
  width_shift_range: 3
  height_shift_range: 3
  horizontal_flip: true
  fill_mode: reflect
  views: fresh
model: {backbone: small_resnet, pooling: avg, hidden_units: 0, dropout: 0}
stage1:
  train_from: all
  epochs: 18
  optimizer: adamw
  weight_decay: 0.05
  learning_rate: 5.0e-3
  schedule: one_cycle
  batch_norm: update
  min_epoch_steps: 0
stage2: {epochs: 0}
stage3: {epochs: 0}
