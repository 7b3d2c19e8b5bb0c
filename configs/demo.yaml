# What `stagefit demo` runs: the three stages on small handwritten digits.
data: {size: 75}
augment: {rotation_range: 10, zoom_range: 0.1, horizontal_flip: false, fill_mode: nearest, views: 2}
stage1: {epochs: 6}
stage2: {epochs: 4}
stage3: {epochs: 2}
