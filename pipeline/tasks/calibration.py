"""The temperature and decision thresholds, fitted to held-out predictions and stored with the model."""

import math
from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from pipeline.tasks.intervals import GroupIds, count_distinct_groups, index_groups

DEFAULT_THRESHOLD = 0.5
_TEMPERATURE_BOUNDS = (0.25, 4.0)
_MIN_TEMPERATURE_GROUPS = 100
_MIN_TEMPERATURE_ERROR_GROUPS = 5
_MIN_THRESHOLD_GROUPS = 5  # of positives and of negatives
_MAX_FIT_ELEMENTS = 2_000_000
_MIN_FIT_ROWS = 1_000
_TOTAL_CURVE_POINTS = 4_000
_CURVE_POINT_BOUNDS = (4, 200)  # per class


class RecallCurve(BaseModel):
    """One class's held-out counts at decreasing thresholds."""

    positives: int
    negatives: int
    points: list[tuple[float, int, int]]
    """Threshold, true positives and false positives. The last point has a recall of 1."""
    groups: int | None = None
    """The number of groups among the positives. None if they are independent."""

    @property
    def positive_group_count(self) -> int:
        return self.groups or self.positives

    def get_threshold(self, recall: float) -> float:
        """Return the highest threshold whose expected recall on new images reaches `recall`, or else the lowest.

        A new positive scores above the kth highest of n with probability k / (n + 1), for any model. With groups, a
        new positive comes with a whole group, whose mean size replaces the 1.
        """
        mean_group_size = self.positives / self.positive_group_count
        required_count = min(math.ceil(round(recall * (self.positives + mean_group_size), 9)), self.positives)
        return next(threshold for threshold, true_positives, _ in self.points if true_positives >= required_count)


class Calibration(BaseModel):
    temperature: float = 1.0
    """The divisor of the logits (Guo et al., 2017). It calibrates the probabilities and changes no ranking."""
    images: int = 0
    """The number of held-out images that this was fitted to."""
    thresholds: list[float] = []
    """For multi-label classification, each label's decision threshold."""
    typical_error: float | None = None
    """For regression, the mean absolute error in the target's units."""
    curves: list[RecallCurve] = []
    """One for each class."""
    normal_logits: list[float] = []
    """For anomaly detection, ascending out-of-fold anomaly logits of normal images."""

    def without_temperature(self) -> Calibration:
        """Return the equivalent at temperature 1. It is approximate for a softmax over three or more classes."""
        if self.temperature == 1:
            return self

        def rescale_threshold(threshold: float) -> float:
            odds = threshold**self.temperature, (1 - threshold) ** self.temperature
            return odds[0] / sum(odds)

        curves = []
        for curve in self.curves:
            points = [(rescale_threshold(threshold), *counts) for threshold, *counts in curve.points]
            curves.append(curve.model_copy(update={"points": points}))
        return Calibration(images=self.images, thresholds=list(map(rescale_threshold, self.thresholds)), curves=curves)


def subsample_row_indices(scores: np.ndarray) -> np.ndarray:
    """Return enough evenly spaced rows to fit one scalar: all rows, unless there are thousands of classes."""
    row_count = min(len(scores), max(_MAX_FIT_ELEMENTS // scores.shape[1], _MIN_FIT_ROWS))
    return np.linspace(0, len(scores) - 1, row_count).round().astype(int)


def fit_temperature(
    compute_losses: Callable[[np.ndarray, np.ndarray], np.ndarray],
    logits: np.ndarray,
    targets: np.ndarray,
    is_error: np.ndarray,
    group_ids: GroupIds | None = None,
) -> float:
    """Return the temperature with the lowest loss, or 1 if too few groups or errors would make it overconfident.

    `is_error` has the shape (images, decisions). Errors in one column and one group count once.
    """
    group_indices = index_groups(group_ids, len(logits))
    error_rows, error_columns = np.nonzero(is_error)
    error_count = count_distinct_groups(group_indices[error_rows] * is_error.shape[1] + error_columns)
    if count_distinct_groups(group_indices) < _MIN_TEMPERATURE_GROUPS or error_count < _MIN_TEMPERATURE_ERROR_GROUPS:
        return 1.0
    from scipy.optimize import minimize_scalar

    row_indices = subsample_row_indices(logits)
    logits = logits[row_indices]
    targets = targets[row_indices]
    result = minimize_scalar(
        lambda log_temperature: compute_losses(logits / math.exp(log_temperature), targets).mean(),
        bounds=np.log(_TEMPERATURE_BOUNDS),
        options={"xatol": 0.005},
    )
    return round(math.exp(result.x), 3)


def fit_f1_threshold(scores: np.ndarray, is_positive: np.ndarray, group_ids: GroupIds | None = None) -> float:
    """Return the threshold with the best F1 score, midway between the two scores that it separates."""
    group_indices = index_groups(group_ids, len(scores))
    if min(count_distinct_groups(group_indices[mask]) for mask in (is_positive, ~is_positive)) < _MIN_THRESHOLD_GROUPS:
        return DEFAULT_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    descending = np.append(scores[order], 0).astype(np.float64)
    f1 = 2 * is_positive[order].cumsum() / (is_positive.sum() + np.arange(1, len(scores) + 1))
    best_index = np.where(descending[:-1] > descending[1:], f1, 0).argmax()  # no threshold separates equal scores
    return float(descending[best_index : best_index + 2].mean())


def count_at_least(sorted_scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return how many of the ascending `sorted_scores` reach each threshold."""
    return len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)


def compute_recall_curves(
    probabilities: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None
) -> list[RecallCurve]:
    group_indices = index_groups(group_ids, len(targets))
    max_points = int(np.clip(_TOTAL_CURVE_POINTS // targets.shape[1], *_CURVE_POINT_BOUNDS))
    return [
        _compute_recall_curve(scores, column > 0, group_indices, max_points)
        for scores, column in zip(probabilities.T, targets.T)
    ]


def _compute_recall_curve(
    scores: np.ndarray, is_positive: np.ndarray, group_indices: np.ndarray, max_points: int
) -> RecallCurve:
    positive_scores = np.sort(scores[is_positive])
    positive_count = len(positive_scores)
    ranks = np.unique(np.linspace(0, positive_count - 1, min(positive_count, max_points)).astype(int))
    thresholds = np.unique(positive_scores[ranks])[::-1]
    negative_scores = np.sort(scores[~is_positive & (scores >= positive_scores.min(initial=np.inf))])
    true_positives = count_at_least(positive_scores, thresholds).tolist()
    false_positives = count_at_least(negative_scores, thresholds).tolist()
    points = list(zip(thresholds.tolist(), true_positives, false_positives))
    group_count = count_distinct_groups(group_indices[is_positive])
    return RecallCurve(
        positives=positive_count,
        negatives=len(scores) - positive_count,
        points=points,
        groups=group_count if group_count < positive_count else None,
    )
