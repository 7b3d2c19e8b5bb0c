"""A run that chooses its own taps and head, and what can follow it."""

import keras
import pytest
import tiny

import pipeline
from pipeline.config.loading import read_config_file

SMALL = {"model.backbone": "dinov2_small", "model.weights": "random", "data.size": 28, "model.taps": [1, 2]}


@pytest.fixture(scope="module")
def fast():
    return read_config_file("fast") | SMALL | {"model.head": "kernel"}


def test_a_gradient_stage_trains_through_a_kernel_head_and_leaves_its_centres(fast, data_directory, tmp_path):
    run = tiny.train_run(data_directory, tmp_path / "run", base=fast).run
    tiny.train_run(data_directory, run, {"stage3.epochs": 1, "stage3.learning_rate": 1e-3}, base=fast)
    solved, trained = tiny.read_weights(run / "stage1.hdf5"), tiny.read_weights(run / "last.hdf5")
    changed = {name for name in solved if not tiny.are_weights_equal({name: solved[name]}, {name: trained[name]})}
    assert "block1_fc2" in changed and not changed & {"block0_fc2", "head_standardize", "head_kernel"}


def test_the_keras_export_of_a_transformer_starts_another_run(fast, data_directory, tmp_path):
    run = tiny.train_run(data_directory, tmp_path / "run", base=fast).run
    keras.models.load_model(run / "best.hdf5", compile=False).save(file := tmp_path / "model.keras")
    asked = {"model.normalization": "imagenet", "data.size": "auto", "model.taps": "auto", "seed": 1}
    again = tiny.train_run(data_directory, tmp_path / "again", asked, base=fast, weights=file).run
    first, second = ({"fc2": tiny.read_weights(each / "best.hdf5")["block1_fc2"]} for each in (run, again))
    assert tiny.are_weights_equal(first, second) and pipeline.load(again).config.model.taps == (1, 2)
