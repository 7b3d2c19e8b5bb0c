"""The coverage of 95% intervals on simulated groups, and the other counts that groups change."""

import numpy as np
import pytest
from scipy import stats

from pipeline.analysis.label_issues import rank_label_issues
from pipeline.analysis.paired_comparison import compare_paired_answers
from pipeline.analysis.scoring import score_out_of_fold
from pipeline.data.manifest import Sample
from pipeline.tasks import Calibration, create_task
from pipeline.tasks.intervals import (
    compute_mean_error_interval,
    compute_proportion_interval,
    compute_wilson_interval,
    index_groups,
)
from pipeline.tasks.scoring import score_outputs
from pipeline.training.linear_probe import fit_head

MIN_COVERAGE = 0.9
BINARY_TASK = create_task("single", ["a", "b"])


def draw_group_ids(rng, group_count, is_unequal=False):
    sizes = rng.geometric(0.1, group_count) if is_unequal else 20
    return np.repeat(np.arange(group_count), sizes)


def measure_coverage(draw_interval, truth, trial_count):
    rng = np.random.default_rng(0)
    intervals = np.array([draw_interval(rng) for _ in range(trial_count)])
    return np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1]))


@pytest.mark.parametrize("is_unequal", [False, True])
@pytest.mark.parametrize("group_count", [6, 40])
@pytest.mark.parametrize(("accuracy", "concentration"), [(0.5, 0.001), (0.7, 2), (0.9, 0.001)])
def test_accuracy_interval_covers_the_truth(accuracy, concentration, group_count, is_unequal):
    """At a concentration near 0, each group is all right or all wrong."""

    def draw_interval(rng):
        group_ids = draw_group_ids(rng, group_count, is_unequal)
        group_accuracies = rng.beta(concentration * accuracy, concentration * (1 - accuracy), group_count)
        return compute_proportion_interval(rng.random(len(group_ids)) < group_accuracies[group_ids], group_ids)

    assert measure_coverage(draw_interval, accuracy, 300) >= MIN_COVERAGE


def test_six_correct_groups_count_as_six_images():
    interval = compute_proportion_interval(np.ones(120, bool), np.repeat(np.arange(6), 20))
    assert interval == pytest.approx(compute_wilson_interval(6, 6))


