"""Keras callbacks that set the optimizer's rate from a schedule."""

from functools import partial
from typing import Any

import keras

from lrs import schedules


class StepSchedule(keras.callbacks.Callback):
    """Sets the rate to `schedule(step)` before every batch. Pass `first_step` to resume."""

    def __init__(self, schedule: schedules.Schedule, first_step: int = 0) -> None:
        super().__init__()
        self.schedule = schedule
        self.step = first_step

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self.model.optimizer.learning_rate = self.schedule(self.step)
        self.step += 1


class EpochSchedule(keras.callbacks.LearningRateScheduler):
    """Sets the rate to `schedule(epoch)` before every epoch. Calling it with an epoch gives that epoch's rate."""

    def __init__(self, schedule: schedules.Schedule) -> None:
        super().__init__(lambda epoch, _=None: float(schedule(epoch)))

    def __call__(self, epoch: int) -> float:
        return self.schedule(epoch)


class PolynomialDecay(EpochSchedule):
    """rate * (1 - epoch / epochs) ** power, after an optional hold."""

    def __init__(self, rate: float, epochs: int, power: float = 1.0, hold_epochs: int = 0) -> None:
        super().__init__(partial(schedules.polynomial, rate=rate, length=epochs, power=power, hold=hold_epochs))


class StepDecay(EpochSchedule):
    """Multiplies the rate by `factor` every `period_epochs`."""

    def __init__(self, rate: float, factor: float = 0.25, period_epochs: int = 10) -> None:
        super().__init__(partial(schedules.step_decay, rate=rate, period=period_epochs, factor=factor))
