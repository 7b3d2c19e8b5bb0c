"""Regression: one value for each image. The model trains on standardized values and predicts within their range."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from pipeline.common.errors import Setting, UserError
from pipeline.tasks.base import Prediction, Recalls, Task, Thresholds
from pipeline.tasks.calibration import Calibration
from pipeline.tasks.objectives import HuberObjective

_MAX_STRATUM_COUNT = 10
_MIN_STRATUM_SIZE = 20
_MAX_MAGNITUDE = 1e30  # the model computes in float32
_MAX_OFFSET_RATIO = 1000  # of the mean to the deviation; at this ratio float32 resolves 1e-4 deviations
_MAX_RANGE_DEVIATIONS = 100
_TAIL_FRACTION = 0.02
_FENCE_WIDTHS = 2


class Regression(Task):
    metric = "mean_absolute_error"
    higher_is_better = False
    answers_metric = "mean_absolute_error"
    answers_metric_name = "mean absolute error"
    accuracy_name = "closeness to the true values"

    name: Literal["number"] = "number"
    mean: float
    deviation: float
    low: float
    high: float
    output_offset: float = 0.0
    """The float32 model outputs the value minus this. It is 0 unless the values are far from 0, as timestamps are."""

    @classmethod
    def from_labels(cls, labels: Sequence[str], target: str) -> Self:
        values = cls.parse_values(labels)
        low = float(values.min())
        high = float(values.max())
        if not -_MAX_MAGNITUDE < low <= high < _MAX_MAGNITUDE:
            raise UserError(
                f"Target {target!r} ranges from {low:g} to {high:g}: expected magnitudes below {_MAX_MAGNITUDE:g}. "
                "Rescale it."
            )
        if low == high:
            raise UserError(f"Every training image has {target!r} = {low:g}: expected at least two distinct values.")
        inliers = _select_inliers(values)
        mean = float(inliers.mean())
        deviation = float(inliers.std())
        output_offset = mean if abs(mean) > _MAX_OFFSET_RATIO * deviation else 0.0
        return cls(classes=[target], mean=mean, deviation=deviation, low=low, high=high, output_offset=output_offset)

    @property
    def objective(self) -> HuberObjective:
        return HuberObjective(self.mean, self.deviation, self.low, self.high, self.output_offset)

    def format_metric(self, value: float) -> str:
        return f"{float(f'{value:.3g}'):,.12g}"

    @staticmethod
    def parse_values(labels: Sequence[str]) -> np.ndarray:
        return np.array([float(label) for label in labels])

    def round_value(self, value: float, digits: int = 6) -> float:
        """Round `value` to `digits` significant digits of the target's range, without a negative zero."""
        span = min(self.high - self.low, _MAX_RANGE_DEVIATIONS * self.deviation)  # an outlier must not cost digits
        return round(float(value), digits - 1 - math.floor(math.log10(span))) + 0.0

    def split_label(self, label: str) -> list[str]:
        return []

    def to_cell(self, label: str) -> float:
        return float(label)

    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        return self.objective.standardize_values(self.parse_values(labels))[:, None]

    def get_strata(self, labels: Sequence[str]) -> list[str]:
        """Return quantile bins. Equal values are always in one bin."""
        values = self.parse_values(labels)
        if not len(values):
            return []
        bin_count = int(np.clip(len(values) // _MIN_STRATUM_SIZE, 1, _MAX_STRATUM_COUNT))
        lower_edges = np.unique(np.quantile(values, np.arange(bin_count) / bin_count, method="higher"))
        return [f"from {edge}" for edge in lower_edges[np.searchsorted(lower_edges, values, "right") - 1]]

    def check_recall(self, recalls: Recalls) -> None:
        if recalls:
            raise UserError(
                t"predict.recall applies to classes, but this model predicts a number, {self.classes[0]!r}. "
                t"Remove it with {Setting('predict.recall', {})}."
            )

    def get_thresholds(self, calibration: Calibration, recalls: Recalls) -> dict[str, float]:
        return {}

    def decode_answers(self, outputs: np.ndarray, thresholds: Thresholds) -> list[str]:
        return [str(self.round_value(value)) for value in outputs[:, 0]]

    def describe_decision_rule(self, thresholds: Thresholds, calibration: Calibration) -> dict[str, Any]:
        rule = "The output is the answer, in the units of the target's column and within the range."
        if self.output_offset:
            rule = f"Add {self.output_offset!r} to the output in float64. The sum is the answer, within the range."
        return {
            "rule": rule,
            "output_offset": self.output_offset,
            "target": self.classes[0],
            "range": [self.low, self.high],
            "typical_error": calibration.typical_error,
        }

    def compute_uncertainties(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        return np.zeros(len(outputs))

    def predict(self, row: np.ndarray, thresholds: Thresholds, calibration: Calibration, top_k: int) -> Prediction:
        value = self.round_value(row[0])
        return Prediction(None, str(value), None, [], value=value, typical_error=calibration.typical_error)

    def score_answers(self, answers: Sequence[str], labels: Sequence[str]) -> np.ndarray:
        return np.abs(self.parse_values(answers) - self.parse_values(labels))


def _select_inliers(values: np.ndarray) -> np.ndarray:
    """Return the values within `_FENCE_WIDTHS` times the width of the central range, which omits both tails."""
    sorted_values = np.sort(values)
    tail_count = max(1, int(_TAIL_FRACTION * len(values)))
    central_values = sorted_values[tail_count:-tail_count]
    if len(central_values) < 8 or central_values[0] == central_values[-1]:
        return values
    margin = _FENCE_WIDTHS * (central_values[-1] - central_values[0])
    return values[(values >= central_values[0] - margin) & (values <= central_values[-1] + margin)]
