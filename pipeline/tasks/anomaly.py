"""Anomaly detection: a model of normal images alone, and a threshold for a stated rate of false alarms.

The model's two outputs are 1 - score and the score. The score rises with the distance from the normal images.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from pipeline.config.run import PredictConfig
from pipeline.tasks.base import Prediction, Recalls, Thresholds
from pipeline.tasks.calibration import Calibration, compute_recall_curves
from pipeline.tasks.intervals import GroupIds
from pipeline.tasks.objectives import SoftmaxObjective
from pipeline.tasks.single_label import SingleLabel

ANOMALY_CLASS = "anomaly"
"""The one class that every label other than the normal one becomes."""
DEFAULT_FALSE_ALARM_RATE = PredictConfig().false_alarm_rate

_MAX_STORED_LOGITS = 1000
_NORMAL_WORDS = {"good", "normal", "ok", "okay", "healthy", "intact", "sound", "pass", "passed", "undamaged", "free"}
_NEGATIONS = {"no", "non", "not", "without"}
_DEFECT_WORDS = {"defect", "defects", "defective", "damage", "damaged", "crack", "cracks", "fault", "faulty", "anomaly"}


def find_normal_class(names: Iterable[str]) -> str | None:
    """Return the only name that plainly means "without a defect", such as `good`, `OK_parts` or `no-defect`."""
    matches = [name for name in set(names) if _means_normal(name)]
    return matches[0] if len(matches) == 1 else None


def _means_normal(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if _NEGATIONS.intersection(words):
        return bool(_DEFECT_WORDS.intersection(words))
    return len(words) <= 2 and bool(_NORMAL_WORDS.intersection(words))


def estimate_upper_quantile(values: Sequence[float] | np.ndarray, exceedance_rate: float) -> float:
    """Return the level that a new draw exceeds with probability `exceedance_rate`, from two or more `values`.

    A new draw exceeds the kth lowest of n with probability 1 - k / (n + 1), for any distribution. Where n is too
    small for that to reach the rate, this is Student's prediction limit, and at least the highest value.
    """
    if exceedance_rate * (len(values) + 1) >= 1:
        return float(np.quantile(values, 1 - exceedance_rate, method="weibull"))
    spread = np.std(values, ddof=1) * math.sqrt(1 + 1 / len(values))
    limit = np.mean(values) + compute_student_quantile(len(values) - 1, exceedance_rate) * spread
    return float(max(limit, np.max(values)))


def compute_student_quantile(degrees_of_freedom: int, tail_probability: float) -> float:
    """Return the t that is exceeded with `tail_probability`. Prediction must not need SciPy.

    With t = sqrt(degrees_of_freedom) / tan(angle), the angle's density is sin(angle) ** (degrees_of_freedom - 1).
    """
    angles = np.linspace(0, math.pi, 100_001)
    densities = np.sin((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1)
    cumulative = np.concatenate([[0], np.cumsum(densities)])
    return math.sqrt(degrees_of_freedom) / math.tan(np.interp(tail_probability * cumulative[-1], cumulative, angles))


class AnomalyObjective(SoftmaxObjective):
    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None) -> Calibration:
        """There is no temperature, because a score is not a probability."""
        normal_logits = np.sort((logits[:, 1] - logits[:, 0])[targets[:, 0] > 0])
        if len(normal_logits) > _MAX_STORED_LOGITS:
            levels = np.arange(1, _MAX_STORED_LOGITS + 1) / (_MAX_STORED_LOGITS + 1)
            normal_logits = np.quantile(normal_logits, levels, method="weibull")
        curves = compute_recall_curves(self.compute_outputs(logits), targets, group_ids)
        return Calibration(images=len(logits), curves=curves, normal_logits=normal_logits.tolist())


class Anomaly(SingleLabel):
    """`classes` is the normal class, then `ANOMALY_CLASS`."""

    metric = "roc_auc"

    name: Literal["anomaly"] = "anomaly"  # type: ignore[assignment]
    false_alarm_rate: Annotated[float, Field(exclude=True)] = DEFAULT_FALSE_ALARM_RATE

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Self:
        normal_class = next((label for label in labels if label != ANOMALY_CLASS), "good")
        return cls(classes=[normal_class, ANOMALY_CLASS])

    @property
    def objective(self) -> AnomalyObjective:
        return AnomalyObjective()

    def apply_settings(self, settings: PredictConfig) -> Self:
        return self.model_copy(update={"false_alarm_rate": settings.false_alarm_rate})

    def get_thresholds(self, calibration: Calibration, recalls: Recalls) -> dict[str, float]:
        """Return the score from which an image is anomalous. A requested recall replaces the false-alarm rate."""
        normal_class = self.classes[0]
        thresholds = super().get_thresholds(calibration, recalls)
        if ANOMALY_CLASS in thresholds:
            return {ANOMALY_CLASS: thresholds[ANOMALY_CLASS]}
        rate = 1 - recalls[normal_class] if normal_class in recalls else self.false_alarm_rate
        return {ANOMALY_CLASS: self.get_rate_threshold(calibration, rate)}

    @staticmethod
    def get_rate_threshold(calibration: Calibration, false_alarm_rate: float) -> float:
        if not calibration.normal_logits:
            return 0.5
        logit = estimate_upper_quantile(calibration.normal_logits, max(false_alarm_rate, 1e-6))
        return (1 + math.tanh(logit / 2)) / 2

    def describe_decision_rule(self, thresholds: Thresholds, calibration: Calibration) -> dict[str, Any]:
        rule = (
            f"The second output is the score. Answer {ANOMALY_CLASS!r} if it reaches its threshold, "
            f"and {self.classes[0]!r} otherwise."
        )
        return {"rule": rule, "thresholds": dict(thresholds)}

    def compute_uncertainties(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        threshold = np.clip(thresholds[ANOMALY_CLASS], 1e-6, 1 - 1e-6)
        return np.minimum(outputs[:, 1] / threshold, outputs[:, 0] / (1 - threshold))

    def predict(self, row: np.ndarray, thresholds: Thresholds, calibration: Calibration, top_k: int) -> Prediction:
        (label,) = self.decode_answers(row[None], thresholds)
        return Prediction(None, label, None, [], score=float(row[1]), threshold=thresholds[ANOMALY_CLASS])
