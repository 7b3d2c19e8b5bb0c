"""Tiny real data sets, runs and processes for the tests."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.models.hdf5 import open_hdf5, read_weights_group
from pipeline.runs.request import create_request
from pipeline.services import train
from pipeline.tasks import SingleLabel

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures"
COMMAND = [sys.executable, "-c", "from pipeline.cli import main; main()"]
TASK = SingleLabel(classes=["ant", "bee", "cat"])
TINY_SETTINGS = {
    "batch_size": 8,
    "data.size": 8,
    "model.backbone": "plain_cnn",
    "model.pooling": "max",
    "model.hidden_units": 8,
    "augment.views": 2,
    "loss.label_smoothing": 0,
}
for stage_index in (1, 2, 3):
    TINY_SETTINGS |= {
        f"stage{stage_index}.epochs": 2,
        f"stage{stage_index}.learning_rate": 0.02,
        f"stage{stage_index}.optimizer": "sgd",
        f"stage{stage_index}.min_epoch_steps": 0,
        f"stage{stage_index}.warmup_epochs": 0,
    }


def generate_image(class_index, image_index, side=24):
    """Return seeded noise, tinted by the bits of `class_index + 1`."""
    noise = np.random.default_rng([class_index, image_index]).integers(0, 150, (6, 6, 3))
    tint = 100 * np.array([(class_index + 1) >> bit & 1 for bit in range(3)])
    return Image.fromarray((noise + tint).astype(np.uint8)).resize((side, side), Image.Resampling.BILINEAR)


def write_classes(directory, names=("ant", "bee", "cat"), numbers=range(14)):
    for class_index, class_name in enumerate(names):
        class_directory = directory / class_name
        class_directory.mkdir(parents=True, exist_ok=True)
        for image_index in numbers:
            generate_image(class_index, image_index).save(class_directory / f"{class_index}_{image_index}.png")
    return directory


def train_run(data, run, changes=None, callbacks=(), evaluate=False, stage=None, base=TINY_SETTINGS, **options):
    request = create_request(data, run, None, base | (changes or {}), stage, **options)
    return train.train_run(request, callbacks, evaluate)


def format_set_options(overrides=None):
    settings = TINY_SETTINGS | (overrides or {})
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]


def run_stagefit(*arguments, command=COMMAND, env=None, cwd=None):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd
    )


def read_weights(path):
    with open_hdf5(path) as file:
        return read_weights_group(file["model_weights"])


def are_weights_equal(expected, actual):
    return expected.keys() == actual.keys() and all(
        expected_array.tobytes() == actual_array.tobytes()
        for layer_name in expected
        for expected_array, actual_array in zip(expected[layer_name], actual[layer_name], strict=True)
    )


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_log(run_directory):
    """Return the rows of log.csv without their durations."""
    rows = read_csv_rows(run_directory / "log.csv")
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def assert_same_run(expected_run, actual_run):
    assert read_log(expected_run) == read_log(actual_run)
    names = sorted(path.name for path in expected_run.glob("*.hdf5"))
    assert "best.hdf5" in names and names == sorted(path.name for path in actual_run.glob("*.hdf5"))
    for name in names:
        assert are_weights_equal(read_weights(expected_run / name), read_weights(actual_run / name)), name


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
