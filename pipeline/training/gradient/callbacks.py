"""Refusal of Keras callbacks that set the learning rate. The stage's schedule sets it before every step."""

from collections.abc import Sequence
from typing import Any

import keras

from lrs.callbacks import StepSchedule
from pipeline.common.errors import Setting, UserError

_LEARNING_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau, StepSchedule)


def check_callback_types(callbacks: Sequence[Any]) -> None:
    """Raise `UserError` for the known learning-rate callbacks, before anything is trained."""
    for callback in callbacks:
        if isinstance(callback, _LEARNING_RATE_CALLBACKS):
            raise _create_error(f"The callback {type(callback).__name__} sets")


class LearningRateGuard(keras.callbacks.Callback):
    """Raises `UserError` if any other callback changes the rate. It must come after them in the list."""

    def __init__(self, scheduler: StepSchedule) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._expected_rate = 0.0

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._expected_rate = float(model.optimizer.learning_rate)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._expected_rate = self._scheduler.schedule(self._scheduler.step - 1)
        self._check_rate()

    def _check_rate(self, *_: Any, **__: Any) -> None:
        if abs(float(self.model.optimizer.learning_rate) - self._expected_rate) > 1e-5 * self._expected_rate:
            raise _create_error("A callback changed")

    on_epoch_begin = on_epoch_end = on_train_batch_end = _check_rate


def _create_error(subject: str) -> UserError:
    return UserError(
        t"{subject} the learning rate, but each stage sets it before every step, so that a run can resume exactly. "
        t"Remove the callback and use the stage's settings, such as {Setting('stage1.schedule', 'cosine')}."
    )