def test_groups_of_independent_images_cost_little_precision():
    rng = np.random.default_rng(0)
    is_correct = rng.random(5000) < 0.8
    grouped_width = np.ptp(compute_proportion_interval(is_correct, np.arange(5000) // 5))
    assert grouped_width < 1.1 * np.ptp(compute_wilson_interval(is_correct.sum(), 5000))


def test_independent_images_get_the_textbook_intervals():
    errors = np.random.default_rng(0).random(30)
    expected = stats.t.interval(0.95, 29, errors.mean(), stats.sem(errors))
    assert compute_mean_error_interval(errors, np.arange(30), 1) == pytest.approx(expected)
    assert compute_proportion_interval(np.arange(100) < 80, np.arange(100)) == compute_wilson_interval(80, 100)
    with pytest.raises(ValueError, match="one for each of 3 images"):
        index_groups([0, 1], 3)


@pytest.mark.parametrize("is_unequal", [False, True])
@pytest.mark.parametrize("group_count", [6, 40])
def test_mean_error_interval_covers_the_truth(group_count, is_unequal):
    def draw_interval(rng):
        group_ids = draw_group_ids(rng, group_count, is_unequal)
        return compute_mean_error_interval(np.abs(rng.normal(size=group_count))[group_ids], group_ids, 6)

    assert measure_coverage(draw_interval, np.sqrt(2 / np.pi), 300) >= MIN_COVERAGE


@pytest.mark.parametrize("group_count", [6, 40])
@pytest.mark.parametrize("signal", [0, 1.5])
def test_mean_average_precision_interval_covers_the_truth(signal, group_count):
    task = create_task("multi", ["a|b|c"])

    def draw_scores(rng, group_ids):
        targets = rng.random((group_ids.max() + 1, 3)) < 0.4
        logits = (rng.normal(size=targets.shape) + signal * targets)[group_ids]
        outputs = task.objective.compute_outputs(logits + rng.normal(0, 0.1, logits.shape))
        return score_outputs(task, outputs, targets[group_ids], Calibration(), {}, group_ids)

    truth = draw_scores(np.random.default_rng(1), np.arange(20_000))["value"]
    coverage = measure_coverage(lambda rng: draw_scores(rng, draw_group_ids(rng, group_count))["interval"], truth, 100)
    assert coverage >= MIN_COVERAGE


@pytest.mark.parametrize(("group_count", "group_size"), [(12, 5), (34, 5), (80, 1)])
def test_cross_validation_interval_covers_chance_for_random_labels(group_count, group_size):
    group_ids = np.repeat(np.arange(group_count), group_size)
    targets = np.eye(2, dtype=np.float32)[group_ids % 2]

    def draw_interval(rng):
        features = rng.normal(size=(group_count, 40))[group_ids] + rng.normal(0, 0.3, (len(group_ids), 40))
        head = fit_head(features.astype(np.float32), targets, BINARY_TASK, group_ids < 2, group_ids, ("linear",))
        return score_out_of_fold(BINARY_TASK, head.out_of_fold_logits, targets, group_ids)["interval"]

    assert measure_coverage(draw_interval, 0.5, 60) >= MIN_COVERAGE


def test_paired_comparison_counts_groups():
    answers = (["a"] * 60, ["b"] * 40 + ["a"] * 20, ["a"] * 60)
    assert not compare_paired_answers(BINARY_TASK, *answers)["could_be_chance"]
    comparison = compare_paired_answers(BINARY_TASK, *answers, np.arange(60) // 20)
    assert comparison["could_be_chance"]
    assert "60 test images in 3 groups" in comparison["text"]


def test_temperature_and_recall_need_enough_groups():
    rng = np.random.default_rng(0)
    group_ids = np.arange(400) // 20
    targets = np.eye(2)[group_ids % 2]
    logits = 3 * (targets + rng.normal(size=targets.shape))
    outputs = BINARY_TASK.objective.compute_outputs(logits)
    independent = BINARY_TASK.objective.calibrate(logits, targets)
    grouped = BINARY_TASK.objective.calibrate(logits, targets, group_ids)
    assert independent.temperature > grouped.temperature == 1

    def get_tradeoff(calibration):
        return score_outputs(BINARY_TASK, outputs, targets, calibration, {"a": 0.8})["tradeoffs"][0]

    assert get_tradeoff(independent)["enough"]
    assert not get_tradeoff(grouped)["enough"]
    assert get_tradeoff(grouped)["found"] == 176  # 0.8 of 200 images and one more group


@pytest.mark.parametrize("name", ["single", "multi"])
def test_likely_label_errors_are_fewer_than_mistakes_and_include_planted_ones(name):
    rng = np.random.default_rng(0)
    task = create_task(name, ["a", "b", "c"])
    true_labels = ["a", "b", "c"] * 300
    logits = 3 * task.encode_targets(true_labels) - 1.5 + rng.normal(0, 1.2, (900, 3))
    logits[:30] = 8 * task.encode_targets(true_labels[:30]) - 4
    labels = true_labels[1:31] + true_labels[30:]
    samples = [Sample(str(index), label) for index, label in enumerate(labels)]
    issues = rank_label_issues(task, Calibration(), samples, task.objective.compute_outputs(logits))
    assert all(issue.is_likely_wrong for issue in issues[:30])
    mistakes = [issue for issue in issues[30:] if issue.suggestion != issue.label]
    assert sum(issue.is_likely_wrong for issue in mistakes) < 0.3 * len(mistakes)
