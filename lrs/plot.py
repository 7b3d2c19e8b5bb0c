"""The finder's plot. It needs no Keras, so a saved sweep can be drawn at once."""

import itertools
from typing import Any

import numpy as np


def draw(axes: Any, rates: list[float], losses: list[float], marks: dict[str, float], title: str) -> None:
    """Loss against rate on Matplotlib `axes`, with a labelled line at each of `marks`."""
    axes.plot(rates, losses)
    for (name, rate), style in zip(marks.items(), itertools.cycle(("--", ":"))):
        axes.axvline(rate, color="tab:red", linestyle=style, label=f"{name}: {rate:g}")
    if losses:  # the final blow-up would flatten the part that matters
        low, high = min(losses), min(max(losses), 2 * float(np.median(losses)))
        margin = 0.05 * (high - low) or 0.1
        axes.set_ylim(low - margin, high + margin)
    axes.set(xscale="log", xlabel="learning rate", ylabel="smoothed training loss")
    axes.set_title(title, parse_math=False)
    axes.legend()
