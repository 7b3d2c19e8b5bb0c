"""Anomaly models and patch heads, with the first blocks of the real DINOv2 on generated parts."""

import csv
import shutil

import defects
import numpy as np
import pytest
import tiny
from PIL import Image

import pipeline
from pipeline.analysis.explanations import explain_images
from pipeline.common.errors import UserError
from pipeline.services.compare import compare_runs


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return defects.write_parts(tmp_path_factory.mktemp("parts"), good_count=60, defective_count=30)


@pytest.fixture(scope="module")
def anomaly_run(parts, tmp_path_factory):
    return pipeline.train(parts, tmp_path_factory.mktemp("anomaly") / "run", "anomaly", defects.SETTINGS)


@pytest.fixture(scope="module")
def patch_run(parts, tmp_path_factory):
    overrides = defects.SETTINGS | {"model.head": "patch"}
    return pipeline.train(parts, tmp_path_factory.mktemp("patch") / "run", "fast", overrides)


@pytest.fixture(params=["anomaly_run", "patch_run"])
def map_run(request):
    return request.getfixturevalue(request.param)


def get_verdict_kinds(result):
    return {verdict["kind"] for verdict in result.metrics["verdicts"]}


def test_new_defects_are_found_where_they_are(map_run, tmp_path):
    masks = []
    for image_index in range(100, 106):
        photo, mask = defects.generate_part(image_index, is_defective=True)
        photo.save(tmp_path / f"{image_index}.png")
        masks.append(mask)
    assert map_run.metrics["test"]["roc_auc"] > 0.97
    for explanation, mask in zip(explain_images(map_run.run, [tmp_path]), masks, strict=True):
        assert explanation.prediction.label != "good"
        assert explanation.mask[mask].mean() > 0.4 and explanation.mask.mean() < 0.25


def test_a_normal_answer_has_an_empty_mask(map_run, parts):
    explanations = list(explain_images(map_run.run, sorted((parts / "good").iterdir())[:8]))
    normal_explanations = [explanation for explanation in explanations if explanation.prediction.label == "good"]
    assert len(normal_explanations) >= 6
    assert not any(explanation.mask.any() for explanation in normal_explanations)


def test_keras_loads_the_saved_model_and_agrees(map_run, parts):
    import keras

    model = pipeline.load(map_run.run)
    paths = [parts / "good/good0.png", parts / "stain/stain0.png"]
    keras_model = keras.models.load_model(map_run.model, compile=False)
    expected = keras_model(np.stack([model.load_pixels(path) for path in paths]).astype(np.float32))
    np.testing.assert_allclose(model.outputs(paths), expected, atol=2e-3)
    assert model.predict_maps(paths).shape == (2, 4, 6)


def test_training_and_explaining_import_no_tensorflow(parts, tmp_path):
    script = (
        "import sys; from pipeline.cli.app import app;"
        "app(sys.argv[1:], standalone_mode=False); assert 'tensorflow' not in sys.modules"
    )
    command = [tiny.COMMAND[0], "-c", script]
    options = [argument for key, value in defects.SETTINGS.items() for argument in ("--set", f"{key}={value}")]
    for arguments in (
        ("train", parts, "--config", "anomaly", "--run", tmp_path / "run", *options),
        ("explain", tmp_path / "run", parts / "stain/stain0.png", "--out", tmp_path / "out"),
    ):
        process = tiny.run_stagefit(*arguments, command=command)
        assert process.returncode == 0, process.stderr
    assert Image.open(tmp_path / "out/stain0.mask.png").size == defects.PHOTO_SIZE


