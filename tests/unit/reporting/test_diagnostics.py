"""Verdicts, the headline and the stage summaries, from synthetic predictions and logs."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.analysis.scoring import score_out_of_fold
from pipeline.config import Config
from pipeline.models.artifact import ValidationResult
from pipeline.reporting.diagnostics import collect_evidence, diagnose_run
from pipeline.reporting.formatting import describe_rare_class, list_tradeoff_rows
from pipeline.reporting.stages import summarize_stages
from pipeline.reporting.text import format_training_result
from pipeline.runs.state import Diagnosis, EpochRecord, RunState, StageState
from pipeline.tasks import create_task
from pipeline.tasks.scoring import score_outputs

LABELS = {"single": ["a", "b"], "multi": ["a", "b", "a|b", ""], "number": ["0", "1", "2", "5"]}
BINARY_TASK = create_task("single", ["a", "b"])
GROUP_SUMMARY = {
    "source": "declared",
    "description": "Inferred 40 groups.",
    "divided_count": 0,
    "scarce_classes": {},
    "cautions": [],
}


def generate_logits(task, labels, noise, rng):
    targets = task.encode_targets(labels)
    exact_logits = targets if task.name == "number" else 4 * targets - 2
    return exact_logits + rng.normal(0, noise, targets.shape)


def score_test(task, labels, answers=None, noise=0.1, recalls=None, group_size=1):
    rng = np.random.default_rng(0)
    targets = task.encode_targets(labels)
    calibration = task.objective.calibrate(generate_logits(task, labels, noise, rng), targets)
    outputs = task.objective.compute_outputs(generate_logits(task, answers or labels, noise, rng))
    return score_outputs(task, outputs, targets, calibration, recalls or {}, np.arange(len(labels)) // group_size)


def score_folds(task, labels, answers=None, noise=0.1):
    logits = generate_logits(task, answers or labels, noise, np.random.default_rng(1))
    return score_out_of_fold(task, logits, task.encode_targets(labels))


def create_state(task, *stage_epochs):
    """Each stage lists its (accuracy, val_loss, val_accuracy) by epoch. Without stages, a head is solved."""
    settings = {}
    stages = {}
    log = []
    for stage_index, epochs in enumerate(stage_epochs or [[(1, 0.9, 0.6)]], 1):
        records = [
            EpochRecord(
                stage=stage_index,
                epoch=epoch,
                learning_rate=1,
                loss=1 / epoch,
                accuracy=accuracy,
                val_loss=val_loss,
                val_accuracy=val_accuracy,
                seconds=1,
            )
            for epoch, (accuracy, val_loss, val_accuracy) in enumerate(epochs, 1)
        ]
        best_record = min(records, key=lambda record: record.val_loss)
        best = ValidationResult(**best_record.model_dump(), calibration={"images": 100})
        stages[stage_index] = StageState(best=best, finished=True, epoch=len(records), step=len(stage_epochs))
        settings[f"stage{stage_index}.optimizer"] = "adam" if stage_epochs else "lbfgs"
        settings[f"stage{stage_index}.epochs"] = len(records)
        log += records
    return RunState(config=Config().replace_settings(settings), task=task, source="", stages=stages, log=log)


def get_verdicts_by_kind(state, test, folds=None, unseen_test=None, **options):
    evidence = collect_evidence(state, test, folds, unseen_test)
    return {verdict["kind"]: verdict for verdict in diagnose_run(state, evidence, **options)}


def get_verdicts(labels, name="single", noise=0.1, answers=None, fold_labels=None, stages=(), recalls=None, **options):
    task = create_task(name, labels)
    test = score_test(task, labels, answers, noise, recalls)
    folds = score_folds(task, fold_labels, noise=noise) if fold_labels else None
    return get_verdicts_by_kind(create_state(task, *stages), test, folds, **options)


def format_summary(test, folds=None, unseen_test=None):
    state = create_state(BINARY_TASK)
    evidence = collect_evidence(state, test, folds, unseen_test)
    metrics = {
        "headline": evidence.create_headline(),
        "verdicts": diagnose_run(state, evidence),
        "test": test,
        "test_unseen_groups": unseen_test,
        "cross_validation": folds,
        "best_stage": 1,
        "best_epoch": 1,
        "model_bytes": 1,
    }
    return format_training_result(SimpleNamespace(run=Path(), model=Path(), report=Path(), metrics=metrics))


@pytest.mark.parametrize("name", LABELS)
def test_good_model_useless_model_and_small_test(name):
    assert list(get_verdicts(LABELS[name] * 50, name)) == ["all_well"]
    assert get_verdicts(LABELS[name] * 50, name, noise=100)["no_better_than_trivial"]["level"] == "bad"
    verdicts = get_verdicts(LABELS[name] * 2, name, fold_labels=LABELS[name] * 50)
    assert list(verdicts) == ["too_few_test_images", "better_than_trivial"]
    assert "cross-validation" in verdicts["better_than_trivial"]["text"]


def test_ninety_percent_that_finds_no_defect_is_bad():
    verdicts = get_verdicts(["ok"] * 180 + ["defect"] * 20, answers=["ok"] * 200)
    assert verdicts["no_better_than_trivial"]["text"] == (
        "The model is no better than always naming the largest class, 'ok': "
        "its accuracy on 200 test images is 90.0%, against 90.0%."
    )
    assert verdicts["class_never_found"]["level"] == "bad"
    assert "'defect' (0 of 20" in verdicts["class_never_found"]["text"]


def test_model_that_trades_accuracy_for_a_small_class_is_not_called_useless():
    verdicts = get_verdicts(["ok"] * 180 + ["defect"] * 20, answers=["ok"] * 155 + ["defect"] * 45)
    assert verdicts["no_better_than_trivial"]["level"] == "warning"


def test_good_cross_validation_does_not_excuse_a_failed_test():
    verdicts = get_verdicts(["a", "b"] * 20, answers=["a", "a", "b", "b"] * 10, fold_labels=["a", "b"] * 100)
    assert verdicts["no_better_than_trivial"]["level"] == "bad"
    assert "test_differs" in verdicts


def test_four_wrong_images_do_not_blame_the_labels():
    folds = score_folds(BINARY_TASK, ["a", "b"] * 2, ["b", "a"] * 2)
    verdict = get_verdicts_by_kind(create_state(BINARY_TASK), None, folds)["no_better_than_trivial"]
    assert (verdict["level"], verdict["advice"]) == ("warning", "So few images cannot tell. Label more.")


def test_class_that_is_mostly_missed():
    verdicts = get_verdicts(["a"] * 100 + ["b"] * 100, answers=["a"] * 160 + ["b"] * 40)
    assert "'b' (it finds 40 of 100)" in verdicts["class_mostly_missed"]["text"]
    assert "all_well" not in verdicts


def test_rare_class_is_judged_by_cross_validation_too():
    test = score_test(BINARY_TASK, ["a"] * 98 + ["b"] * 2, ["a"] * 99 + ["b"])
    folds = score_folds(BINARY_TASK, ["a"] * 588 + ["b"] * 12, ["a"] * 599 + ["b"])
    verdicts = get_verdicts_by_kind(create_state(BINARY_TASK), test, folds)
    assert "'b' (it finds 2 of 14)" in verdicts["class_mostly_missed"]["text"]
    assert describe_rare_class(folds) == "Of the rare class “b” it misses 11 of 12 images (92%)."
    assert "“b” it misses 1 of 2 images" in format_summary(test, folds)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([[(0.9, 0.8, 0.6), (1, 0.79, 0.64)]], {"overfitting"}),
        ([[(0.8, 0.4, 0.8), (0.9, 0.5, 0.8)]], {"overfitting"}),
        ([[(0.6, 0.8, 0.6), (0.7, 0.6, 0.7)]], {"still_improving"}),
        ([[(0.6, 0.8, 0.6), (0.7, 0.6, 0.7)], [(0.7, 0.7, 0.7)]], {"still_improving", "stage_not_kept"}),
        ([[(0.6, 0.8, 0.6), (0.7, 0.6, 0.7)], [(0.7, 0.5, 0.7)]], set()),
        ([[(0.9, 0.3, 0.9), (0.92, 0.299, 0.9)]], set()),
        ([[(0.6, 1.2, 0.6), (0.7, 0.9, 0.7)]], set()),  # the training loss, 0.5, is far below the validation loss
        ([], set()),
    ],
)
def test_overfitting_and_improving_are_detected_from_the_log(stages, expected):
    assert get_verdicts(["a", "b"] * 50, stages=stages).keys() - {"all_well", "better_than_trivial"} == expected


def test_stage_that_is_still_improving_is_not_advised_away():
    verdicts = get_verdicts(["a", "b"] * 50, stages=[[(0.7, 0.5, 0.7)], [(0.6, 0.8, 0.6), (0.7, 0.6, 0.7)]])
    assert "stage2.epochs=4" in verdicts["still_improving"]["advice"]
    assert verdicts["stage_not_kept"]["advice"] == ""


def test_too_few_examples_cannot_promise_a_recall():
    assert "about 62 held out" in get_verdicts(["a", "b"] * 20, recalls={"a": 0.9})["recall_not_promised"]["advice"]
    assert "recall" in get_verdicts(["a", "b"] * 200, noise=2, recalls={"a": 0.9})
    assert "recall_missed" in get_verdicts(["a", "b"] * 99, answers=["a", "b", "b"] * 66, recalls={"a": 0.9})


def test_false_alarms_of_a_high_recall_are_not_blamed_on_the_model_or_the_test():
    labels = ["a"] * 100 + ["b"] * 900
    verdicts = get_verdicts(labels, noise=3.5, fold_labels=labels * 2, recalls={"a": 0.99})
    assert "the price of predict.recall" in verdicts["no_better_than_trivial"]["text"]
    assert "test_differs" not in verdicts


@pytest.mark.parametrize("name", ["single", "multi"])
@pytest.mark.parametrize("recalls", [{}, {"a": 0.85}])
def test_recall_table_has_one_row_in_use(name, recalls):
    test = score_test(create_task(name, LABELS[name]), LABELS[name] * 50, noise=2, recalls=recalls)
    tradeoff = test["tradeoffs"][0]
    (row,) = (row for row in list_tradeoff_rows(tradeoff) if row["chosen"])
    assert (row["found"], row["false_alarms"]) == (tradeoff["found"], tradeoff["false_alarms"])


@pytest.mark.parametrize(("accuracy", "expected"), [(0.9, "cut the held-out errors by 50%"), (0.8, "may not help")])
def test_learning_curve_says_whether_more_images_help(accuracy, expected):
    curve = [{"images": 100, "loss": 0.5, "accuracy": 0.8}, {"images": 200, "loss": 0.4, "accuracy": accuracy}]
    assert expected in get_verdicts(["a", "b"] * 50, learning_curve=curve)["more_photos"]["text"]


def test_flat_learning_curve_contradicts_no_other_verdict():
    curve = [{"images": image_count, "loss": 0.5, "accuracy": 0.8} for image_count in (100, 200)]
    assert "may not help" not in get_verdicts(["a", "b"] * 10, learning_curve=curve)["more_photos"]["text"]
    state = create_state(BINARY_TASK).replace_fields(started_fine_tuned=True)
    verdicts = get_verdicts_by_kind(state, score_test(BINARY_TASK, ["a", "b"] * 50), learning_curve=curve)
    assert "It is unclear" in verdicts["more_photos"]["text"]


def test_corrected_test_labels_are_declared_and_not_praised():
    changes = [{"split": "test", "old": "a"}, {"split": "test", "old": None}, {"split": "train", "old": "a"}]
    verdicts = get_verdicts(["a", "b"] * 50, label_changes=changes)
    assert "1 test image." in verdicts["test_labels_corrected"]["text"]
    assert verdicts["better_than_trivial"]["level"] == "warning"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"all_well"}),
        ({"source": "inferred"}, {"all_well", "groups_inferred"}),
        ({"divided_count": 2}, {"better_than_trivial", "splits_share_groups"}),
        ({"scarce_classes": {"a": 2}}, {"better_than_trivial", "too_few_groups"}),
        ({"cautions": ["Two clips."]}, {"better_than_trivial", "groups_too_few_to_split"}),
    ],
)
def test_group_summary_gives_verdicts(changes, expected):
    assert get_verdicts(["a", "b"] * 50, group_summary=GROUP_SUMMARY | changes).keys() == expected


def test_target_outliers_are_named():
    task = create_task("number", LABELS["number"])
    diagnosis = Diagnosis(stage=1, epoch=1, target_outliers=[("7.png", 100.0)])
    state = create_state(task).replace_fields(diagnosis=diagnosis)
    verdicts = get_verdicts_by_kind(state, score_test(task, LABELS["number"] * 50))
    assert "7.png (100)" in verdicts["target_outliers"]["text"]


def test_headline_is_the_test_unless_it_has_few_groups():
    labels = ["a"] * 60 + ["b"] * 60
    folds = score_folds(BINARY_TASK, labels * 3)
    assert format_summary(score_test(BINARY_TASK, labels), folds).startswith("Test: accuracy 100.0%")
    first_line, reason_line, test_line, *_ = format_summary(
        score_test(BINARY_TASK, labels, group_size=20), folds
    ).split("\n")
    assert first_line.startswith("Cross-validation: accuracy 100.0%")
    assert "the test is too small" in reason_line
    assert "61.0% to 100.0%) on 120 test images in 6 groups" in test_line


def test_inflated_test_is_neither_first_nor_praised():
    labels = ["a", "b"] * 50
    chance_answers = ["a", "a", "b", "b"] * 25
    test = score_test(BINARY_TASK, labels) | {"shared_group_images": 60}
    folds = score_folds(BINARY_TASK, labels, chance_answers)
    unseen_test = score_test(BINARY_TASK, labels[:40], chance_answers[:40])
    for summary, first_words in (
        (format_summary(test, folds, unseen_test), "Test, unseen groups: accuracy 50.0%"),
        (format_summary(test, folds), "Cross-validation: accuracy 50.0%"),
        (format_summary(test), "Test, inflated: accuracy 100.0%"),
    ):
        assert summary.startswith(first_words)
        assert "the test figure of 100.0% is inflated" in summary
        assert "Good:" not in summary


def test_stages_say_why_they_were_kept_and_a_solved_head_has_its_own_row():
    state = create_state(BINARY_TASK, [(0.6, 0.8, 0.6), (0.7, 0.6, 0.7)], [(0.7, 0.7, 0.7)])
    probe_result = ValidationResult(stage=1, epoch=0, val_loss=0.5, val_accuracy=0.75)
    first_stage = state.stages[1].replace_fields(best=probe_result, probe_loss=0.5)
    first, second = summarize_stages(state.replace_fields(stages=state.stages | {1: first_stage}))
    rows = [(row.title, row.val_loss, row.is_kept) for row in first.rows]
    assert rows == [("solved head", 0.5, True), ("epoch 2", 0.6, False)]
    assert "It was sound: the training loss fell from 1 to 0.5. The solved head is the model kept" in first.description
    assert "It is not kept" in second.description


def test_rate_that_undoes_the_earlier_stage_is_not_called_sound():
    epochs = [(0.7, 0.7, 0.7)] * 4
    _, second = summarize_stages(create_state(BINARY_TASK, epochs, epochs))
    assert "It may be too high: the training loss first jumped from 0.25 to 1." in second.description
