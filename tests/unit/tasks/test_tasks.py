"""What every task must do, on arrays."""

import itertools
import json
import math

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy import stats
from scipy.special import logit
from sklearn import metrics as reference

from pipeline import UserError
from pipeline.analysis.label_issues import format_label_issues_csv, rank_label_issues
from pipeline.data.manifest import Sample
from pipeline.data.spreadsheet import parse_csv
from pipeline.reporting.predictions import get_sort_directories
from pipeline.tasks import AnyTask, Calibration, MultiLabel, Regression, SingleLabel, create_task, metrics
from pipeline.tasks.intervals import compute_wilson_interval
from pipeline.tasks.scoring import score_outputs

RANDOM = np.random.default_rng(0)
LABELS = {
    "single": list(RANDOM.choice(list("abc"), 300, p=[0.7, 0.2, 0.1])),
    "multi": ["|".join(np.array(list("abc"))[row]) for row in RANDOM.random((300, 3)) < [0.5, 0.2, 0.1]],
    "number": [str(value) for value in RANDOM.normal(50, 20, 300).clip(30, 80)],
}


@pytest.fixture(params=LABELS)
def case(request):
    """A task, its targets, and the scores of a fair least-squares head."""
    task = create_task(request.param, LABELS[request.param])
    targets = task.encode_targets(LABELS[request.param])
    return task, targets, (targets + np.random.default_rng(1).normal(0, 0.4, targets.shape)).astype(np.float32)


def test_a_task_and_its_calibration_survive_json(case):
    task, targets, scores = case
    assert TypeAdapter(AnyTask).validate_json(task.model_dump_json()) == task
    calibration = task.objective.calibrate(scores, targets)
    assert Calibration.model_validate_json(calibration.model_dump_json()) == calibration


def test_keras_agrees_with_numpy(case):
    import keras

    from pipeline.models.head import build_output_layers
    from pipeline.models.keras.objectives import compute_keras_accuracies, create_keras_loss

    task, targets, logits = case
    loss, accuracy = task.objective.compute_loss_and_accuracy(logits, targets)
    assert float(create_keras_loss(task, 0)(targets, logits)) == pytest.approx(loss, rel=1e-5)
    tensors = map(keras.ops.convert_to_tensor, (logits, targets))
    assert np.mean(compute_keras_accuracies(task, *tensors)) == pytest.approx(accuracy, rel=1e-5)
    scaled = keras.layers.Rescaling(*task.objective.get_output_scale_and_offset(2.0))(logits)
    np.testing.assert_allclose(
        build_output_layers(keras.layers, scaled, task.objective),
        task.objective.compute_outputs(logits, 2.0),
        rtol=1e-5,
    )


def test_scaling_improves_scores_and_never_turns_them_round(case):
    task, targets, scores = case
    scale, offset = task.objective.fit_scale_and_offset(scores * 0.6, targets)
    assert (
        task.objective.compute_losses(scores * 0.6 * scale + offset, targets).mean()
        < task.objective.compute_losses(scores * 0.6, targets).mean()
    )
    assert (task.objective.fit_scale_and_offset(-scores, targets)[0] > 0).all()


def test_balanced_weights_have_a_mean_of_one(case):
    task, targets, _ = case
    weights = task.objective.compute_sample_weights(targets, True)
    assert weights.mean() == pytest.approx(1) and weights.max() > 1.1
    assert (task.objective.compute_sample_weights(targets, False) == 1).all()


def test_the_first_loss():
    for name, expected in ("single", math.log(3)), ("multi", math.log(2)):
        task = create_task(name, LABELS[name])
        assert task.objective.compute_initial_loss(task.encode_targets(LABELS[name])) == pytest.approx(expected)


def test_strata_are_the_rarest_label_or_a_band_of_values():
    labels = ["a|b", "a", "", "a|b|c"]
    assert create_task("multi", labels).get_strata(labels) == ["b", "a", "", "c"]
    labels = ["0"] * 70 + ["1"] * 10 + ["5"] * 20
    assert create_task("number", labels).get_strata(labels) == ["from 0.0"] * 80 + ["from 5.0"] * 20


def test_test_labels_never_shape_a_number():
    assert create_task("number", ["1", "3"], "mass", ["900"]) == Regression(
        classes=["mass"], mean=2, deviation=1, low=1, high=3
    )
    with pytest.raises(UserError, match="'mass' = 3"):
        create_task("number", ["3", "3.0"], "mass")


