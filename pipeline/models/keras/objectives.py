"""Each task's loss and accuracy in Keras. They agree with tasks/objectives.py."""

from abc import ABC, abstractmethod
from functools import singledispatch
from typing import Any

from keras import losses, ops

from pipeline.tasks import Task
from pipeline.tasks.objectives import HuberObjective, Objective, SigmoidObjective, SoftmaxObjective


def create_keras_loss(task: Task, label_smoothing: float) -> losses.Loss:
    """Return a loss that takes logits. Regression ignores `label_smoothing`."""
    return _create_keras_objective(task.objective).create_loss(label_smoothing)


def compute_keras_accuracies(task: Task, logits: Any, targets: Any) -> Any:
    """Return each image's accuracy, as a float32 tensor of shape (images,)."""
    return _create_keras_objective(task.objective).compute_accuracies(logits, targets)


class _KerasObjective(ABC):
    @abstractmethod
    def create_loss(self, label_smoothing: float) -> losses.Loss: ...

    @abstractmethod
    def compute_accuracies(self, logits: Any, targets: Any) -> Any: ...


class _KerasSoftmax(_KerasObjective):
    def create_loss(self, label_smoothing: float) -> losses.Loss:
        return losses.CategoricalCrossentropy(from_logits=True, label_smoothing=label_smoothing)

    def compute_accuracies(self, logits: Any, targets: Any) -> Any:
        return ops.cast(ops.equal(ops.argmax(logits, axis=1), ops.argmax(targets, axis=1)), "float32")


class _KerasSigmoid(_KerasObjective):
    def create_loss(self, label_smoothing: float) -> losses.Loss:
        return losses.BinaryCrossentropy(from_logits=True, label_smoothing=label_smoothing)

    def compute_accuracies(self, logits: Any, targets: Any) -> Any:
        return ops.cast(ops.all(ops.equal(logits > 0, targets > 0), axis=1), "float32")


class _HuberLoss(losses.Loss):
    def __init__(self, objective: HuberObjective) -> None:
        super().__init__()
        self._objective = objective

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self._objective.compute_huber_losses(ops, y_pred, y_true)


class _KerasHuber(_KerasObjective):
    def __init__(self, objective: HuberObjective) -> None:
        self._objective = objective

    def create_loss(self, label_smoothing: float) -> losses.Loss:
        return _HuberLoss(self._objective)

    def compute_accuracies(self, logits: Any, targets: Any) -> Any:
        return self._objective.compute_closeness(ops, logits, targets)


@singledispatch
def _create_keras_objective(objective: Objective) -> _KerasObjective:
    raise NotImplementedError(f"No Keras objective is registered for {type(objective).__name__}.")


_create_keras_objective.register(SoftmaxObjective, lambda _: _KerasSoftmax())
_create_keras_objective.register(SigmoidObjective, lambda _: _KerasSigmoid())
_create_keras_objective.register(HuberObjective, _KerasHuber)
