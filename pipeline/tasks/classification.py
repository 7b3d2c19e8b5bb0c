"""The base of single-label and multi-label classification: a probability for each class, and thresholds on it."""

from collections.abc import Sequence

import numpy as np

from pipeline.common.errors import UserError, suggest_closest
from pipeline.tasks.base import ClassProbability, Recalls, Task
from pipeline.tasks.calibration import Calibration, RecallCurve


class Classification(Task):
    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        index_by_class = {name: index for index, name in enumerate(self.classes)}
        targets = np.zeros((len(labels), len(self.classes)), np.float32)
        for row_index, label in enumerate(labels):
            for name in self.split_label(label):
                targets[row_index, index_by_class[name]] = 1
        return targets

    def check_recall(self, recalls: Recalls) -> None:
        for name in recalls:
            if name not in self.classes:
                raise UserError(f"Unknown class {name!r} in predict.recall. {suggest_closest(name, self.classes)}")

    def get_recall_curve(self, name: str, calibration: Calibration) -> RecallCurve | None:
        return calibration.curves[self.classes.index(name)] if calibration.curves else None

    def get_thresholds(self, calibration: Calibration, recalls: Recalls) -> dict[str, float]:
        thresholds = {}
        for name, recall in recalls.items():
            curve = self.get_recall_curve(name, calibration)
            if curve and curve.positives:
                thresholds[name] = curve.get_threshold(recall)
        return thresholds

    def _get_top_classes(self, row: np.ndarray, top_k: int) -> list[ClassProbability]:
        cutoff = np.sort(row)[-min(top_k, len(row))]
        candidates = np.flatnonzero(~(row < cutoff))  # a stable sort of every class is slow
        top_indices = candidates[np.argsort(-row[candidates], kind="stable")[:top_k]]
        return [ClassProbability(self.classes[index], float(row[index])) for index in top_indices]

    def score_answers(self, answers: Sequence[str], labels: Sequence[str]) -> np.ndarray:
        return np.array([answer == label for answer, label in zip(answers, labels)], np.int64)
