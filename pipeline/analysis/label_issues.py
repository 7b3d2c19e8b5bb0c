"""Likely label errors, scored by predictions from a model that did not train on those labels (suspects.csv)."""

from collections.abc import Callable, Iterable, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from pydantic import GetCoreSchemaHandler, PlainSerializer

from pipeline.data.manifest import Sample
from pipeline.data.spreadsheet import format_csv
from pipeline.tasks import Calibration, MultiLabel, Regression, Task

_OUTLIER_ERROR_RATIO = 3  # times the typical error
_ROUNDING_TOLERANCE = 1e-6
_MAX_LABEL_CONFIDENCE_RATIO = 0.5  # of the mean probability of the label's class on its own images
_FLAG_CELLS = {True: 1, False: 0, None: ""}


class LabelIssue(NamedTuple):
    path: str
    label: str
    suggestion: str
    score: float
    is_likely_wrong: bool | None = None
    """None in a checkpoint of format 2."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> Any:
        """Omit a missing flag, so that a row of format 2 is written back with its four fields."""
        serializer = PlainSerializer(lambda issue: [value for value in issue if value is not None])
        return serializer.__get_pydantic_core_schema__(source, handler)


def rank_label_issues(
    task: Task, calibration: Calibration, samples: Sequence[Sample], outputs: np.ndarray
) -> list[LabelIssue]:
    """Return one row for each sample, in order. `outputs` must be out of fold, or else of test images."""
    labels = [sample.label for sample in samples]
    scores, suggestions = _score_labels(task, outputs, labels, calibration)
    is_confident = _find_confident_disagreements(task, outputs, task.encode_targets(labels))
    return [
        LabelIssue(
            sample.path, sample.label, suggestion, round(float(score), 8), bool(flag) and suggestion != sample.label
        )
        for sample, suggestion, score, flag in zip(samples, suggestions, scores, is_confident)
    ]


def _compute_self_confidences(probabilities: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return each column's mean probability over its members, or 1 if it has none."""
    member_counts = is_member.sum(0)
    means = np.sum(probabilities, 0, where=is_member, dtype=np.float64) / member_counts.clip(1)
    return np.where(member_counts > 0, means - _ROUNDING_TOLERANCE, 1)


@singledispatch
def _find_confident_disagreements(task: Task, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return whether each image's likeliest class reaches the mean probability of that class's own images.

    These per-class thresholds are those of confident learning (Northcutt et al., 2021). The label's probability must
    also be far below its own threshold, or every miss of a class that the model cannot find would count.
    """
    thresholds = _compute_self_confidences(outputs, targets > 0)
    label_indices = targets.argmax(1)
    label_probabilities = outputs[np.arange(len(outputs)), label_indices]
    is_label_doubted = label_probabilities < _MAX_LABEL_CONFIDENCE_RATIO * thresholds[label_indices]
    return is_label_doubted & (outputs.max(1) >= thresholds[outputs.argmax(1)])


@_find_confident_disagreements.register
def _find_multi_label_disagreements(task: MultiLabel, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each label is a problem of two classes: present and absent."""
    is_present = targets > 0
    present_thresholds = _compute_self_confidences(outputs, is_present)
    absent_thresholds = _compute_self_confidences(1 - outputs, ~is_present)
    label_probabilities = np.where(is_present, outputs, 1 - outputs)
    label_thresholds = np.where(is_present, present_thresholds, absent_thresholds)
    opposite_thresholds = np.where(is_present, absent_thresholds, present_thresholds)
    is_label_doubted = label_probabilities < _MAX_LABEL_CONFIDENCE_RATIO * label_thresholds
    return (is_label_doubted & (1 - label_probabilities >= opposite_thresholds)).any(1)


@_find_confident_disagreements.register
def _find_regression_disagreements(task: Regression, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """A value is disputed only if it is an outlier, so every disagreement counts."""
    return np.ones(len(outputs), bool)


@singledispatch
def _score_labels(
    task: Task, outputs: np.ndarray, labels: Sequence[str], calibration: Calibration
) -> tuple[np.ndarray, list[str]]:
    """Return each label's error score in [0, 1], and the most probable label, regardless of `predict.recall`."""
    scores = task.objective.compute_errors(outputs, task.encode_targets(labels))
    return scores, task.decode_answers(outputs, task.get_thresholds(Calibration(), {}))


@_score_labels.register
def _score_regression_labels(
    task: Regression, outputs: np.ndarray, labels: Sequence[str], calibration: Calibration
) -> tuple[np.ndarray, list[str]]:
    """The suggestion differs from the label only if the score exceeds 0.5."""
    errors = np.abs(outputs[:, 0] - task.parse_values(labels))
    scores = errors / (errors + _OUTLIER_ERROR_RATIO * (calibration.typical_error or task.deviation))
    suggestions = [
        str(task.round_value(value, 3)) if score > 0.5 else label
        for value, label, score in zip(outputs[:, 0], labels, scores)
    ]
    return scores, suggestions


def format_label_issues_csv(issues: Iterable[LabelIssue], to_cell: Callable[[str], str | float] = str) -> str:
    """Return the text of suspects.csv, by descending score. `to_cell` is `Task.to_cell`."""
    rows = (
        [issue.path, to_cell(issue.label), to_cell(issue.suggestion), issue.score, _FLAG_CELLS[issue.is_likely_wrong]]
        for issue in sorted(issues, key=lambda issue: -issue.score)
    )
    return format_csv(["path", "label", "suggested", "score", "likely_wrong"], rows)
