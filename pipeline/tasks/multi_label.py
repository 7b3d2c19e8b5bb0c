"""Multi-label classification: zero or more labels for each image."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from pipeline.common.errors import UserError
from pipeline.tasks.base import Prediction, Recalls, Thresholds
from pipeline.tasks.calibration import DEFAULT_THRESHOLD, Calibration
from pipeline.tasks.classification import Classification
from pipeline.tasks.objectives import SigmoidObjective

LABEL_SEPARATOR = "|"


class MultiLabel(Classification):
    is_multi_label = True
    metric = "mean_average_precision"
    accuracy_name = "share of images with every label right"

    name: Literal["multi"] = "multi"

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Self:
        if not any(labels):
            raise UserError("No image has a label: expected a table with 0/1 columns, or with a column of labels.")
        return cls(classes=sorted({name for label in labels if label for name in label.split(LABEL_SEPARATOR)}))

    @property
    def objective(self) -> SigmoidObjective:
        return SigmoidObjective()

    def split_label(self, label: str) -> list[str]:
        return label.split(LABEL_SEPARATOR) if label else []

    def get_strata(self, labels: Sequence[str]) -> list[str]:
        """Return each image's rarest label, which is the one that a split is most likely to lack."""
        names = [*self.classes, ""]
        return [names[index] for index in self.objective.get_group_indices(self.encode_targets(labels))]

    def get_thresholds(self, calibration: Calibration, recalls: Recalls) -> dict[str, float]:
        defaults = calibration.thresholds or [DEFAULT_THRESHOLD] * len(self.classes)
        return dict(zip(self.classes, defaults)) | super().get_thresholds(calibration, recalls)

    def get_threshold_array(self, thresholds: Thresholds) -> np.ndarray:
        return np.array([thresholds[name] for name in self.classes])

    def decode_answers(self, outputs: np.ndarray, thresholds: Thresholds) -> list[str]:
        is_predicted = outputs >= self.get_threshold_array(thresholds)
        return [LABEL_SEPARATOR.join(self.classes[index] for index in np.flatnonzero(row)) for row in is_predicted]

    def describe_decision_rule(self, thresholds: Thresholds, calibration: Calibration) -> dict[str, Any]:
        rule = "Answer every label whose probability reaches its threshold. There may be none."
        return {"rule": rule, "thresholds": dict(thresholds)}

    def compute_uncertainties(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        threshold_array = self.get_threshold_array(thresholds).clip(1e-6, 1 - 1e-6)
        return np.minimum(outputs / threshold_array, (1 - outputs) / (1 - threshold_array)).max(1)

    def predict(self, row: np.ndarray, thresholds: Thresholds, calibration: Calibration, top_k: int) -> Prediction:
        (label,) = self.decode_answers(row[None], thresholds)
        probability = float(np.where(row >= self.get_threshold_array(thresholds), row, 1 - row).prod())
        return Prediction(None, label, probability, self._get_top_classes(row, top_k), labels=self.split_label(label))
