"""The life cycle of a run for every task: train, stop, resume, evaluate, export, predict and explain."""

import json
from collections import Counter

import numpy as np
import pytest
import tiny
from PIL import Image
from sklearn import metrics as reference
from test_resume import interrupt

import pipeline
from pipeline.analysis.explanations import explain_images
from pipeline.cli.prediction import run_predict
from pipeline.reporting.overlays import save_explanations
from pipeline.services.export import export_model

# The tint of a tiny image is red, green or both for the class indices 0, 1 and 2, and blue for 3.
TABLES = {
    "single": ("label", ["red", "green", "yellow", "blue"]),
    "multi": ("red,green", ["1,0", "0,1", "1,1", "0,0"]),
    "number": ("mass", ["1010.5", "1020.5", "1030.5", "1000.5"]),
    "anomaly": ("label", ["good", "good", "stain", "good"]),
}
OVERRIDES = {"task": "auto", "data.size": [8, 16], "data.resize": "pad", "model.hidden_units": 16, "model.dropout": 0}
OVERRIDES |= {"stage1.optimizer": "adam", "stage1.epochs": 10, "stage2.epochs": 1, "stage3.epochs": 1}
OVERRIDES |= {"stage2.learning_rate": 1e-4, "stage3.learning_rate": 1e-4, "data.test_fraction": 0.25}
ANOMALY_OVERRIDES = {key: value for key, value in OVERRIDES.items() if key.startswith("data.")}
ANOMALY_OVERRIDES |= {"task": "anomaly", "model.backbone": "plain_cnn", "model.taps": [], "model.pooling": "max"}


def train_task(name, data, run):
    """Train to the end. An anomaly model has no steps, and takes the rest of its settings from its preset."""
    if name == "anomaly":
        return tiny.train_run(data, run, base=ANOMALY_OVERRIDES, evaluate=True)
    return tiny.train_run(data, run, OVERRIDES, evaluate=True)


@pytest.fixture(scope="module", params=TABLES)
def resumed_run(request, tmp_path_factory):
    """The task's name, its data, and the result of a run that was stopped within an epoch and resumed."""
    directory = tmp_path_factory.mktemp(request.param)
    header, cells = TABLES[request.param]
    data = directory / "data"
    data.mkdir()
    lines = [f"path,{header}"]
    for class_index, image_index in np.ndindex(4, 20):
        tiny.generate_image(class_index, image_index).save(data / f"{class_index}_{image_index}.png")
        lines.append(f"{class_index}_{image_index}.png,{cells[class_index]}")
    (data / "labels.csv").write_text("\n".join(lines))
    if request.param == "anomaly":
        train_task("anomaly", data, directory / "run")
    else:
        interrupt(9, data, directory / "run", OVERRIDES)
    return request.param, data, tiny.train_run(None, directory / "run", base={}, evaluate=True)


def test_resumed_run_equals_an_uninterrupted_run(resumed_run, tmp_path):
    name, data, result = resumed_run
    train_task(name, data, tmp_path / "uninterrupted")
    tiny.assert_same_run(tmp_path / "uninterrupted", result.run)


def test_model_learns_and_all_metrics_agree(resumed_run):
    name, data, result = resumed_run
    test = result.metrics["test"]
    rows = tiny.read_csv_rows(result.run / "predictions.csv")
    assert result.metrics["task"] == name
    assert {"all_well", "better_than_trivial"} & {verdict["kind"] for verdict in result.metrics["verdicts"]}
    assert result.metrics[f"test_{test['metric']}"] == test["value"] == pipeline.evaluate(result.run)["value"]
    predicted_labels = [
        prediction.label for prediction in pipeline.load(result.run).predict([data / row["path"] for row in rows])
    ]
    labels = [row["label"] for row in rows]
    assert predicted_labels == [row["predicted"] for row in rows]
    if name == "number":
        assert test["value"] == pytest.approx(
            reference.mean_absolute_error(*np.float64([labels, predicted_labels])), abs=1e-3
        )
    else:
        assert test["accuracy"] == reference.accuracy_score(labels, predicted_labels)
    assert len(tiny.read_csv_rows(result.run / "suspects.csv")) == 80


