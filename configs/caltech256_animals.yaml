# The published recipe for ten Caltech-256 animals: a head on a frozen ResNet-50.
#   stagefit download caltech256 data/caltech256
#   stagefit train data/caltech256 --config caltech256_animals --run runs/animals
# Published: 92.4%. Here: not measured in full. On 2 cores, ten large Caltech-101 classes: 99.6% in 231 s.
batch_size: 32
monitor: val_accuracy
data:
  classes: [bear, chimp, giraffe, gorilla, llama, ostrich, porcupine, skunk, triceratops, zebra]
  train_per_class: 60
  val_per_class: 10
  size: 224
  resize: crop
  resize_to: 256
augment: {crop_area: [0.8, 1], rotation_range: 15, zoom_range: 0, horizontal_flip: true, fill_mode: constant, views: fresh}
model: {backbone: resnet50, pooling: avg, hidden_units: 256, centre_hidden: false, dropout: 0.4}
loss: {label_smoothing: 0}
stage1:
  train_from: head
  epochs: 10
  optimizer: adam
  learning_rate: 1.0e-3
  schedule: constant
  start_from_probe: false
  min_epoch_steps: 0
stage2: {epochs: 0}
stage3: {epochs: 0}
