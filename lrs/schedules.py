"""Each schedule as a function of position. `t` and every length share one unit, steps or epochs."""

import math
from collections.abc import Callable

Schedule = Callable[[float], float]
CYCLE_MODES = ("triangular", "triangular2", "exp_range")


def constant(t: float, *, rate: float) -> float:
    return rate


def polynomial(t: float, *, rate: float, length: float, power: float = 1.0, hold: float = 0) -> float:
    """`rate` until `hold`, then a decay that starts at `rate` and reaches 0 at `length`."""
    if t <= hold:
        return rate
    return 0.0 if t >= length else rate * (1 - (t - hold) / (length - hold)) ** power


def step_decay(t: float, *, rate: float, period: float, factor: float) -> float:
    return rate * factor ** (t // period)


def cosine(t: float, *, rate: float, length: float) -> float:
    return rate * (1 + math.cos(math.pi * min(t / length, 1))) / 2


def one_cycle(t: float, *, rate: float, length: float, rise: float = 0.25) -> float:
    """Half a cosine from `rate` / 25 up to `rate` over the first `rise` of `length`, and another down to 0."""
    peak = rise * length
    if t < peak:
        return rate - cosine(t, rate=rate * 24 / 25, length=peak)
    return cosine(t - peak, rate=rate, length=length - peak)


def cyclic(
    t: float,
    *,
    low: float,
    high: float,
    half_cycle: float,
    mode: str = "triangular",
    gamma: float = 1.0,
    scale: Callable[[int], float] | None = None,
) -> float:
    """Triangles between `low` and `high`. `scale`, given the cycle's number from 1, replaces `mode`."""
    cycle = math.floor(1 + t / (2 * half_cycle))
    if scale is not None:
        height = scale(cycle)
    else:
        height = {"triangular": 1.0, "triangular2": 0.5 ** (cycle - 1), "exp_range": gamma**t}[mode]
    return low + (high - low) * max(0.0, 1 - abs(t / half_cycle - 2 * cycle + 1)) * height


def warm_up(schedule: Schedule, steps: float) -> Schedule:
    """`schedule`, scaled by a ramp over its first `steps` steps that is never 0."""
    return lambda t: schedule(t) * min(1.0, (t + 1) / (steps + 1))
