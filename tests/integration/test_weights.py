import shutil

import h5py
import keras
import numpy as np
import pytest
import tiny

import pipeline
from pipeline import UserError

UNIT_NORMALIZATION = {"model.normalization": "unit"}
RAMP_IMAGE = np.arange(192, dtype="uint8").reshape(1, 8, 8, 3)
KERAS2 = tiny.FIXTURES / "keras2_model.hdf5"


@pytest.mark.parametrize("name", ["keras2_model.hdf5", "keras2_weights.h5"])
def test_a_keras2_file_starts_stage_2_with_its_predictions(name, data_directory, tmp_path, capsys):
    run = tiny.train_run(
        data_directory, tmp_path / "run", UNIT_NORMALIZATION, weights=tiny.FIXTURES / name, stage=2
    ).run
    stderr = capsys.readouterr().err
    assert "sorted order" in stderr
    assert "Before training" in stderr
    assert {row["stage"] for row in tiny.read_log(run)} == {"2"}
    expected = np.loadtxt(tiny.FIXTURES / "keras2_expected.txt")
    np.testing.assert_allclose(pipeline.load(run / "stage0.hdf5").probabilities(RAMP_IMAGE)[0], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_a_keras3_file_with_other_classes_keeps_all_but_the_last_layer_and_runs_no_code(name, data_directory, tmp_path):
    marker = tmp_path / "ran"
    layers = [keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x, file=str(marker): open(file, "w").close() or x)]  # noqa: PTH123
    for filters in (16, 32, 64):
        layers += [keras.layers.Conv2D(filters, 3, padding="same"), keras.layers.MaxPooling2D()]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(8), keras.layers.Dense(5)])
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    marker.unlink()
    actual = tiny.read_weights(
        tiny.train_run(data_directory, tmp_path / "run", UNIT_NORMALIZATION, weights=tmp_path / name, stage=1).run
        / "stage0.hdf5"
    )
    assert actual.pop("head_logits")[0].shape == (8, 3)
    assert all(
        (a == b).all()
        for a, b in zip([w for layer in actual.values() for w in layer], model.get_weights()[:-2], strict=True)
    )
    assert not marker.exists()


def test_external_file_needs_a_normalization_and_matching_shapes(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"model\.normalization"):
        tiny.train_run(data_directory, tmp_path / "run", weights=KERAS2)
    with pytest.raises(UserError, match=r"its layer 'dense' has the shapes \[\(64, 8\)"):
        tiny.train_run(data_directory, tmp_path / "run", UNIT_NORMALIZATION | {"model.hidden_units": 9}, weights=KERAS2)


def test_a_model_file_with_a_lambda_layer_is_refused(run_directory):
    with h5py.File(run_directory / "best.hdf5", "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"Softmax"', '"Lambda"')
    with pytest.raises(UserError, match="Lambda"):
        pipeline.load(run_directory).predict(RAMP_IMAGE)


def test_a_run_directory_of_format_1_predicts_and_resumes(data_directory, tmp_path):
    """The fixture was stopped in mid-epoch of stage 2. It must never be written again."""
    run = shutil.copytree(tiny.FIXTURES / "format1", tmp_path / "run")
    expected = np.loadtxt(tiny.FIXTURES / "format1_expected.txt")
    np.testing.assert_allclose(pipeline.load(run).probabilities(RAMP_IMAGE)[0], expected, atol=1e-5)
    tiny.train_run(tiny.FIXTURES / "format1_data.zip", run, base={}, evaluate=True)
    actual, uninterrupted = (
        np.loadtxt(file, delimiter=",", skiprows=1)[:, :-1]
        for file in (run / "log.csv", tiny.FIXTURES / "format1_log.csv")
    )
    np.testing.assert_allclose(actual, uninterrupted, rtol=0.01)


def test_a_newer_format_is_refused(run_directory):
    with h5py.File(run_directory / "best.hdf5", "r+") as file:
        file["stagefit"].attrs["format"] = 4
    with pytest.raises(UserError, match="Upgrade"):
        pipeline.load(run_directory)