def test_the_temperature_is_recovered_bounded_and_skipped_on_little_data():
    task, logits = SingleLabel(classes=list("abcdefgh")), np.random.default_rng(0).normal(0, 2, (4000, 8))
    targets = np.eye(8)[(logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)]  # from the softmax
    assert task.objective.calibrate(2.5 * logits, targets).temperature == pytest.approx(2.5, rel=0.05)
    assert task.objective.calibrate(100 * logits, targets).temperature == pytest.approx(4, rel=0.01)
    assert task.objective.calibrate(2.5 * logits[:50], targets[:50]).temperature == 1
    assert task.objective.calibrate(logits, np.eye(8)[logits.argmax(1)]).temperature == 1


def score_noisy_model(name, recalls=None, noise=0.6):
    """A task, the true labels, a fair model's outputs and its scores, with thresholds from other noise."""
    labels = LABELS[name]
    task = create_task(name, labels)
    targets = task.encode_targets(labels)
    held_out, logits = (targets + np.random.default_rng(seed).normal(0, noise, targets.shape) for seed in (1, 2))
    calibration = task.objective.calibrate(held_out, targets)
    outputs = task.objective.compute_outputs(logits, calibration.temperature).round(2)  # with ties
    return (
        task,
        targets,
        outputs,
        json.loads(json.dumps(score_outputs(task, outputs, targets, calibration, recalls or {}))),
    )


def get_class_columns(scores, *keys):
    return [[row[key] for row in scores["per_class"]] for key in keys]


def test_one_label_scores_agree_with_scikit_learn():
    _, targets, outputs, scores = score_noisy_model("single")
    labels, predicted = targets.argmax(1), outputs.argmax(1)
    expected = reference.precision_recall_fscore_support(labels, predicted, average=None)
    np.testing.assert_allclose(get_class_columns(scores, "precision", "recall", "f1", "images"), expected)
    assert scores["mean_class_accuracy"] == pytest.approx(reference.balanced_accuracy_score(labels, predicted))
    assert scores["roc_auc"] == pytest.approx(reference.roc_auc_score(targets, outputs))
    matrix = reference.confusion_matrix(labels, predicted) * (1 - np.eye(3))
    assert [row["taken_for"]["images"] for row in scores["per_class"]] == matrix.max(1).tolist()
    assert scores["trivial"]["value"] == LABELS["single"].count("a") / 300
    assert compute_wilson_interval(80, 100) == pytest.approx((0.7112, 0.8666), abs=1e-4)


def test_scores_of_thousands_of_classes_stay_small():
    task, random = SingleLabel(classes=[f"c{index}" for index in range(2000)]), np.random.default_rng(0)
    labels = random.integers(0, 2000, 300)
    targets = task.encode_targets([task.classes[index] for index in labels])
    logits = random.standard_normal(targets.shape, np.float32) + 3 * targets
    calibration = task.objective.calibrate(logits, targets)
    scores = score_outputs(task, task.objective.compute_outputs(logits), targets, calibration, {})
    assert scores["top5_accuracy"] == reference.top_k_accuracy_score(labels, logits, k=5, labels=np.arange(2000))
    assert len(json.dumps(scores)) + len(calibration.model_dump_json()) < 300 * 2000


def test_several_labels_scores_agree_with_scikit_learn():
    _, targets, outputs, scores = score_noisy_model("multi")
    assert scores["value"] == pytest.approx(reference.average_precision_score(targets, outputs))
    assert scores["roc_auc"] == pytest.approx(reference.roc_auc_score(targets, outputs))
    answered = outputs >= get_class_columns(scores, "threshold")[0]
    expected = reference.precision_recall_fscore_support(targets, answered, average=None)
    np.testing.assert_allclose(get_class_columns(scores, "precision", "recall", "f1", "images"), expected)
    assert scores["accuracy"] == reference.accuracy_score(targets, answered)


def test_chance_average_precision_is_the_mean_over_every_order():
    orders = [np.array(order) for order in itertools.permutations([True, True, False, False, False])]
    mean = np.mean([metrics.compute_average_precision(np.arange(5), order) for order in orders])
    assert metrics.compute_chance_average_precision(np.array(2), 5) == pytest.approx(mean)


def test_a_label_threshold_has_the_best_f1():
    task, targets = MultiLabel(classes=["a"]), np.repeat([1.0, 0, 1, 0], [6, 1, 2, 11])[:, None]
    probabilities = np.linspace(0.4, 0.02, 20)[:, None]
    assert task.objective.calibrate(logit(probabilities), targets).thresholds == pytest.approx([0.23])  # the first nine


