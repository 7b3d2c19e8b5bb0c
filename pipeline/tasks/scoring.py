"""Each task's evaluation metrics. docs/tasks.md lists the keys."""

import math
from functools import singledispatch
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.tasks import intervals, metrics
from pipeline.tasks.anomaly import ANOMALY_CLASS, Anomaly
from pipeline.tasks.base import Recalls, Task
from pipeline.tasks.calibration import Calibration
from pipeline.tasks.classification import Classification
from pipeline.tasks.multi_label import MultiLabel
from pipeline.tasks.regression import Regression
from pipeline.tasks.scores import ClassRow, Interval, Scores
from pipeline.tasks.single_label import SingleLabel

_CONFIDENCE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_REPORTED_FALSE_ALARM_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_ANOMALY_CLASS_METRICS = ("accuracy", "accuracy_interval", "mean_class_accuracy", "per_class", "confusions")
_MAX_DEFAULT_TRADEOFF_LABELS = 100


class Sampling(NamedTuple):
    """How the scored images depend on each other, which decides the width of every interval."""

    group_indices: np.ndarray
    variance_ratio: float

    def compute_interval(self, is_success: np.ndarray, mask: np.ndarray | slice = slice(None)) -> Interval:
        """Return the interval of the proportion of successes among the images that `mask` selects."""
        return intervals.compute_proportion_interval(is_success[mask], self.group_indices[mask], self.variance_ratio)

    def count_groups(self, mask: np.ndarray | slice = slice(None)) -> int:
        return intervals.count_distinct_groups(self.group_indices[mask])


def score_outputs(
    task: Task,
    outputs: np.ndarray,
    targets: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    group_ids: intervals.GroupIds | None = None,
    is_out_of_fold: bool = False,
) -> Scores:
    """Return the metrics of `outputs` against `targets`. Both have shape (images, outputs).

    Without `group_ids`, the images count as independent.
    """
    group_indices = intervals.index_groups(group_ids, len(outputs))
    variance_ratio = 1.0
    if is_out_of_fold:
        variance_ratio = intervals.get_out_of_fold_variance_ratio(intervals.count_distinct_groups(group_indices))
    sampling = Sampling(group_indices, variance_ratio)
    task_metrics = _compute_task_metrics(task, outputs, targets, calibration, recalls, sampling)
    metric = task_metrics.get("metric", task.metric)
    summary = {
        "task": task.name,
        "images": len(outputs),
        "groups": sampling.count_groups(),
        "metric": metric,
        "value": task_metrics[metric],
        "interval": task_metrics[f"{metric}_interval"],
    }
    return cast(Scores, summary | task_metrics)


@singledispatch
def _compute_task_metrics(
    task: Task, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration, recalls: Recalls, sampling: Sampling
) -> dict[str, Any]:
    """The result must include the task's primary metric, its interval and "trivial". "metric" may name another."""
    raise NotImplementedError(f"No metrics are registered for task {task.name!r}.")


@_compute_task_metrics.register
def _compute_single_label_metrics(
    task: SingleLabel,
    outputs: np.ndarray,
    targets: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    sampling: Sampling,
) -> dict[str, Any]:
    image_count, class_count = outputs.shape
    row_indices = np.arange(image_count)
    labels = targets.argmax(1)
    predicted = task.predict_class_indices(outputs, task.get_thresholds(calibration, recalls))
    is_correct = predicted == labels
    confidences = outputs[row_indices, predicted]
    label_probabilities = outputs[row_indices, labels]

    supports = np.bincount(labels, minlength=class_count)
    true_positives = np.bincount(labels[is_correct], minlength=class_count)
    predicted_counts = np.bincount(predicted, minlength=class_count)
    confusions = _count_confusions(task.classes, labels[~is_correct], predicted[~is_correct])
    top_confusions = {row["label"]: {"class": row["predicted"], "images": row["images"]} for row in confusions[::-1]}
    per_class: list[ClassRow] = [
        metrics.create_class_row(name, supports[index], true_positives[index], predicted_counts[index])
        | {"groups": sampling.count_groups(labels == index), "taken_for": top_confusions.get(name)}
        for index, name in enumerate(task.classes)
    ]

    is_earlier_tie = (outputs == label_probabilities[:, None]) & (np.arange(class_count) < labels[:, None])
    label_ranks = ((outputs > label_probabilities[:, None]) | is_earlier_tie).sum(1)
    uncalibrated = outputs**calibration.temperature
    roc_aucs = [metrics.compute_roc_auc(scores, labels == index) for index, scores in enumerate(outputs.T)]
    tradeoff_classes = list(recalls)
    if not recalls and class_count == 2:
        tradeoff_classes = [task.classes[supports.argmin()]]
    return {
        "accuracy": float(is_correct.mean()),
        "accuracy_interval": sampling.compute_interval(is_correct),
        "trivial": {
            "value": float(supports.max() / image_count),
            "answer": f"always naming the largest class, {task.classes[supports.argmax()]!r}",
        },
        "mean_class_accuracy": metrics.average_defined_values([row["recall"] for row in per_class]),
        "finds_small_classes": _is_balanced_accuracy_above_chance(per_class),
        "top5_accuracy": float((label_ranks < 5).mean()),
        "roc_auc": metrics.average_defined_values(roc_aucs),
        "loss": float(-np.log(label_probabilities.clip(1e-30)).mean()),
        "per_class": per_class,
        "confusions": confusions,
        "thresholds": [
            _compute_selective_accuracy(threshold, is_correct, confidences >= threshold, sampling)
            for threshold in _CONFIDENCE_THRESHOLDS
        ],
        "calibration": {
            "before": metrics.compute_reliability(
                uncalibrated[row_indices, predicted] / uncalibrated.sum(1), is_correct
            ),
            "after": metrics.compute_reliability(confidences, is_correct),
        },
        "tradeoffs": [
            _compute_tradeoff(
                task, name, outputs, targets, predicted == task.classes.index(name), calibration, recalls, sampling
            )
            for name in tradeoff_classes
        ],
    }


