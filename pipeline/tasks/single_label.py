"""Single-label classification: exactly one class for each image."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from pipeline.tasks.base import ClassProbability, Prediction, Thresholds
from pipeline.tasks.calibration import Calibration
from pipeline.tasks.classification import Classification
from pipeline.tasks.objectives import SoftmaxObjective


class SingleLabel(Classification):
    metric = "accuracy"
    answers_metric_name = "accuracy"

    name: Literal["single"] = "single"

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Self:
        return cls(classes=sorted(set(labels)))

    @property
    def objective(self) -> SoftmaxObjective:
        return SoftmaxObjective()

    def split_label(self, label: str) -> list[str]:
        return [label]

    def get_strata(self, labels: Sequence[str]) -> list[str]:
        return list(labels)

    def predict_class_indices(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        priorities = outputs.astype(np.float64) if thresholds else outputs
        for name, threshold in thresholds.items():
            index = self.classes.index(name)
            priorities[:, index] += np.where(outputs[:, index] >= threshold, 2, -2)
        return priorities.argmax(1)

    def decode_answers(self, outputs: np.ndarray, thresholds: Thresholds) -> list[str]:
        return [self.classes[index] for index in self.predict_class_indices(outputs, thresholds)]

    def describe_decision_rule(self, thresholds: Thresholds, calibration: Calibration) -> dict[str, Any]:
        return {
            "rule": "Answer the likeliest class that reaches its threshold, or else the likeliest that has no "
            "threshold, or else the likeliest.",
            "thresholds": dict(thresholds),
        }

    def compute_uncertainties(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        second, first = np.partition(outputs, -2, axis=1)[:, -2:].T
        return 1 - (first - second)

    def predict(self, row: np.ndarray, thresholds: Thresholds, calibration: Calibration, top_k: int) -> Prediction:
        (index,) = self.predict_class_indices(row[None], thresholds)
        predicted = ClassProbability(self.classes[index], float(row[index]))
        alternatives = [entry for entry in self._get_top_classes(row, top_k) if entry.label != predicted.label]
        threshold = thresholds.get(predicted.label, thresholds.get(self.classes[row.argmax()]))
        top = [predicted, *alternatives][:top_k]
        return Prediction(None, predicted.label, predicted.probability, top, threshold=threshold)
