"""A stage's learning rate as a function of its step."""

from functools import partial

from lrs import schedules
from lrs.schedules import Schedule
from pipeline.config import StageConfig
from pipeline.runs.state import StageState


def create_schedule(stage: StageConfig, stage_state: StageState) -> Schedule:
    """Return the schedule over all segments. `stage.learning_rate` must be a number unless the finder has run."""
    segments = [
        (first_epoch * stage_state.steps_per_epoch, _create_segment(stage, stage_state, last_epoch - first_epoch))
        for first_epoch, last_epoch in reversed(stage_state.segments)
    ]
    return lambda step: next(schedule(step - first_step) for first_step, schedule in segments if step >= first_step)


def _create_segment(stage: StageConfig, stage_state: StageState, epoch_count: int) -> Schedule:
    steps_per_epoch = stage_state.steps_per_epoch
    step_count = epoch_count * steps_per_epoch
    range_test = stage_state.range_test
    rate = range_test.high if range_test else float(stage.learning_rate)
    min_rate = stage.min_learning_rate or (range_test.low if range_test else rate / 5)
    schedule_by_name: dict[str, Schedule] = {
        "constant": partial(schedules.constant, rate=rate),
        "poly": partial(
            schedules.polynomial,
            rate=rate,
            length=step_count,
            power=stage.power,
            hold=stage.hold_epochs * steps_per_epoch,
        ),
        "step": partial(
            schedules.step_decay, rate=rate, period=stage.step_epochs * steps_per_epoch, factor=stage.step_factor
        ),
        "cosine": partial(schedules.cosine, rate=rate, length=step_count),
        "one_cycle": partial(schedules.one_cycle, rate=rate, length=step_count),
        "cyclic": partial(
            schedules.cyclic,
            low=min(min_rate, rate),
            high=rate,
            half_cycle=min(stage.half_cycle_epochs * steps_per_epoch, step_count / 2),  # a short stage still descends
            mode=stage.cycle_mode,
            gamma=stage.cycle_gamma,
        ),
    }
    return schedules.warm_up(schedule_by_name[stage.schedule], stage.warmup_epochs * steps_per_epoch)
