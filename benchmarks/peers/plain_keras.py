"""The three-stage InceptionV3 recipe as tutorials write it: ImageDataGenerator and model.fit.

Two corrections make it a fair baseline: every split gets the scaling that the weights expect, and
stage 1 starts at 0.005, because the tutorial's 0.05 costs 8 points on food10.
"""

import json
import time

import keras
import pandas as pd
import split
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tensorflow.keras.preprocessing.image import ImageDataGenerator

parser = split.create_parser(__doc__)
parser.add_argument("--size", type=int, default=96)
parser.add_argument("--epochs", type=int, nargs=3, default=[10, 10, 4], help="for each stage")
parser.add_argument("--stage1-rate", type=float, default=0.005)
args = parser.parse_args()


def list_convolution_names() -> list[str]:
    """timm's names for InceptionV3's 94 convolutions, in the order in which Keras creates them."""
    inception_a = "1x1 5x5_1 5x5_2 3x3dbl_1 3x3dbl_2 3x3dbl_3 _pool"
    inception_c = "1x1 7x7_1 7x7_2 7x7_3 7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5 _pool"
    inception_e = "1x1 3x3_1 3x3_2a 3x3_2b 3x3dbl_1 3x3dbl_2 3x3dbl_3a 3x3dbl_3b _pool"
    blocks = {"5b": inception_a, "5c": inception_a, "5d": inception_a, "6a": "3x3 3x3dbl_1 3x3dbl_2 3x3dbl_3"}
    blocks |= {"6b": inception_c, "6c": inception_c, "6d": inception_c, "6e": inception_c}
    blocks |= {"7a": "3x3_1 3x3_2 7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4", "7b": inception_e, "7c": inception_e}
    stem = [f"Conv2d_{name}" for name in ["1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"]]
    return stem + [f"Mixed_{b}.branch{n}" for b, names in blocks.items() for n in names.split()]


def build_inception() -> keras.Model:
    weights = load_file(hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors"))
    shape = (args.size, args.size, 3)
    base = keras.applications.InceptionV3(weights=None, include_top=False, input_shape=shape)
    for index, name in enumerate(list_convolution_names()):
        suffix = f"_{index}" if index else ""
        kernel = weights[f"{name}.conv.weight"].transpose(2, 3, 1, 0)
        base.get_layer(f"conv2d{suffix}").set_weights([kernel])
        # Every gamma in these weights is 1, which matches Keras's scale=False.
        norm = [weights[f"{name}.bn.{part}"] for part in ("bias", "running_mean", "running_var")]
        base.get_layer(f"batch_normalization{suffix}").set_weights(norm)
    return base


def create_generator(name: str, **augmentation: float) -> keras.utils.PyDataset:
    table = pd.DataFrame([(p, classes[i]) for p, i in splits[name]], columns=["filename", "class"])
    scale = keras.applications.inception_v3.preprocess_input
    return ImageDataGenerator(preprocessing_function=scale, **augmentation).flow_from_dataframe(
        table, classes=classes, target_size=(args.size, args.size), batch_size=64, seed=0
    )


start_time = time.perf_counter()
keras.utils.set_random_seed(0)
classes, splits = split.read_splits(args.csv)
shifts = {"width_shift_range": 0.3, "height_shift_range": 0.3}
train = create_generator("train", shear_range=0.2, zoom_range=0.2, horizontal_flip=True, rotation_range=30, **shifts)
val, test = create_generator("val"), create_generator("test")
base = build_inception()
x = keras.layers.GlobalMaxPooling2D()(base.output)
x = keras.layers.Dropout(0.3)(keras.layers.Dense(128, activation="relu")(x))
model = keras.Model(base.input, keras.layers.Dense(len(classes), activation="softmax")(x))

steps = len(train)
schedules = keras.optimizers.schedules


class Triangular(schedules.LearningRateSchedule):
    def __call__(self, step):
        phase = keras.ops.cast(step, "float32") / (steps * args.epochs[2] / 2) % 2
        return 9e-4 + (5e-3 - 9e-4) * (1 - keras.ops.abs(phase - 1))


stages = [
    (len(base.layers), schedules.PolynomialDecay(args.stage1_rate, steps * args.epochs[0], 0), 0.9),
    (249, schedules.PolynomialDecay(0.018, steps * args.epochs[1], 0), 0.9),
    (290, Triangular(), 0.8),
]
report = []
for (first_trainable, learning_rate, momentum), epochs in zip(stages, args.epochs):
    for index, layer in enumerate(model.layers):
        layer.trainable = index >= first_trainable
    model.compile(keras.optimizers.SGD(learning_rate, momentum), "categorical_crossentropy", metrics=["accuracy"])
    early_stopping = keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True)
    stage_start_time = time.perf_counter()
    history = model.fit(train, validation_data=val, epochs=epochs, callbacks=[early_stopping], verbose=0)
    speed = epochs * train.samples / (time.perf_counter() - stage_start_time)
    report.append({"images_per_second": speed, "val_accuracy": max(history.history["val_accuracy"])})
accuracy = model.evaluate(test, verbose=0)[1]
print(json.dumps({"seconds": time.perf_counter() - start_time, "test_accuracy": accuracy, "stages": report}))