@_compute_task_metrics.register
def _compute_anomaly_metrics(
    task: Anomaly,
    outputs: np.ndarray,
    targets: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    sampling: Sampling,
) -> dict[str, Any]:
    """The primary metric is the ROC AUC. Without images of both kinds, it is the recall of the kind that has some."""
    threshold = task.get_thresholds(calibration, recalls)[ANOMALY_CLASS]
    is_anomaly = targets[:, 1] > 0
    is_flagged = outputs[:, 1] >= threshold
    class_metrics = _compute_single_label_metrics(task, outputs, targets, calibration, recalls, sampling)
    normal_row, anomaly_row = class_metrics["per_class"]
    result: dict[str, Any] = {
        **{key: class_metrics[key] for key in _ANOMALY_CLASS_METRICS},
        "threshold": threshold,
        "stated_false_alarm_rate": None if recalls else task.false_alarm_rate,
        "roc_auc": metrics.compute_roc_auc(outputs[:, 1], is_anomaly),
        "specificity": normal_row["recall"],
        "specificity_interval": sampling.compute_interval(~is_flagged, ~is_anomaly),
        "recall": anomaly_row["recall"],
        "recall_interval": sampling.compute_interval(is_flagged, is_anomaly),
        "tradeoffs": [],
        "false_alarm_rates": [],
    }
    for rate in sorted({*_REPORTED_FALSE_ALARM_RATES, task.false_alarm_rate}):
        rate_threshold = task.get_rate_threshold(calibration, rate)
        outcomes = metrics.count_outcomes(outputs[:, 1] >= rate_threshold, is_anomaly)
        result["false_alarm_rates"].append({"rate": rate, "threshold": rate_threshold, **outcomes})
    if result["roc_auc"] is None:
        metric, answer = ("recall", ANOMALY_CLASS) if is_anomaly.any() else ("specificity", task.classes[0])
        return result | {"metric": metric, "trivial": {"value": 1.0, "answer": f"always answering {answer!r}"}}
    counts = [
        intervals.count_effective_groups(sampling.group_indices[mask]) / sampling.variance_ratio
        for mask in (is_anomaly, ~is_anomaly)
    ]
    if (curve := task.get_recall_curve(ANOMALY_CLASS, calibration)) and curve.positives:
        tradeoff = _compute_tradeoff(task, ANOMALY_CLASS, outputs, targets, is_flagged, calibration, recalls, sampling)
        result["tradeoffs"] = [tradeoff]
    return result | {
        "roc_auc_interval": intervals.compute_auc_interval(result["roc_auc"], *counts),
        "trivial": {"value": 0.5, "answer": "guessing at random"},
    }


@_compute_task_metrics.register
def _compute_multi_label_metrics(
    task: MultiLabel,
    outputs: np.ndarray,
    targets: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    sampling: Sampling,
) -> dict[str, Any]:
    thresholds = task.get_threshold_array(task.get_thresholds(calibration, recalls))
    is_positive = targets > 0
    is_predicted = outputs >= thresholds
    per_class: list[ClassRow] = [
        {
            **metrics.create_class_row(name, actual.sum(), (actual & predicted).sum(), predicted.sum()),
            **metrics.count_outcomes(predicted, actual),
            "groups": sampling.count_groups(actual),
            "threshold": float(threshold),
            "average_precision": metrics.compute_average_precision(scores, actual),
            "roc_auc": metrics.compute_roc_auc(scores, actual),
        }
        for name, threshold, scores, actual, predicted in zip(
            task.classes, thresholds, outputs.T, is_positive.T, is_predicted.T
        )
    ]
    mean_precision = metrics.average_defined_values([row["average_precision"] for row in per_class]) or 0.0
    positive_counts = is_positive.sum(0)[is_positive.any(0)]
    interval = (0.0, 1.0)
    chance_precision = 0.0
    if len(positive_counts):
        # A label's average precision has about the variance of a proportion of its positives (Boyd et al., 2013).
        effective_count = len(positive_counts) ** 2 / (1 / positive_counts).sum()
        effective_count /= _estimate_precision_design_effect(outputs, is_positive, sampling)
        interval = intervals.compute_wilson_interval(mean_precision * effective_count, effective_count)
        chance_precision = float(metrics.compute_chance_average_precision(positive_counts, len(targets)).mean())
    return {
        "mean_average_precision": mean_precision,
        "mean_average_precision_interval": interval,
        "trivial": {"value": chance_precision, "answer": "guessing at random"},
        "accuracy": float((is_predicted == is_positive).all(1).mean()),
        "roc_auc": metrics.average_defined_values([row["roc_auc"] for row in per_class]),
        "loss": float(-np.log(np.where(is_positive, outputs, 1 - outputs).clip(1e-7)).mean()),
        "per_class": per_class,
        "tradeoffs": [
            _compute_tradeoff(task, name, outputs, targets, is_predicted[:, index], calibration, recalls, sampling)
            for index, name in enumerate(task.classes)
            if name in recalls or len(task.classes) <= _MAX_DEFAULT_TRADEOFF_LABELS
        ],
    }


