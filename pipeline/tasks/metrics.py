"""Statistics that the tasks share.

ROC AUC and average precision are implemented here because scikit-learn takes a second to import and milliseconds for
each class.
"""

import math
from typing import Any

import numpy as np

from pipeline.tasks.calibration import RecallCurve, count_at_least
from pipeline.tasks.intervals import Z_95
from pipeline.tasks.scores import ClassRow

_CONFIDENCE_BIN_COUNT = 10
_REPORTED_RECALLS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_FALLBACK_THRESHOLDS = (0.9, 0.7, 0.5, 0.3, 0.1, 0.05)
_RECALL_MARGIN = 0.1


def divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def average_defined_values(values: list[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return divide_or_none(sum(defined_values), len(defined_values))


def compute_roc_auc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Return the probability that a positive scores above a negative. A tie counts as half."""
    positives = np.sort(scores[is_positive])
    negatives = scores[~is_positive]
    doubled_wins = sum(
        (len(positives) - np.searchsorted(positives, negatives, side)).sum() for side in ("left", "right")
    )
    return divide_or_none(doubled_wins / 2, len(positives) * len(negatives))


def compute_positive_precisions(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the precision at each positive's score, in the order of the images."""
    positives = scores[is_positive]
    return count_at_least(np.sort(positives), positives) / count_at_least(np.sort(scores), positives)


def compute_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    precisions = compute_positive_precisions(scores, is_positive)
    return divide_or_none(precisions.sum(), len(precisions))


def compute_chance_average_precision(positive_counts: np.ndarray, image_count: int) -> np.ndarray:
    """Return the expected value for a random ranking, which exceeds the fraction of positives (Bestgen, 2015)."""
    harmonic = (1 / np.arange(1, image_count + 1)).sum()
    return (harmonic + (positive_counts - 1) / max(image_count - 1, 1) * (image_count - harmonic)) / image_count


def compute_reliability(confidences: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Return the accuracy in equal-width confidence bins, and the expected calibration error."""
    bin_indices = np.minimum((confidences * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    bins = [
        {
            "images": int(mask.sum()),
            "confidence": float(confidences[mask].mean()),
            "accuracy": float(is_correct[mask].mean()),
        }
        for mask in (bin_indices == index for index in np.unique(bin_indices))
    ]
    total_error = sum(row["images"] * abs(row["confidence"] - row["accuracy"]) for row in bins)
    return {"error": total_error / len(is_correct), "bins": bins}


def create_class_row(name: str, support: int, true_positives: int, predicted_count: int) -> ClassRow:
    return {
        "class": name,
        "images": int(support),
        "found": int(true_positives),
        "predicted": int(predicted_count),
        "recall": divide_or_none(true_positives, support),
        "precision": divide_or_none(true_positives, predicted_count),
        "f1": divide_or_none(2 * true_positives, support + predicted_count),
    }


def count_outcomes(is_predicted: np.ndarray, is_positive: np.ndarray) -> dict[str, int]:
    """Return the counts of true positives, false negatives and false positives."""
    return {
        "found": int((is_predicted & is_positive).sum()),
        "missed": int((~is_predicted & is_positive).sum()),
        "false_alarms": int((is_predicted & ~is_positive).sum()),
    }


def compute_recall_tradeoff(
    scores: np.ndarray, is_positive: np.ndarray, curve: RecallCurve | None, requested_recall: float | None
) -> dict[str, Any]:
    """Return the outcome counts on `scores` at the thresholds that the held-out `curve` gives for several recalls."""
    held_out_count = curve.positives if curve else 0
    held_out_group_count = curve.positive_group_count if curve else 0
    recall_by_threshold: dict[float, float | None] = dict.fromkeys(_FALLBACK_THRESHOLDS)
    if curve and held_out_count:
        # If recalls share a threshold, the last one names it: the requested one, or else the lowest.
        recalls = list(reversed(_REPORTED_RECALLS))
        if requested_recall:
            recalls.append(requested_recall)
        recall_by_threshold = {curve.get_threshold(recall): recall for recall in recalls}
    rows = [
        {
            "recall": recall,
            "threshold": threshold,
            "chosen": requested_recall is not None and recall == requested_recall,
            **count_outcomes(scores >= threshold, is_positive),
        }
        for threshold, recall in sorted(recall_by_threshold.items(), reverse=True)
    ]
    return {
        "images": int(is_positive.sum()),
        "others": int((~is_positive).sum()),
        "roc_auc": compute_roc_auc(scores, is_positive),
        "asked": requested_recall,
        "held_out_images": held_out_count,
        "held_out_groups": held_out_group_count,
        "enough": requested_recall is None or held_out_group_count >= count_required_positives(requested_recall),
        "rows": rows,
    }


def count_required_positives(recall: float) -> int | float:
    """Return how many independent positives reach `recall` and bound it within 0.1: infinity for a recall of 1."""
    if recall >= 1:
        return math.inf
    lower_bound = recall - _RECALL_MARGIN
    count_to_reach = recall / (1 - recall)
    count_to_bound = lower_bound * (1 - lower_bound) * (Z_95 / _RECALL_MARGIN) ** 2
    return math.ceil(round(max(count_to_reach, count_to_bound, 10), 6))
