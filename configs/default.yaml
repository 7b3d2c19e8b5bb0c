# The recipe's architecture and three stages, for someone who tunes nothing. Every other config lies over this one.
#   stagefit train DATA --run DIR
task: auto
batch_size: 32
data:
  size: 235  # the smallest size at which InceptionV3's last map is 6x6
  bit_depth: auto
  infer_groups: true
  training_copies: leave_out
augment: {rotation_range: 10, zoom_range: 0.15, horizontal_flip: true, fill_mode: reflect, views: auto}
model: {centre_hidden: true}
loss: {label_smoothing: 0.1}
stage1: {epochs: 6, optimizer: adam, start_from_probe: auto, min_epoch_steps: 20}
stage2: {epochs: 3, optimizer: adam, warmup_epochs: 0.9, min_epoch_steps: 6}
stage3: {epochs: 1, momentum: 0.8, schedule: cyclic, pool_dropout: 0.25, min_epoch_steps: 6}
finder: {steps: 40}
