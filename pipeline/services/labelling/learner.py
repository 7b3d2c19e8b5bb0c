"""The live model: a ridge head on an embedding, and the estimate of its accuracy."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from pipeline.common.errors import UserError
from pipeline.services.labelling.embedding import Embedding
from pipeline.tasks import Calibration, Regression, Task, create_task
from pipeline.tasks.intervals import compute_mean_error_interval, compute_wilson_interval
from pipeline.training.ridge import PrimalRidge

MIN_CHECK_COUNT = 10
_PENALTIES = (0.3, 1.5)  # for rows of length 1
_MAX_NOVELTY_REFERENCE_COUNT = 1024
_MIN_PLATEAU_LABEL_COUNT = 90
_MAX_PLATEAU_CHANGE = 0.03


class LiveModel(NamedTuple):
    """Arrays have one row for each image of the embedding."""

    task: Task
    points: np.ndarray
    """The point set that cross-validation chose."""
    penalty: float
    outputs: np.ndarray
    """For a labelled image, from a fit without its group."""
    suggestions: list[str]
    uncertainties: np.ndarray
    labels: Mapping[int, str]
    """What it was fitted on, by image index, in the order of labelling."""


class Estimate(NamedTuple):
    """Accuracy, or mean absolute error for a number, with its 95% interval."""

    value: float
    low: float
    high: float
    image_count: int


class Trend(NamedTuple):
    recent_count: int
    changed_share: float
    """The share of all suggestions that the last `recent_count` labels changed. It bounds their gain in accuracy."""
    has_plateaued: bool


def fit_live_model(embedding: Embedding, labels: Mapping[int, str], task_name: str) -> LiveModel | None:
    """Return None until the embedded images have two distinct labels, in two groups."""
    labels = {index: label for index, label in labels.items() if index < len(embedding.group_ids)}
    indices = np.array(list(labels), int)
    group_ids = embedding.group_ids[indices]
    if len(set(labels.values())) < 2 or len(set(group_ids.tolist())) < 2:
        return None
    try:
        task = create_task(task_name, list(labels.values()))
    except UserError:  # such as two spellings of one number
        return None
    targets = task.encode_targets(list(labels.values()))
    fits = [
        _fit_ridge(points, penalty, indices, targets, group_ids, task)
        for points in embedding.point_sets
        for penalty in _PENALTIES
    ]
    fit = min(fits, key=lambda candidate: candidate.loss)
    coefficients, intercept = fit.solver.solution
    scores = fit.points @ coefficients + intercept
    scores[indices] = fit.out_of_fold_scores
    outputs = task.objective.compute_outputs(scores * fit.scale + fit.offset)
    thresholds = task.get_thresholds(Calibration(), {})
    suggestions = task.decode_answers(outputs, thresholds)
    uncertainties = task.compute_uncertainties(outputs, thresholds)
    return LiveModel(task, fit.points, fit.penalty, outputs, suggestions, uncertainties, labels)


class _RidgeFit(NamedTuple):
    points: np.ndarray
    penalty: float
    solver: PrimalRidge
    out_of_fold_scores: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    loss: float


def _fit_ridge(
    points: np.ndarray, penalty: float, indices: np.ndarray, targets: np.ndarray, group_ids: np.ndarray, task: Task
) -> _RidgeFit:
    solver = PrimalRidge(lambda rows: points[indices[rows]], targets, penalty)
    scores = solver.predict_out_of_fold(group_ids)
    scale, offset = task.objective.fit_scale_and_offset(scores, targets)
    loss = float(task.objective.compute_losses(scores * scale + offset, targets).mean())
    return _RidgeFit(points, penalty, solver, scores, scale, offset, loss)


def compute_novelties(points: np.ndarray, decided_indices: Collection[int]) -> np.ndarray:
    """Return each image's cosine distance from the nearest of the most recently decided images."""
    indices = [index for index in decided_indices if index < len(points)][-_MAX_NOVELTY_REFERENCE_COUNT:]
    if not indices:
        return np.ones(len(points), np.float32)
    return (1 - (points @ points[indices].T).max(1)).clip(0)


def estimate_accuracy(model: LiveModel, check_indices: Collection[int], group_ids: np.ndarray) -> Estimate | None:
    """Score `model` on the spot checks, of which only the first in each group counts. None if there are too few."""
    index_by_group: dict[int, int] = {}
    for index in sorted(model.labels.keys() & check_indices):
        index_by_group.setdefault(group_ids[index], index)
    indices = list(index_by_group.values())
    count = len(indices)
    if count < MIN_CHECK_COUNT:
        return None
    answers = [model.suggestions[index] for index in indices]
    scores = model.task.score_answers(answers, [model.labels[index] for index in indices])
    mean = float(scores.mean())
    if isinstance(model.task, Regression):
        return Estimate(mean, *compute_mean_error_interval(scores, indices, model.task.high - model.task.low), count)
    return Estimate(mean, *compute_wilson_interval(float(scores.sum()), count), count)


def measure_trend(model: LiveModel) -> Trend | None:
    """Compare `model` with a fit on the first two thirds of its labels. None if there are too few labels to tell."""
    if len(model.labels) < _MIN_PLATEAU_LABEL_COUNT:
        return None
    indices = np.array(list(model.labels))
    targets = model.task.encode_targets(list(model.labels.values()))
    recent_count = len(indices) // 3
    solver = PrimalRidge(lambda rows: model.points[indices[rows]], targets, model.penalty)
    earlier_solution = solver.solve_without(np.arange(len(indices) - recent_count, len(indices)))
    earlier_scores = model.points @ earlier_solution.coefficients + earlier_solution.intercept
    scores = model.points @ solver.solution.coefficients + solver.solution.intercept
    if isinstance(model.task, Regression):
        is_changed = np.abs(scores - earlier_scores)[:, 0] > 0.25  # in standard deviations of the labels
    elif model.task.is_multi_label:
        is_changed = ((scores > 0.5) != (earlier_scores > 0.5)).any(1)
    else:
        is_changed = scores.argmax(1) != earlier_scores.argmax(1)
    changed_share = float(is_changed.mean())
    return Trend(recent_count, changed_share, changed_share <= _MAX_PLATEAU_CHANGE)
