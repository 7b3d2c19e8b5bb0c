"""Solved heads and probes, in whole runs."""

import shutil
import sys

import keras
import numpy as np
import pytest
import tiny
from PIL import Image

import pipeline
from pipeline import UserError
from pipeline.config.loading import build_config
from pipeline.data.manifest import Sample
from pipeline.data.sampler import Sampler, should_skip_augmentation
from pipeline.models.artifact import ValidationResult, read_model_artifact
from pipeline.runs.directory import RunDirectory
from pipeline.runs.request import create_request
from pipeline.runs.state import RunState, StageState
from pipeline.services.lr_find import find_learning_rate
from pipeline.training.gradient.stage_model import StageModel
from pipeline.training.ridge_method import RidgeMethod

RIDGE_SETTINGS = {
    "model.hidden_units": 0, "model.head": "kernel", "model.taps": "auto", "model.dropout": 0, "augment.views": 1,
    "stage1.optimizer": "lbfgs", "stage1.epochs": 1, "stage2.epochs": 0, "stage3.epochs": 0,
}  # fmt: skip


@pytest.fixture(scope="module")
def ridge_result(data_directory, tmp_path_factory):
    return tiny.train_run(data_directory, tmp_path_factory.mktemp("solved") / "run", RIDGE_SETTINGS, evaluate=True)


def test_random_labels_cross_validate_at_chance_and_the_verdict_says_so(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(90):
        (directory := tmp_path / "data" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), "uint8")).save(directory / f"{index}.png")
    result = tiny.train_run(
        tmp_path / "data", tmp_path / "run", RIDGE_SETTINGS | {"model.taps": [1, 2, 3]}, evaluate=True
    )
    assert pipeline.load(result.run).embed(np.zeros((8, 8, 3), "uint8")).shape[1] > 90
    assert result.metrics["cross_validation"]["interval"][0] < 1 / 3
    assert result.metrics["verdicts"][0]["kind"] == "no_better_than_trivial"


def test_the_head_is_refitted_and_keeps_the_one_that_validation_can_judge(ridge_result, data_directory):
    artifact = read_model_artifact(ridge_result.model)
    assert ridge_result.metrics["cross_validation"]["images"] == 35
    assert not tiny.are_weights_equal(artifact.weights, artifact.without_refit().weights)
    assert tiny.are_weights_equal(artifact.without_refit().weights, tiny.read_weights(ridge_result.run / "last.hdf5"))
    assert pipeline.evaluate(ridge_result.run, split="val")["trained_on"] == 7
    assert ridge_result.model.samefile(ridge_result.run / "stage1.hdf5")
    pixels = np.array([tiny.generate_image(class_index, 99, 8) for class_index in range(3)])
    stock = keras.models.load_model(ridge_result.model, compile=False)(pixels.astype("float32"))
    np.testing.assert_allclose(stock, pipeline.load(ridge_result.run).probabilities(pixels), atol=1e-3)


def test_later_stage_starts_from_before_the_refit(ridge_result, tmp_path):
    run, tiny_rate_settings = (
        shutil.copytree(ridge_result.run, tmp_path / "run"),
        {"stage2.epochs": 1, "stage2.learning_rate": 1e-20},
    )
    first, second = tiny.read_log(tiny.train_run(None, run, tiny_rate_settings, base={}).run)
    assert float(second["val_loss"]) == pytest.approx(float(first["val_loss"]), rel=0.05, abs=1e-3)


def test_choices_and_weights_are_the_same_after_a_kill_and_from_a_cold_cache(
    ridge_result, data_directory, tmp_path, monkeypatch
):
    def simulate_kill(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RidgeMethod, "fit_stage", simulate_kill)
        tiny.train_run(data_directory, tmp_path / "run", RIDGE_SETTINGS)
    again = tiny.train_run(None, tmp_path / "run", base={}, evaluate=True)
    assert again.metrics["choices"] == ridge_result.metrics["choices"]
    assert tiny.are_weights_equal(tiny.read_weights(again.model), tiny.read_weights(ridge_result.model))


def test_round_of_corrections_needs_no_tensorflow_and_is_compared_with_the_last(ridge_result, tmp_path):
    tiny.generate_image(0, 77).save(tmp_path / "new.png")
    (tmp_path / "fixed.csv").write_text(f"path,label\nant/0_1.png,bee\n{tmp_path / 'new.png'},ant\n")
    code = (
        "import sys, pipeline; a, b, c = sys.argv[1:]; "
        "metrics = pipeline.train(None, b, overrides={'data.corrections': c}, from_run=a).metrics; "
        "print(metrics['previous']['images'], 'tensorflow' in sys.modules)"
    )
    process = tiny.run_stagefit(
        ridge_result.run, tmp_path / "run", tmp_path / "fixed.csv", command=[sys.executable, "-c", code]
    )
    assert process.stdout.split() == ["7", "False"], process.stderr
    assert len(tiny.read_csv_rows(tmp_path / "run/suspects.csv")) == 43


