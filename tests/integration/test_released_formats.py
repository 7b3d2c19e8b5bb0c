"""Run directories that releases wrote in formats 2 and 3 open with every stored field and give the same answers."""

import dataclasses
import json
import zipfile

import h5py
import numpy as np
import pytest
import tiny

import pipeline
from pipeline.models.artifact import read_model_artifact
from pipeline.runs.checkpoint import read_checkpoint
from pipeline.services.report import rewrite_report

DATA_TABLES = {"stopped": "single.csv", "kernel": "single.csv", "multi": "multi.csv", "number": "number.csv"}
DATA_TABLES |= {"anomaly": "defects.csv", "patch": "defects.csv"}
RUNS = [(2, name) for name in ("stopped", "kernel", "multi", "number")] + [(3, name) for name in DATA_TABLES]
FINISHED_RUNS = [(version, name) for version, name in RUNS if name != "stopped"]
JSON_MEMBERS = ("card", "state", "samples", "units", "findings")


@pytest.fixture
def project(tmp_path, format_version):
    """The extracted fixtures, with each run.json pointing at the extracted data."""
    with zipfile.ZipFile(tiny.FIXTURES / f"format{format_version}.zip") as archive:
        archive.extractall(tmp_path)
    for run_name in (name for version, name in RUNS if version == format_version):
        marker_path = tmp_path / run_name / "run.json"
        marker = json.loads(marker_path.read_text())
        marker_path.write_text(json.dumps(marker | {"data": str(tmp_path / "data" / DATA_TABLES[run_name])}))
    return tmp_path


def read_members(path):
    """Return every dataset of an HDF5 file by its stored name, read without stagefit's own classes."""
    members = {}

    def collect_member(name, node):
        if isinstance(node, h5py.Dataset):
            is_json = name.removeprefix("stagefit/") in JSON_MEMBERS
            members[name] = json.loads(node[()].tobytes()) if is_json else node[()].tolist()

    with h5py.File(path) as file:
        file.visititems(collect_member)
        members["model_config"] = json.loads(file.attrs["model_config"])
    return members


def assert_contains(actual, expected, location="", tolerance=0):
    """Assert that `actual` has every value of `expected`. A later format may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location}/{key} is lost"
            assert_contains(actual[key], value, f"{location}/{key}", tolerance)
    elif isinstance(expected, list) and actual != expected:
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}/{index}", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


@pytest.mark.parametrize(("format_version", "run_name"), RUNS)
def test_every_stored_field_of_a_checkpoint_survives_reading_and_writing(project, run_name):
    path = project / run_name / "last.hdf5"
    read_checkpoint(path).write(project / "copy.hdf5")
    assert_contains(read_members(project / "copy.hdf5"), read_members(path))


@pytest.mark.parametrize(("format_version", "run_name"), RUNS)
def test_every_stored_field_of_a_model_survives_reading_and_writing(project, run_name):
    path = project / run_name / "best.hdf5"
    read_model_artifact(path).write(project / "copy.hdf5")
    assert_contains(read_members(project / "copy.hdf5"), read_members(path))


@pytest.mark.parametrize(("format_version", "run_name"), RUNS)
def test_answers_are_those_of_the_release_that_wrote_the_run(project, run_name):
    expected = json.loads((project / f"expected/{run_name}.json").read_text())
    model = pipeline.load(project / run_name)
    paths = [project / path for path in expected["paths"]]
    np.testing.assert_allclose(model.outputs(paths), expected["outputs"], rtol=1e-4, atol=1e-4)
    for prediction, expected_prediction in zip(model.predict(paths), expected["predictions"], strict=True):
        actual = json.loads(json.dumps(dataclasses.asdict(prediction)))
        ignored_keys = {"path", "label"} if run_name == "number" else {"path"}
        compared = {key: value for key, value in expected_prediction.items() if key not in ignored_keys}
        assert_contains(actual, compared, tolerance=1e-3)


@pytest.mark.parametrize(("format_version", "run_name"), FINISHED_RUNS)
def test_finished_run_is_evaluated_again_with_the_same_figures_and_splits(project, run_name):
    run_directory = project / run_name
    expected = json.loads((run_directory / "metrics.json").read_text())
    expected_splits = tiny.read_csv_rows(run_directory / "split.csv")
    (run_directory / "metrics.json").unlink()
    (project / "corrections.csv").unlink()
    rewrite_report(run_directory)
    actual = pipeline.train(None, run_directory).metrics
    keys = ["task", "classes", "choices", "temperature", "val_loss", "best_stage", "cross_validation", "learning_curve"]
    assert_contains(actual, {key: expected[key] for key in keys})
    assert actual["test"]["value"] == pytest.approx(expected["test"]["value"], rel=1e-3)
    assert (actual["previous"] is None) == (expected["previous"] is None)
    assert_contains(tiny.read_csv_rows(run_directory / "split.csv"), expected_splits)


@pytest.mark.parametrize("format_version", [2, 3])
def test_run_stopped_in_mid_stage_resumes_to_the_same_log(project):
    pipeline.train(None, project / "stopped")
    actual, expected = (
        np.loadtxt(path, delimiter=",", skiprows=1)[:, :-1]
        for path in (project / "stopped/log.csv", project / "expected/resumed_log.csv")
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("format_version", [2, 3])
def test_branch_of_a_corrected_run_keeps_its_corrections_and_splits(project):
    (project / "corrections.csv").unlink()
    (project / "round2.csv").write_text("path,label\nimages/3.png,cat\n")
    overrides = {"data.corrections": project / "round2.csv"}
    pipeline.train(None, project / "branch", overrides=overrides, from_run=project / "kernel")
    before, after = (
        {row["path"]: row for row in tiny.read_csv_rows(project / name / "split.csv")} for name in ("kernel", "branch")
    )
    assert {path: row["split"] for path, row in after.items()} == {path: row["split"] for path, row in before.items()}
    assert [after[f"images/{index}.png"]["label"] for index in (0, 3)] == ["bee", "cat"]
    assert "images/1.png" not in after
