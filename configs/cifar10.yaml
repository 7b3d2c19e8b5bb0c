# The published CIFAR-10 recipe: a plain CNN from scratch.
#   stagefit download cifar10 data/cifar10 && stagefit train data/cifar10 --config cifar10 --run runs/cifar10
# Published: about 55%. On 2 cores, from JPEG copies of the images: 70.6% in 113 s.
batch_size: 64
data: {size: 32, val_fraction: 0.2}
augment: {rotation_range: 0, zoom_range: 0, horizontal_flip: false}
model: {backbone: plain_cnn, pooling: max, hidden_units: 0, dropout: 0}
loss: {label_smoothing: 0}
stage1: {train_from: all, epochs: 5, optimizer: adam, learning_rate: 3.0e-3, schedule: one_cycle, min_epoch_steps: 0}
stage2: {epochs: 0}
stage3: {epochs: 0}