def test_callbacks_are_refused_by_a_solved_stage(data_directory, tmp_path):
    with pytest.raises(UserError, match="no steps for Keras callbacks"):
        tiny.train_run(data_directory, tmp_path / "run", RIDGE_SETTINGS, callbacks=[keras.callbacks.History()])


def test_stage_that_harms_its_probe_ends_with_the_probe(data_directory, tmp_path):
    harmful = {"stage1.start_from_probe": True, "stage1.weight_decay": 20, "loss.label_smoothing": 0.1}
    result = tiny.train_run(data_directory, tmp_path / "run", harmful, stage=1, evaluate=True)
    assert (result.metrics["best_epoch"], result.metrics["test_accuracy"]) == (0, 1)
    assert result.metrics["cross_validation"]["value"] == 1
    assert all(float(row["val_loss"]) > result.metrics["val_loss"] for row in tiny.read_log(result.run))
    probe = tiny.read_weights(result.model)
    result.model.unlink()
    tiny.train_run(None, result.run, {"stage2.weight_decay": 20}, stage=2, base={})
    assert tiny.are_weights_equal(tiny.read_weights(result.model), probe)


def test_epoch_replaces_the_probe_only_if_it_wins_by_a_standard_error(data_directory, tmp_path):
    tiny.train_run(
        data_directory, tmp_path / "run", {"stage1.start_from_probe": True, "stage1.weight_decay": 20}, stage=1
    )
    state = RunDirectory(tmp_path / "run").read_trained_checkpoint().state
    probe, margin = state.best, state.stages[1].probe_margin
    assert probe.epoch == 0 and margin > 0
    for gain, winner in ((0.9, 1), (1.1, 2)):
        epoch = ValidationResult(stage=2, epoch=1, val_loss=probe.val_loss - gain * margin, val_accuracy=1)
        assert state.replace_fields(stages=state.stages | {2: StageState(best=epoch)}).best.stage == winner


def test_epoch_of_few_images_takes_whole_passes_until_it_has_enough_steps():
    samples = [Sample(str(index), "ant", "train") for index in range(20)]
    sampler = Sampler(build_config(tiny.TINY_SETTINGS, {"stage1.min_epoch_steps": 10}), tiny.TASK, samples)
    assert (sampler.steps_per_pass, sampler.get_steps_per_epoch(1), sampler.get_steps_per_epoch(2)) == (3, 12, 3)


def test_the_finder_makes_few_batches_of_few_images(data_directory, tmp_path, monkeypatch):
    step_counts, stream_batches = [], StageModel.stream_batches
    monkeypatch.setattr(
        StageModel,
        "stream_batches",
        lambda stage, steps: step_counts.append(len(steps)) or stream_batches(stage, steps),
    )
    find_learning_rate(
        create_request(data_directory, tmp_path / "run", None, tiny.TINY_SETTINGS | {"augment.views": "fresh"}, 1)
    )
    assert step_counts == [8 * 4]


@pytest.mark.parametrize(("gain", "expected_stages"), [(0.9, (1, 3)), (1.1, (2, 2))])
def test_stage_replaces_an_earlier_one_only_if_it_wins_by_half_a_standard_error(gain, expected_stages):
    """Stage 3 is compared with the stage that was kept, so a gain that stage 2 fell short with still counts."""
    val_losses = {1: 1.0, 2: 1 - 0.1 * gain, 3: 0.88}
    stages = {
        stage: StageState(
            best=ValidationResult(stage=stage, epoch=1, val_loss=loss, val_accuracy=1, standard_error=0.2)
        )
        for stage, loss in val_losses.items()
    }
    state = RunState(config=build_config(), task=tiny.TASK, source="", stages={1: stages[1], 2: stages[2]})
    assert (state.best.stage, state.replace_fields(stages=stages).best.stage) == expected_stages


@pytest.mark.parametrize(
    ("changes", "train_count", "expected"),
    [
        ({}, 1001, True),
        ({}, 1000, False),
        ({"augment.views": 2}, 1001, False),
        ({"augment.rotation_range": 30}, 1001, False),
        ({"stage2.epochs": 4}, 1001, False),
        ({"stage1.train_from": "all"}, 1001, False),
    ],
)
def test_only_the_default_augmentation_of_a_short_run_on_many_images_is_skipped(changes, train_count, expected):
    assert should_skip_augmentation(build_config(changes), train_count) == expected


def test_a_run_keeps_its_choice_of_no_views(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.sampler._MAX_AUGMENTED_IMAGE_COUNT", 10)
    run = tiny.train_run(data_directory, tmp_path / "auto", {"augment.views": "auto"}, stage=1).run
    monkeypatch.undo()
    tiny.train_run(None, run, stage=2, base={})
    unaugmented = {"augment.rotation_range": 0, "augment.zoom_range": 0, "augment.horizontal_flip": False}
    tiny.assert_same_run(tiny.train_run(data_directory, tmp_path / "plain", unaugmented, stage=(1, 2)).run, run)