def test_number_scores_agree_with_scikit_learn():
    task, _, outputs, scores = score_noisy_model("number")
    values = task.parse_values(LABELS["number"])
    expected = reference.mean_absolute_error, reference.root_mean_squared_error, reference.r2_score
    for key, function in zip(("value", "root_mean_squared_error", "r2"), expected):
        assert scores[key] == pytest.approx(function(values, outputs))
    errors = np.abs(outputs[:, 0] - values)
    assert scores["interval"] == pytest.approx(stats.t.interval(0.95, 299, errors.mean(), stats.sem(errors)))
    assert (outputs.min(), outputs.max()) == (30, 80)


@pytest.mark.parametrize("name", ["single", "multi"])
def test_a_recall_holds_on_new_images_on_average(name):
    task, random, recalls = create_task(name, ["a", "b"]), np.random.default_rng(0), []
    labels = ["a"] * 29 + ["b"] * 60
    targets = task.encode_targets(labels)
    for _ in range(200):
        held_out, new = (targets + random.normal(0, 1, targets.shape) for _ in range(2))
        thresholds = task.get_thresholds(task.objective.calibrate(held_out, targets), {"a": 0.9})
        recalls += [
            "a" in task.split_label(answer)
            for answer in task.decode_answers(task.objective.compute_outputs(new), thresholds)[:29]
        ]
    assert np.mean(recalls) == pytest.approx(0.9, abs=0.015)


def test_the_tradeoff_counts_what_the_model_answers():
    *_, scores = score_noisy_model("single", {"b": 0.85})
    (tradeoff,) = scores["tradeoffs"]
    (chosen,) = (row for row in tradeoff["rows"] if row["chosen"])
    b = scores["per_class"][1]
    assert chosen["found"] == tradeoff["found"] == b["found"] and chosen["false_alarms"] == b["predicted"] - b["found"]
    assert [row["missed"] for row in tradeoff["rows"]] == sorted(
        (row["missed"] for row in tradeoff["rows"]), reverse=True
    )
    assert not score_noisy_model("single", {"c": 0.99})[-1]["tradeoffs"][0]["enough"]


def test_thresholds_give_the_same_answers_without_the_temperature():
    task = create_task("multi", LABELS["multi"])
    targets = task.encode_targets(LABELS["multi"])
    logits, new = (9 * (targets - 0.5 + np.random.default_rng(seed).normal(0, 0.6, targets.shape)) for seed in (1, 2))
    tempered = task.objective.calibrate(logits, targets)
    answers = [
        task.decode_answers(
            task.objective.compute_outputs(new, calibration.temperature), task.get_thresholds(calibration, {"a": 0.8})
        )
        for calibration in (tempered, tempered.without_temperature())
    ]
    assert tempered.temperature > 2 and answers[0] == answers[1]


def test_a_recall_must_name_a_class():
    with pytest.raises(UserError, match="Did you mean 'defective'"):
        create_task("single", ["defective", "ok"]).check_recall({"defect": 0.9})
    with pytest.raises(UserError, match="predicts a number"):
        create_task("number", ["1", "2"]).check_recall({"1": 0.9})


@pytest.mark.parametrize(("name", "wrong"), [("single", "c"), ("multi", "a|b|c"), ("number", "200.0")])
def test_a_wrong_label_is_the_first_suspect(name, wrong):
    task, labels = create_task(name, LABELS[name]), list(LABELS[name])
    targets = task.encode_targets(labels)
    logits = targets + 0.01 if name == "number" else 8 * targets - 4
    index = next(index for index, label in enumerate(labels) if label != wrong)
    original, labels[index] = labels[index], wrong
    samples = [Sample(f"{row_index}.png", label) for row_index, label in enumerate(labels)]
    rows = rank_label_issues(
        task, task.objective.calibrate(logits, targets), samples, task.objective.compute_outputs(logits)
    )
    first, *others = parse_csv(text := format_label_issues_csv(rows, task.to_cell))
    assert "'" not in text
    assert (first["path"], first["label"]) == (f"{index}.png", wrong)
    np.testing.assert_allclose(*task.encode_targets([first["suggested"], original]), atol=0.02)
    assert all(row["suggested"] == row["label"] for row in others)


def test_a_number_is_filed_under_a_round_value():
    task = create_task("number", ["-3", "41"])
    assert [get_sort_directories(task, np.array([value]), {}) for value in (-0.2, 13, 41)] == [
        ["about 0"],
        ["about 15"],
        ["about 40"],
    ]