def _estimate_precision_design_effect(outputs: np.ndarray, is_positive: np.ndarray, sampling: Sampling) -> float:
    """The positives of all labels are pooled, because a group that fails for one label tends to fail for others."""
    if sampling.count_groups() == len(outputs):
        return sampling.variance_ratio
    precisions = np.concatenate(list(map(metrics.compute_positive_precisions, outputs.T, is_positive.T)))
    _, image_indices = np.nonzero(is_positive.T)
    group_effect = intervals.estimate_design_effect(precisions, sampling.group_indices[image_indices])
    return sampling.variance_ratio * group_effect


@_compute_task_metrics.register
def _compute_regression_metrics(
    task: Regression,
    outputs: np.ndarray,
    targets: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    sampling: Sampling,
) -> dict[str, Any]:
    values = task.objective.unstandardize_values(targets)[:, 0]
    median = np.median(values)
    residuals = outputs[:, 0] - values
    errors = np.abs(residuals)
    mean_error = float(errors.mean())
    mean_squared_error = float((errors**2).mean())
    interval = intervals.compute_mean_error_interval(
        errors, sampling.group_indices, task.high - task.low, sampling.variance_ratio
    )
    return {
        "mean_absolute_error": mean_error,
        "mean_absolute_error_interval": interval,
        "trivial": {
            "value": float(np.abs(values - median).mean()),
            "answer": f"always answering the median, {task.round_value(median, 3):.12g}",
        },
        "target": task.classes[0],
        "range": (task.low, task.high),
        "root_mean_squared_error": math.sqrt(mean_squared_error),
        "r2": metrics.divide_or_none(values.var() - mean_squared_error, values.var()) if np.ptp(values) else None,
        "bias": float(residuals.mean()),
        "error_90": float(np.quantile(errors, 0.9, method="higher")),
        "typical_error": calibration.typical_error,
    }


def _compute_tradeoff(
    task: Classification,
    name: str,
    outputs: np.ndarray,
    targets: np.ndarray,
    is_predicted: np.ndarray,
    calibration: Calibration,
    recalls: Recalls,
    sampling: Sampling,
) -> ClassRow:
    """Return the operating point of class `name`, and its alternatives."""
    index = task.classes.index(name)
    is_positive = targets[:, index] > 0
    curve = task.get_recall_curve(name, calibration)
    return {
        "class": name,
        "threshold": task.get_thresholds(calibration, recalls).get(name),
        **metrics.count_outcomes(is_predicted, is_positive),
        "groups": sampling.count_groups(is_positive),
        "recall_interval": sampling.compute_interval(is_predicted, is_positive),
        **metrics.compute_recall_tradeoff(outputs[:, index], is_positive, curve, recalls.get(name)),
    }


def _count_confusions(classes: list[str], labels: np.ndarray, predicted: np.ndarray) -> list[dict[str, Any]]:
    """Return the (label, predicted) pairs that occur, most frequent first."""
    pairs, counts = np.unique(np.column_stack([labels, predicted]), axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return [
        {"label": classes[label_index], "predicted": classes[predicted_index], "images": int(count)}
        for (label_index, predicted_index), count in zip(pairs[order], counts[order])
    ]


def _is_balanced_accuracy_above_chance(per_class: list[ClassRow]) -> bool:
    """Return whether the mean recall is three standard errors above that of a constant predictor."""
    recalls, group_counts = np.array([(row["recall"], row["groups"]) for row in per_class if row["images"]]).T
    smoothed_recalls = (recalls * group_counts + 1) / (group_counts + 2)
    variance = (smoothed_recalls * (1 - smoothed_recalls) / group_counts).sum()
    return bool(recalls.sum() - 3 * math.sqrt(variance) > 1)


def _compute_selective_accuracy(
    threshold: float, is_correct: np.ndarray, is_answered: np.ndarray, sampling: Sampling
) -> dict[str, Any]:
    answered_count = int(is_answered.sum())
    correct_count = int(is_correct[is_answered].sum())
    return {
        "threshold": threshold,
        "answered": answered_count / len(is_answered),
        "accuracy": metrics.divide_or_none(correct_count, answered_count),
        "interval": sampling.compute_interval(is_correct, is_answered),
        "answered_images": answered_count,
        "mistakes": answered_count - correct_count,
    }
