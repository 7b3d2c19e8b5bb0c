"""Predictions as terminal text, CSV cells and directory names. Each task registers one implementation of each."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from pipeline.data.manifest import Sample
from pipeline.data.spreadsheet import format_csv
from pipeline.tasks import Calibration, ClassProbability, MultiLabel, Prediction, Regression, SingleLabel, Task
from pipeline.tasks.anomaly import ANOMALY_CLASS, Anomaly
from pipeline.tasks.base import Thresholds

_MIN_SORT_CONFIDENCE = 0.7
_MAX_PROBABILITY_COLUMNS = 100
_NO_LABEL = "no label"
_SINGLE_LABEL_COLUMNS = (
    *("label", "predicted", "probability", "correct", "label_probability"),
    *("second", "second_probability", "third", "third_probability"),
)


@singledispatch
def format_prediction(task: Task, prediction: Prediction) -> str:
    """Return one line for a terminal, without the image's path."""
    raise NotImplementedError(f"No prediction format is registered for task {task.name!r}.")


@singledispatch
def get_prediction_cells(task: Task, prediction: Prediction) -> dict[str, Any]:
    """Return the task's cells of one row of `predict --csv`, by column name."""
    raise NotImplementedError(f"No prediction cells are registered for task {task.name!r}.")


@singledispatch
def get_sort_directories(task: Task, row: np.ndarray, thresholds: Thresholds) -> list[str]:
    """Return the unsanitized directory names for one image's outputs. It is empty if the confidence is low."""
    raise NotImplementedError(f"No sort directories are registered for task {task.name!r}.")


@singledispatch
def _get_evaluation_columns(
    task: Task, outputs: np.ndarray, labels: Sequence[str], thresholds: Thresholds
) -> dict[str, list[Any]]:
    """Return the columns of predictions.csv between "path" and "error"."""
    raise NotImplementedError(f"No evaluation columns are registered for task {task.name!r}.")


def format_predictions_csv(task: Task, samples: Sequence[Sample], outputs: np.ndarray, thresholds: Thresholds) -> str:
    """Return the text of predictions.csv. `outputs` has one row for each sample."""
    labels = [sample.label for sample in samples]
    columns = _get_evaluation_columns(task, outputs, labels, thresholds)
    errors = _round_significant(task.objective.compute_errors(outputs, task.encode_targets(labels)))
    rows = zip((sample.path for sample in samples), *columns.values(), errors)
    return format_csv(["path", *columns, "error"], rows)


def _round_significant(values: np.ndarray) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def _get_class_cells(entry: ClassProbability, suffix: str) -> dict[str, Any]:
    return {f"label{suffix}": entry.label, f"probability{suffix}": round(entry.probability, 6)}


# Single-label classification


@format_prediction.register
def _format_single_label(task: SingleLabel, prediction: Prediction) -> str:
    return "  ".join(f"{entry.probability:6.1%} {entry.label}" for entry in prediction.top)


@get_prediction_cells.register
def _get_single_label_cells(task: SingleLabel, prediction: Prediction) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for rank, entry in enumerate(prediction.top, 1):
        cells |= _get_class_cells(entry, "" if rank == 1 else f"_{rank}")
    return cells


@get_sort_directories.register
def _get_single_label_directories(task: SingleLabel, row: np.ndarray, thresholds: Thresholds) -> list[str]:
    """A class with a requested recall keeps its low-confidence images, or that recall would not hold."""
    (index,) = task.predict_class_indices(row[None], thresholds)
    name = task.classes[index]
    return [name] if row[index] >= _MIN_SORT_CONFIDENCE or name in thresholds else []


@_get_evaluation_columns.register
def _get_single_label_columns(
    task: SingleLabel, outputs: np.ndarray, labels: Sequence[str], thresholds: Thresholds
) -> dict[str, list[Any]]:
    index_by_class = {name: index for index, name in enumerate(task.classes)}
    rows = []
    for probabilities, label in zip(outputs, labels):
        top_classes = task.predict(probabilities, thresholds, Calibration(), 3).top
        first, second, *rest = [(entry.label, round(entry.probability, 6)) for entry in top_classes]
        third = rest[0] if rest else ("", "")
        label_probability = float(f"{probabilities[index_by_class[label]]:.6g}")
        rows.append([label, *first, int(first[0] == label), label_probability, *second, *third])
    return {name: [row[index] for row in rows] for index, name in enumerate(_SINGLE_LABEL_COLUMNS)}


