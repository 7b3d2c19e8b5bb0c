"""Images a second when every layer trains, with decoding and augmentation, beside PyTorch's bare step.

PyTorch runs at the precision that stagefit chose.

python benchmarks/every_layer.py DATA PYTHON_WITH_TORCH
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import pipeline
from pipeline.common.environment import apply_default_environment

apply_default_environment()  # before Keras loads TensorFlow

import keras  # noqa: E402

NETWORKS = ("inception_v3", 96, 64), ("resnet34", 224, 16)


class MeasurementComplete(Exception):
    pass


class StepTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 8:
            raise MeasurementComplete


for (backbone, size, batch_size), precision in product(NETWORKS, ("auto", "float32")):
    overrides = {"model.backbone": backbone, "data.size": size, "batch_size": batch_size, "speed.precision": precision}
    overrides |= {"stage1.train_from": "all", "stage1.learning_rate": 1e-3, "stage2.epochs": 0, "stage3.epochs": 0}
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as run_directory, suppress(MeasurementComplete):
        pipeline.train(sys.argv[1], run_directory, "food101", overrides, callbacks=[timer])
    peer_command = [sys.argv[2], Path(__file__).parent / "peers/torch_step.py", backbone, str(size), str(batch_size)]
    if timer.model.layers[-2].compute_dtype == "bfloat16":
        peer_command.append("--bfloat16")
    stagefit_speed = batch_size * 6 / (timer.times[-1] - timer.times[1])
    torch_speed = json.loads(subprocess.check_output(peer_command))["images_per_second"]
    title = f"{backbone} at {size} px, {precision}"
    print(f"{title}: {stagefit_speed:.1f}, against {torch_speed:.1f}", *peer_command[5:], flush=True)
