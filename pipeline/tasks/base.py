"""The task interface: how labels are encoded, and how model outputs are decoded.

A label is a string, as in the dataset. Targets, logits and outputs are float arrays of shape (images, outputs). Logits
come from the last dense layer. Outputs come from the saved model: probabilities, or a value in the target's units.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from pipeline.config.run import PredictConfig
from pipeline.tasks.calibration import Calibration
from pipeline.tasks.objectives import Objective

type Thresholds = Mapping[str, float]
"""By class, the minimum probability at which it is predicted."""
type Recalls = Mapping[str, float]
"""By class, the requested recall: the setting `predict.recall`."""


class ClassProbability(NamedTuple):
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The result for one image."""

    path: str | None
    label: str
    """The prediction in the format of a label table."""
    probability: float | None
    """The probability that the whole label is correct. None for regression."""
    top: list[ClassProbability]
    familiar: bool | None = None
    """Whether the image is in the training distribution. None if the model has no statistics of it."""
    labels: list[str] | None = None
    value: float | None = None
    typical_error: float | None = None
    score: float | None = None
    """For `task: anomaly`, how anomalous the image is, from 0 to 1. It is not a probability."""
    threshold: float | None = None
    """The threshold that decided the answer, if one did."""


class Task(BaseModel):
    """The fields of a task are stored in checkpoints and model files."""

    model_config = ConfigDict(frozen=True)

    is_multi_label: ClassVar[bool] = False
    metric: ClassVar[str]
    """The key of the primary metric."""
    higher_is_better: ClassVar[bool] = True
    answers_metric: ClassVar[str] = "accuracy"
    """The key of the metric that is computed from predicted labels alone."""
    answers_metric_name: ClassVar[str] = "share of wholly right answers"
    accuracy_name: ClassVar[str] = "accuracy"
    """The display name of the mean of `Objective.compute_accuracies`."""

    name: str
    classes: list[str]
    """The names of the outputs, in order."""

    @property
    @abstractmethod
    def objective(self) -> Objective:
        """The loss, accuracy and calibration that training uses."""

    def apply_settings(self, settings: PredictConfig) -> Self:
        """Return the task with those prediction settings that its decisions depend on, besides `recall`."""
        return self

    def format_metric(self, value: float) -> str:
        return f"{value:.1%}"

    # Labels

    @abstractmethod
    def split_label(self, label: str) -> list[str]:
        """Return the class names in `label`."""

    def to_cell(self, label: str) -> str | float:
        """Return `label` for a spreadsheet, where a class name must stay text and a value must be numeric."""
        return label

    @abstractmethod
    def encode_targets(self, labels: Sequence[str]) -> np.ndarray:
        """Return float32 targets of magnitude about 1, so that least squares can fit any task."""

    @abstractmethod
    def get_strata(self, labels: Sequence[str]) -> list[str]:
        """Return each image's stratum, which splits and folds are balanced on."""

    # Decisions

    @abstractmethod
    def check_recall(self, recalls: Recalls) -> None:
        """Raise UserError if `recalls` is invalid for this task."""

    @abstractmethod
    def get_thresholds(self, calibration: Calibration, recalls: Recalls) -> dict[str, float]:
        """Return the decision thresholds. A recall sets none if its class has no held-out positives."""

    @abstractmethod
    def decode_answers(self, outputs: np.ndarray, thresholds: Thresholds) -> list[str]:
        """Return each image's predicted label."""

    @abstractmethod
    def describe_decision_rule(self, thresholds: Thresholds, calibration: Calibration) -> dict[str, Any]:
        """Return a JSON description of `decode_answers`, for users of an exported model."""

    @abstractmethod
    def compute_uncertainties(self, outputs: np.ndarray, thresholds: Thresholds) -> np.ndarray:
        """Return a value in [0, 1] for each image, where 1 is on the decision boundary."""

    @abstractmethod
    def predict(self, row: np.ndarray, thresholds: Thresholds, calibration: Calibration, top_k: int) -> Prediction:
        """Return the prediction for `row`, which holds one image's outputs."""

    @abstractmethod
    def score_answers(self, answers: Sequence[str], labels: Sequence[str]) -> np.ndarray:
        """Return each image's term of `answers_metric`. Unlike outputs, answers are comparable between any models."""