# Anomaly detection


@format_prediction.register
def _format_anomaly(task: Anomaly, prediction: Prediction) -> str:
    return f"{prediction.label}  (score {prediction.score:.3f}, threshold {prediction.threshold:.3f})"


@get_prediction_cells.register
def _get_anomaly_cells(task: Anomaly, prediction: Prediction) -> dict[str, Any]:
    numbers = {"score": prediction.score, "threshold": prediction.threshold}
    return {"label": prediction.label} | {name: round(value or 0, 6) for name, value in numbers.items()}


@get_sort_directories.register
def _get_anomaly_directories(task: Anomaly, row: np.ndarray, thresholds: Thresholds) -> list[str]:
    """Every image follows the threshold, or the stated rate of false alarms would not hold."""
    return task.decode_answers(row[None], thresholds)


@_get_evaluation_columns.register
def _get_anomaly_columns(
    task: Anomaly, outputs: np.ndarray, labels: Sequence[str], thresholds: Thresholds
) -> dict[str, list[Any]]:
    answers = task.decode_answers(outputs, thresholds)
    return {
        "label": list(labels),
        "predicted": answers,
        "correct": task.score_answers(answers, labels).tolist(),
        "score": _round_significant(outputs[:, 1]),
        "threshold": [round(thresholds[ANOMALY_CLASS], 6)] * len(labels),
    }


# Multi-label classification


@format_prediction.register
def _format_multi_label(task: MultiLabel, prediction: Prediction) -> str:
    top_classes = ", ".join(f"{entry.probability:.1%} {entry.label}" for entry in prediction.top)
    return f"{', '.join(task.split_label(prediction.label)) or _NO_LABEL}  ({top_classes})"


@get_prediction_cells.register
def _get_multi_label_cells(task: MultiLabel, prediction: Prediction) -> dict[str, Any]:
    cells = {"label": prediction.label, "probability": round(prediction.probability or 0, 6)}
    for rank, entry in enumerate(prediction.top, 1):
        cells |= _get_class_cells(entry, f"_{rank}")
    return cells


@get_sort_directories.register
def _get_multi_label_directories(task: MultiLabel, row: np.ndarray, thresholds: Thresholds) -> list[str]:
    """An image is sorted into every predicted label at any confidence, or a requested recall would not hold."""
    (label,) = task.decode_answers(row[None], thresholds)
    if label:
        return task.split_label(label)
    (uncertainty,) = task.compute_uncertainties(row[None], thresholds)
    return [_NO_LABEL] if uncertainty <= 2 * (1 - _MIN_SORT_CONFIDENCE) else []


@_get_evaluation_columns.register
def _get_multi_label_columns(
    task: MultiLabel, outputs: np.ndarray, labels: Sequence[str], thresholds: Thresholds
) -> dict[str, list[Any]]:
    answers = task.decode_answers(outputs, thresholds)
    columns: dict[str, list[Any]] = {
        "label": list(labels),
        "predicted": answers,
        "correct": task.score_answers(answers, labels).tolist(),
    }
    if len(task.classes) <= _MAX_PROBABILITY_COLUMNS:
        columns |= {f"probability_{name}": _round_significant(column) for name, column in zip(task.classes, outputs.T)}
    return columns


# Regression


@format_prediction.register
def _format_regression(task: Regression, prediction: Prediction) -> str:
    text = f"{task.classes[0]} {task.round_value(float(prediction.label), 3):.12g}"
    if prediction.typical_error is not None:
        text += f" (typically off by {task.format_metric(prediction.typical_error)})"
    return text


@get_prediction_cells.register
def _get_regression_cells(task: Regression, prediction: Prediction) -> dict[str, Any]:
    error = prediction.typical_error
    return {"value": prediction.value, "typical_error": None if error is None else task.round_value(error)}


@get_sort_directories.register
def _get_regression_directories(task: Regression, row: np.ndarray, thresholds: Thresholds) -> list[str]:
    """Name the nearest of at most 12 round values."""
    min_step = (task.high - task.low) / 10
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step * (1 - 1e-9))
    return [f"about {task.round_value(round(row[0] / step) * step):.12g}"]


@_get_evaluation_columns.register
def _get_regression_columns(
    task: Regression, outputs: np.ndarray, labels: Sequence[str], thresholds: Thresholds
) -> dict[str, list[Any]]:
    return {
        "label": task.parse_values(labels).tolist(),
        "predicted": [task.round_value(value) for value in outputs[:, 0]],
    }
