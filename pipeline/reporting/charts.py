"""The data of each chart. templates/chart.html renders a chart as SVG, and `plots` renders it as a PNG file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.runs.schedules import create_schedule
from pipeline.runs.state import EpochRecord, RangeTest, RunState
from pipeline.tasks import Task
from pipeline.tasks.scores import CurvePoint

MAX_SCHEDULE_POINTS = 600
MAX_SCATTER_POINTS = 2000
MAX_TICK_INTERVALS = 6
MAX_FULL_MATRIX_CLASSES = 120
TRUNCATED_MATRIX_CLASSES = 40
AXIS_MARGIN = 0.04

# Indices into a palette that has one color per compared run, then gray, then the text color.
_BLUE = 0
_ORANGE = 1
_GRAY = -2
_FOREGROUND = -1


class Series(NamedTuple):
    name: str
    """The legend entry, or empty for none."""
    x: Sequence[float]
    y: Sequence[float]
    color_index: int
    style: Literal["line", "dots", "both", "guide"] = "both"
    radii: Sequence[float] | float = 2.5


class Axis(NamedTuple):
    title: str
    kind: Literal["linear", "count", "percent", "log"] = "linear"
    limits: tuple[float, float] | None = None

    def transform_values(self, values: Sequence[float]) -> np.ndarray:
        return np.log10(values) if self.kind == "log" else np.asarray(values, float)


@dataclass(frozen=True)
class Scale:
    """Maps values to percentages of the plot area, so that a chart's text keeps its size on any screen.

    On a logarithmic axis, `low` and `high` are exponents.
    """

    axis: Axis
    low: float
    high: float
    inverted: bool

    def compute_positions(self, values: Sequence[float]) -> list[float]:
        fractions = ((self.axis.transform_values(values) - self.low) / (self.high - self.low)).clip(-1, 2)
        return np.round(100 * (1 - fractions if self.inverted else fractions), 2).tolist()

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of each tick."""
        kind = self.axis.kind
        min_step = (self.high - self.low) / MAX_TICK_INTERVALS
        if kind in ("count", "log"):
            min_step = max(min_step, 1)
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        values = [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        if kind == "log":
            values = [10**value for value in values]
        labels = [f"{100 * value:g}%" if kind == "percent" else f"{value:,.12g}" for value in values]
        return list(zip(self.compute_positions(values), labels))


def _fit_scale(axis: Axis, values: list[float], inverted: bool) -> Scale:
    coordinates = axis.transform_values(axis.limits or values)
    low = float(coordinates.min())
    high = float(coordinates.max())
    margin = AXIS_MARGIN * ((high - low) or abs(high) or 1)
    return Scale(axis, low - margin, high + margin, inverted)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    stage_spans: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """The start and end of each stage on the x axis."""

    def compute_scales(self) -> tuple[Scale, Scale]:
        """Return the x scale and the y scale."""
        x_values = [x for series in self.series for x in series.x]
        x_values += [x for span in self.stage_spans.values() for x in span]
        y_values = [y for series in self.series for y in series.y]
        return _fit_scale(self.x, x_values, inverted=False), _fit_scale(self.y, y_values, inverted=True)


class ConfusionMatrix(NamedTuple):
    classes: list[str]
    counts: np.ndarray
    """Shape (labels, predictions)."""
    intensities: np.ndarray
    """The square root of the row-normalized counts, which keeps rare errors visible."""


_EPOCH_AXIS = Axis("epoch, counted across the stages", "count")


def _create_metric_axis(quantity: str, task: Task, prefix: str = "") -> Axis:
    return Axis(f"{prefix}loss") if quantity == "loss" else Axis(prefix + task.accuracy_name, "percent")


def create_history_chart(state: RunState, quantity: str) -> Chart:
    """Chart `quantity`, "loss" or "accuracy", over the epochs of all stages."""
    series = []
    stage_spans: dict[int, tuple[float, float]] = {}
    for stage_index, group in groupby(enumerate(state.log, 1), lambda pair: pair[1].stage):
        epochs, records = zip(*group)
        for key, name, color_index in ((quantity, "training", _BLUE), (f"val_{quantity}", "validation", _ORANGE)):
            legend_name = "" if stage_spans else name
            series.append(Series(legend_name, epochs, [getattr(record, key) for record in records], color_index))
        stage_spans[stage_index] = (epochs[0] - 0.5, epochs[-1] + 0.5)
    best = state.best
    for epoch, record in enumerate(state.log, 1):
        if best and (record.stage, record.epoch) == (best.stage, best.epoch):
            series.append(Series("kept", [epoch], [getattr(record, f"val_{quantity}")], _FOREGROUND, "dots", 5))
    for stage_index, (start, _) in stage_spans.items():
        stage_best = state.stages[stage_index].best
        if stage_best and not stage_best.epoch:
            is_kept = stage_best == best
            name = "solved head, kept" if is_kept else "solved head"
            value = getattr(stage_best, f"val_{quantity}")
            series.append(Series(name, [start], [value], _FOREGROUND if is_kept else _GRAY, "dots", 5))
    return Chart(_EPOCH_AXIS, _create_metric_axis(quantity, state.task), series, stage_spans)


def create_overlay_chart(logs: dict[str, list[EpochRecord]], quantity: str, task: Task) -> Chart:
    """Chart the validation `quantity` of several runs."""
    series = [
        Series(name, range(1, len(log) + 1), [getattr(record, f"val_{quantity}") for record in log], color_index)
        for color_index, (name, log) in enumerate(logs.items())
    ]
    return Chart(_EPOCH_AXIS, _create_metric_axis(quantity, task, "validation "), series)


def create_learning_rate_chart(state: RunState) -> Chart:
    series = []
    stage_spans = {}
    offset = 0
    for stage_index, stage_state in sorted(state.stages.items()):
        if not stage_state.step:
            continue
        schedule = create_schedule(state.resolve_config().get_stage(stage_index), stage_state)
        steps = np.unique(np.linspace(0, stage_state.step - 1, MAX_SCHEDULE_POINTS).astype(int)).tolist()
        series.append(Series("", [offset + step for step in steps], [schedule(step) for step in steps], _BLUE, "line"))
        stage_spans[stage_index] = (offset, offset + stage_state.step)
        offset += stage_state.step
    y_axis = Axis("learning rate", limits=(0, max(max(line.y) for line in series)))
    return Chart(Axis("step, counted across the stages", "count"), y_axis, series, stage_spans)


def create_range_test_chart(stage_index: int, range_test: RangeTest, cyclic: bool) -> Chart:
    losses = range_test.losses
    limits = (min(losses), min(max(losses), 2 * float(np.median(losses))))  # excludes the final divergence
    marked_rates = {"suggested": range_test.high}
    if cyclic:
        marked_rates = {"top of the cycle": range_test.high, "bottom of the cycle": range_test.low}
    series = [Series("", range_test.rates, losses, _BLUE, "line")]
    for (name, rate), color_index in zip(marked_rates.items(), (_ORANGE, _FOREGROUND)):
        series.append(Series(f"{name}: {rate:g}", [rate, rate], limits, color_index, "guide"))
    return Chart(Axis("learning rate", "log"), Axis(f"the finder's loss in stage {stage_index}", limits=limits), series)


def create_learning_curve_chart(points: list[CurvePoint], task: Task) -> Chart:
    image_counts = [point["images"] for point in points]
    series = Series("", image_counts, [point["accuracy"] for point in points], _BLUE)
    x_axis = Axis("images learned from", "count", (0, max(image_counts)))
    return Chart(x_axis, _create_metric_axis("accuracy", task), [series])


def create_reliability_chart(calibration: Mapping[str, Any]) -> Chart:
    bins = calibration["after"]["bins"]
    confidences, accuracies, counts = ([row[key] for row in bins] for key in ("confidence", "accuracy", "images"))
    radii = [2 + 8 * (count / sum(counts)) ** 0.5 for count in counts]
    series = [
        Series("as sure as it is right", [0, 1], [0, 1], _GRAY, "guide"),
        Series("test images; a larger dot holds more", confidences, accuracies, _BLUE, "dots", radii),
    ]
    y_axis = Axis("share of answers that were right", "percent", (0, 1))
    return Chart(Axis("confidence", "percent", (0, 1)), y_axis, series)


def create_regression_chart(predictions: list[dict[str, str]], target: str) -> Chart:
    """Chart predicted against true values, from the rows of predictions.csv."""
    stride = math.ceil(len(predictions) / MAX_SCATTER_POINTS)
    actual = [float(row["label"]) for row in predictions[::stride]]
    predicted = [float(row["predicted"]) for row in predictions[::stride]]
    limits = (min(actual + predicted), max(actual + predicted))
    name = f"{len(actual):,} of the {len(predictions):,} test images" if stride > 1 else "a test image"
    series = [Series("exactly right", limits, limits, _GRAY, "guide"), Series(name, actual, predicted, _BLUE, "dots")]
    return Chart(Axis(f"true {target}", limits=limits), Axis(f"predicted {target}", limits=limits), series)


def create_confusion_matrix(scores: Mapping[str, Any]) -> ConfusionMatrix:
    """Above MAX_FULL_MATRIX_CLASSES classes, only the classes of the most confused pairs are included."""
    scores_by_class = {row["class"]: row for row in scores["per_class"]}
    classes = list(scores_by_class)
    if len(classes) > MAX_FULL_MATRIX_CLASSES:
        confused_classes = [pair[key] for pair in scores["confusions"] for key in ("label", "predicted")]
        classes = sorted(list(dict.fromkeys(confused_classes + classes))[:TRUNCATED_MATRIX_CLASSES])
    class_indices = {name: index for index, name in enumerate(classes)}
    counts = np.diag([scores_by_class[name]["found"] for name in classes])
    for pair in scores["confusions"]:
        if pair["label"] in class_indices and pair["predicted"] in class_indices:
            counts[class_indices[pair["label"]], class_indices[pair["predicted"]]] = pair["images"]
    class_sizes = np.array([scores_by_class[name]["images"] for name in classes])
    return ConfusionMatrix(classes, counts, np.sqrt(counts / class_sizes.clip(1)[:, None]))