def test_defects_never_train_or_move_the_threshold(anomaly_run, parts, tmp_path):
    rows = tiny.read_csv_rows(anomaly_run.run / "split.csv")
    assert {row["label"] for row in rows if row["split"] == "train"} == {"good"}
    with (tmp_path / "good.csv").open("w", newline="") as file:
        good_rows = [(parts / row["path"], "good", row["split"]) for row in rows if row["label"] == "good"]
        csv.writer(file).writerows([("path", "label", "split"), *good_rows])
    result = pipeline.train(tmp_path / "good.csv", tmp_path / "run", "anomaly", defects.SETTINGS)
    assert tiny.are_weights_equal(tiny.read_weights(anomaly_run.model), tiny.read_weights(result.model))
    assert result.metrics["test"]["threshold"] == pytest.approx(anomaly_run.metrics["test"]["threshold"])
    assert "misses_unknown" in get_verdict_kinds(result) - get_verdict_kinds(anomaly_run)
    assert result.metrics["test"]["metric"] == "specificity"


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_new_normal_images_raise_false_alarms_at_the_stated_rate(anomaly_run, rate):
    photos = [defects.generate_part(image_index, is_defective=False)[0] for image_index in range(1000, 1200)]
    predictions = pipeline.load(anomaly_run.run, {"predict.false_alarm_rate": rate}).predict(photos)
    actual_rate = np.mean([prediction.label == "anomaly" for prediction in predictions])
    assert abs(actual_rate - rate) < 2.5 * np.sqrt(rate * (1 - rate) / 42)  # the threshold rests on 42 images


def test_a_requested_recall_replaces_the_rate(anomaly_run, parts):
    model = pipeline.load(anomaly_run.run, {"predict.recall": {"anomaly": 0.5}})
    predictions = model.predict(sorted((parts / "stain").iterdir()))
    assert 0.3 < np.mean([prediction.label == "anomaly" for prediction in predictions]) < 0.9


def test_four_good_photos_choose_the_task_by_themselves(tmp_path):
    data = defects.write_parts(tmp_path / "data", good_count=4, defective_count=0)
    result = pipeline.train(data, tmp_path / "run", overrides={"data.size": 84})
    assert result.metrics["task"] == "anomaly"
    assert {"misses_unknown", "false_alarms_not_promised"} <= get_verdict_kinds(result)
    (prediction,) = pipeline.load(result.run).predict(defects.generate_part(9, is_defective=True)[0])
    assert prediction.label == "anomaly"


def test_the_bank_has_a_bounded_size(parts, tmp_path):
    result = pipeline.train(parts, tmp_path / "run", "anomaly", defects.SETTINGS | {"model.centres": 50})
    assert tiny.read_weights(result.model)["head_patch_bank"][0].shape == (768, 50)


def test_corrections_and_new_images_continue_a_run(map_run, parts, tmp_path):
    data = shutil.copytree(parts, tmp_path / "data")
    defects.generate_part(500, is_defective=False)[0].save(data / "good/new.png")
    (tmp_path / "fixes.csv").write_text("path,label\ngood/good1.png,stain\n")
    overrides = {"data.corrections": str(tmp_path / "fixes.csv")}
    result = pipeline.train(data, tmp_path / "run", overrides=overrides, from_run=map_run.run)
    labels = {row["path"]: row["label"] for row in tiny.read_csv_rows(result.run / "split.csv")}
    assert (labels["good/new.png"], labels["good/good1.png"]) == ("good", labels["stain/stain0.png"])
    assert pipeline.load(result.run).has_maps and result.metrics["previous"]
    assert len(compare_runs([map_run.run, result.run], None, tmp_path / "comparison.html").rows) == 2


def test_a_patch_head_needs_a_normal_class(data_directory, tmp_path):
    with pytest.raises(UserError, match=r"data\.normal_class"):
        pipeline.train(data_directory, tmp_path / "run", "fast", defects.SETTINGS | {"model.head": "patch"})


def test_an_anomaly_model_can_start_a_classifier(anomaly_run, parts, tmp_path):
    result = pipeline.train(parts, tmp_path / "run", "fast", defects.SETTINGS, weights=anomaly_run.model)
    assert (result.metrics["task"], result.metrics["classes"]) == ("single", ["good", "stain"])
    assert result.metrics["test"]["roc_auc"] > 0.9


def test_masks_score_the_maps_and_change_no_weight(anomaly_run, tmp_path):
    data = defects.write_parts(tmp_path / "data", good_count=60, defective_count=30, with_masks=True)
    result = pipeline.train(data, tmp_path / "run", "anomaly", defects.SETTINGS)
    assert tiny.are_weights_equal(tiny.read_weights(anomaly_run.model), tiny.read_weights(result.model))
    assert anomaly_run.metrics["maps"] is None
    assert result.metrics["maps"]["peak_on_mask"] >= 0.8 * result.metrics["maps"]["images"] >= 6
