import json
import shutil
import sys

import pytest
import tiny

STAGE1_COMMAND = [sys.executable, tiny.ROOT / "train_stage1.py"]
STAGE2_COMMAND = [sys.executable, tiny.ROOT / "train_stage2.py"]


def test_stage_scripts_equal_the_train_command(data_directory, finished_run, tmp_path):
    run = tmp_path / "run"
    process = tiny.run_stagefit(data_directory, "--run", run, *tiny.format_set_options(), command=STAGE1_COMMAND)
    assert process.stdout.startswith("Test: accuracy")
    assert process.stderr.startswith("42 images in 3 classes")
    assert len(tiny.read_log(run)) == 2
    assert tiny.run_stagefit("--run", run, command=STAGE2_COMMAND).returncode == 0
    tiny.assert_same_run(finished_run, run)


@pytest.mark.parametrize(
    ("subdirectory", "overrides", "expected_message"),
    [
        ("missing", {}, "does not exist"),
        ("", {"data.classes": "ant"}, "needs at least two"),
        ("", {"stage1.epoch": 1}, "Did you mean 'stage1.epochs'"),
        ("", {"stage2.train_from": "blok2"}, "Did you mean 'block2'"),
        ("", {"model.backbone": "inception_v3"}, "data.size=75"),
        ("", {"model.backbone": "resnet18", "data.size": 32}, "model.weights=FILE"),
        ("", {"stage1.learning_rate": 1e9}, "--set stage1.learning_rate="),
    ],
)
def test_user_error_is_short_and_names_the_fix(subdirectory, overrides, expected_message, data_directory, tmp_path):
    offline_environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    arguments = [data_directory / subdirectory, "--run", tmp_path / "run", *tiny.format_set_options(overrides)]
    process = tiny.run_stagefit("train", *arguments, env=offline_environment)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_message in process.stderr
    assert len(process.stderr.splitlines()) <= 5


@pytest.mark.parametrize(
    ("module_names", "forbidden_modules"),
    [
        ("pipeline.cli", {"numpy", "pydantic", "PIL"}),
        ("pipeline.services.train, pipeline.reporting.text", {"tensorflow", "keras", "sklearn", "matplotlib"}),
    ],
)
def test_heavy_libraries_are_imported_lazily(module_names, forbidden_modules):
    process = tiny.run_stagefit(command=[sys.executable, "-c", f"import sys, {module_names}; print(*sys.modules)"])
    assert process.returncode == 0, process.stderr
    assert not forbidden_modules & set(process.stdout.split())


def test_predict_prints_json_writes_csv_and_names_skipped_files(data_directory, finished_run, tmp_path):
    image_directory = shutil.copytree(data_directory, tmp_path / "images")
    (image_directory / "broken.jpg").write_text("x")
    csv_path = tmp_path / "out.csv"
    process = tiny.run_stagefit("predict", finished_run, image_directory, "--json", "--top", 2, "--csv", csv_path)
    assert process.returncode == 2
    assert "broken.jpg: not an image" in process.stderr
    entry_by_path = {entry["path"]: entry for entry in json.loads(process.stdout)}
    csv_labels = [(row["path"], row["label"]) for row in tiny.read_csv_rows(csv_path)]
    assert csv_labels == [(path, entry["label"]) for path, entry in entry_by_path.items()]
    assert len(entry_by_path) == 42
    for row in tiny.read_csv_rows(finished_run / "predictions.csv"):
        entry = entry_by_path[str(image_directory / row["path"])]
        assert (entry["label"], entry["top"][1]["label"]) == (row["predicted"], row["second"])
        assert entry["probability"] == pytest.approx(float(row["probability"]), abs=1e-6)


def test_evaluate_matches_classes_by_name_and_reports_training_overlap(data_directory, finished_run, tmp_path):
    scores = json.loads(tiny.run_stagefit("evaluate", finished_run, "--json").stdout)
    assert scores["accuracy"] == json.loads((finished_run / "metrics.json").read_text())["test_accuracy"]
    assert scores["trained_on"] == 0
    shutil.copytree(data_directory / "cat", tmp_path / "subset/cat")
    process = tiny.run_stagefit("evaluate", finished_run, tmp_path / "subset", "--json")
    assert [class_scores["images"] for class_scores in json.loads(process.stdout)["per_class"]] == [0, 0, 14]
    assert "was trained on 10 of these 14" in process.stderr