def test_export_matches_the_predictor_and_describes_its_outputs(resumed_run, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    name, data, result = resumed_run
    export_model(result.run, "litert", False, tmp_path / "model.tflite", None, 200)
    model = pipeline.load(result.run)
    metadata = json.loads((tmp_path / "model.tflite.json").read_text())
    interpreter = Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    pixels = model.load_pixels(data / "2_0.png")[None].astype(np.float32)
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
    interpreter.invoke()
    (outputs,) = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    (expected,) = model.predict(data / "2_0.png")
    if name == "anomaly":
        assert outputs[1] == pytest.approx(expected.score, abs=1e-3)
        assert (metadata["thresholds"], expected.label) == ({"anomaly": expected.threshold}, "anomaly")
    elif name == "single":
        assert metadata["classes"][outputs.argmax()] == expected.label
    elif name == "multi":
        probabilities = dict(zip(metadata["classes"], outputs))
        thresholds = metadata["thresholds"]
        assert [label for label in probabilities if probabilities[label] >= thresholds[label]] == expected.labels
    else:
        assert (outputs[0], metadata["target"]) == (pytest.approx(expected.value, abs=1e-3), "mass")


def test_predict_writes_json_csv_and_sorted_directories(resumed_run, tmp_path, capsys):
    name, data, result = resumed_run
    Image.fromarray(np.uint8(np.indices((8, 8)).sum(0) % 2 * 255)).save(tmp_path / "checkerboard.png")
    images = [*data.glob("2_*.png"), tmp_path / "checkerboard.png"]
    for _ in range(2):
        capsys.readouterr()
        run_predict(result.run, images, 2, True, tmp_path / "out.csv", tmp_path / "sorted")
    entries = json.loads(capsys.readouterr().out)
    if name == "anomaly":
        assert all(entry["score"] >= entry["threshold"] and entry["label"] == "anomaly" for entry in entries)
        csv_scores = [float(row["score"]) for row in tiny.read_csv_rows(tmp_path / "out.csv")]
        assert csv_scores == pytest.approx([entry["score"] for entry in entries], abs=1e-6)
        assert len(list((tmp_path / "sorted/anomaly").iterdir())) == len(images)
        return
    task_keys = {"single": set(), "multi": {"labels"}, "number": {"value", "typical_error"}}[name]
    assert entries[0].keys() == {"path", "label", "probability", "top", "familiar"} | task_keys
    familiar = [entry["familiar"] for entry in entries]
    assert sum(familiar) >= 16 and familiar[-1] is False
    assert [row["familiar"] == "1" for row in tiny.read_csv_rows(tmp_path / "out.csv")] == familiar
    sorted_counts = Counter(path.parent.name for path in (tmp_path / "sorted").glob("*/*"))
    assert sorted_counts["unfamiliar"] == familiar.count(False)
    for directory_name in {"single": ["yellow"], "multi": ["red", "green"], "number": ["about 1030"]}[name]:
        assert 12 <= sorted_counts[directory_name] <= 20
    run_predict(result.run, images, 2, False, None)
    assert ["UNFAMILIAR" not in line for line in capsys.readouterr().out.splitlines()] == familiar


def test_an_explanation_starts_with_an_overlay_of_the_photos_size(resumed_run, tmp_path):
    _, data, result = resumed_run
    (explanation,) = explain_images(result.run, [data / "2_0.png"])
    assert explanation.heatmap.shape == (24, 24) and explanation.heatmap.max() > 0.1
    overlay_path, _ = save_explanations([explanation], tmp_path)
    assert (overlay_path.name, Image.open(overlay_path).size) == ("2_0.overlay.png", (24, 24))
