"""Cyclical learning rates (Smith, 2017), with the signature of Brad Kenstler's callback."""

from collections.abc import Callable
from typing import Any

from lrs import schedules
from lrs.callbacks import StepSchedule


class CyclicLR(StepSchedule):
    """Moves the rate between `base_lr` and `max_lr`, taking `step_size` batches each way.

    `scale_fn` replaces `mode`; it is given the cycle's number, or the batch's if `scale_mode` is "iterations".
    `history` has one entry a batch under "lr", "iterations" and each key of Keras's logs.
    """

    def __init__(
        self,
        base_lr: float = 0.001,
        max_lr: float = 0.006,
        step_size: float = 2000,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
    ) -> None:
        if scale_fn is None and mode not in schedules.CYCLE_MODES:
            raise ValueError(f"mode is {mode!r}, but must be one of {', '.join(schedules.CYCLE_MODES)}.")
        if scale_mode not in ("cycle", "iterations"):
            raise ValueError(f"scale_mode is {scale_mode!r}, but must be 'cycle' or 'iterations'.")
        if step_size <= 0:
            raise ValueError(f"step_size is {step_size}, but must be a positive number of batches.")

        def compute_rate(t: float) -> float:
            scale = scale_fn and (lambda cycle: scale_fn(cycle if scale_mode == "cycle" else t))
            return schedules.cyclic(
                t, low=base_lr, high=max_lr, half_cycle=step_size, mode=mode, gamma=gamma, scale=scale
            )

        super().__init__(compute_rate)
        self.history: dict[str, list[float]] = {}

    def clr(self) -> float:
        """Return the rate of the next batch."""
        return self.schedule(self.step)

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        step = len(self.history.get("lr", []))
        for key, value in {**(logs or {}), "lr": self.schedule(step), "iterations": step + 1}.items():
            self.history.setdefault(key, []).append(value)
