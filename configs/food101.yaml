# The published Food-101 recipe: InceptionV3 at 96 px, in three stages.
#   stagefit download food101 data/food101 && stagefit train data/food101 --config food101 --run runs/food101
# Published: 58.6%. Here: not measured in full; docs/benchmarks.md has a short run on ten classes.
batch_size: 64
data: {size: 96}
augment:
  rotation_range: 30
  width_shift_range: 0.3
  height_shift_range: 0.3
  shear_range: 0.2
  zoom_range: 0.2
  horizontal_flip: true
  fill_mode: nearest
  views: fresh
model: {backbone: inception_v3, pooling: max, hidden_units: 128, centre_hidden: true, dropout: 0.3, l2: 0}
loss: {label_smoothing: 0}
stage1:
  train_from: head
  epochs: 50
  optimizer: sgd
  momentum: 0.9
  learning_rate: 0.05
  schedule: poly
  power: 1
  start_from_probe: false
  min_epoch_steps: 0
stage2:
  train_from: 249
  epochs: 100
  optimizer: sgd
  momentum: 0.9
  learning_rate: 0.018
  warmup_epochs: 0
  schedule: poly
  power: 1
  min_epoch_steps: 0
stage3:
  train_from: 290
  epochs: 30
  pool_dropout: 0.25
  optimizer: sgd
  momentum: 0.8
  schedule: cyclic
  min_learning_rate: 9.0e-4
  learning_rate: 5.0e-3
  half_cycle_epochs: 8
  min_epoch_steps: 0
finder: {start: 1.0e-10, end: 10, steps: 110, head_steps: 400}
