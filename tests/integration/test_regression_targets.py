"""Regression targets that float32 or least squares would get wrong."""

import numpy as np
import pytest
import tiny
from PIL import Image

import pipeline
from pipeline.runs.directory import RunDirectory

SOLVED = {
    "stage1.optimizer": "lbfgs",
    "stage1.epochs": 1,
    "stage2.epochs": 0,
    "stage3.epochs": 0,
    "model.hidden_units": 0,
}


@pytest.fixture
def train_on_values(tmp_path):
    """Return a function that trains on 60 images whose brightness rises with their index."""
    paths = [tmp_path / f"images/{index}.png" for index in range(60)]
    paths[0].parent.mkdir()
    for index, path in enumerate(paths):
        Image.fromarray(np.asarray(tiny.generate_image(7, index)) // 2 + np.uint8(3 * index)).save(path)

    def train(name, values):
        rows = [
            f"{path},{value},{'test' if index % 6 == 3 else 'train'}"
            for index, (path, value) in enumerate(zip(paths, values))
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,value,split", *rows]))
        return tiny.train_run(tmp_path / f"{name}.csv", tmp_path / name, SOLVED | {"task": "number"}).run

    return train


def test_a_large_offset_costs_no_precision_and_exports_state_it(train_on_values, tmp_path):
    values = np.arange(60) + 0.5
    plain = pipeline.load(train_on_values("plain", values))
    shifted = pipeline.load(train_on_values("shifted", values + 1.7e9))
    expected = plain.outputs(tmp_path / "images")
    assert np.ptp(expected) > 30
    assert np.abs(shifted.outputs(tmp_path / "images") - 1.7e9 - expected).mean() < 3
    assert pipeline.evaluate(tmp_path / "shifted")["value"] < pipeline.evaluate(tmp_path / "plain")["value"] + 3
    assert plain.describe_outputs()["output_offset"] == 0
    assert shifted.describe_outputs()["output_offset"] == pytest.approx(1.7e9 + 30, abs=5)


def test_a_mistyped_value_is_named(train_on_values):
    values = np.arange(60) + 0.5
    values[20] = 2050
    diagnosis = RunDirectory(train_on_values("run", values)).read_checkpoint().state.diagnosis
    assert [(path[-6:], value) for path, value in diagnosis.target_outliers] == [("20.png", 2050)]
