"""Plots for PNG files. They are drawn with Pillow, because Matplotlib would add a second to every run."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.reporting.canvas import DEFAULT_FONT_SIZE, Canvas, Point, measure_text
from pipeline.reporting.charts import Axis, Chart, ConfusionMatrix, Scale, Series, create_range_test_chart
from pipeline.reporting.fonts import format_drawable_text
from pipeline.runs.state import RangeTest

BLUE = "#2563a8"
ORANGE = "#d9730d"
GRAY = "#9aa3ad"
MAX_CLASS_BARS = 120
MAX_FULL_SIZE_ROWS = 25
MAX_NAME_LENGTH = 80
MAX_KERNEL_COUNT = 64
_PALETTE = (BLUE, ORANGE, GRAY, "#000000")
_GRID_COLOR = "#e4e7eb"
_SHADE_COLOR = "#f1f3f5"

# In pixels.
_MARGIN = 12
_LINE_HEIGHT = 22
_SMALL_FONT_SIZE = 11
_DASH_LENGTH = 4
_KERNEL_TILE_SIZE = 42
_KERNEL_PADDING = 2


class _PlotArea(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    def get_point(self, x_percent: float, y_percent: float) -> Point:
        return self.left + self.width * x_percent / 100, self.top + self.height * y_percent / 100


def plot_chart(chart: Chart) -> Image.Image:
    """Plot `chart` on the same scales as its SVG form."""
    x_scale, y_scale = chart.compute_scales()
    y_ticks = y_scale.compute_ticks()
    tick_width = max((measure_text(text) for _, text in y_ticks), default=0)
    area = _PlotArea(tick_width + 2 * _MARGIN, 2.5 * _LINE_HEIGHT, 540, 300)
    named_series = [series for series in chart.series if series.name]
    legend_top = area.top + area.height + 2.6 * _LINE_HEIGHT
    canvas = Canvas(area.left + area.width + 3 * _MARGIN, legend_top + len(named_series) * _LINE_HEIGHT)

    canvas.draw_text((_MARGIN, 0.8 * _LINE_HEIGHT), format_drawable_text(chart.y.title, 60), size=15)
    for stage_index, span in chart.stage_spans.items():
        start, stop = x_scale.compute_positions(span)
        if stage_index % 2 == 0:
            canvas.draw_rectangle(area.get_point(start, 0), area.get_point(stop, 100), _SHADE_COLOR)
        title = f"stage {stage_index}" if stop - start > 10 else str(stage_index)
        canvas.draw_text(area.get_point((start + stop) / 2, -4), title, "center")
    for position, text in y_ticks:
        canvas.draw_line([area.get_point(0, position), area.get_point(100, position)], _GRID_COLOR)
        canvas.draw_text(area.get_point(-1, position), text, "end")
    _draw_x_axis(canvas, area, x_scale)

    for series in chart.series:
        positions = np.column_stack([x_scale.compute_positions(series.x), y_scale.compute_positions(series.y)])
        _draw_series(canvas, series, [area.get_point(x, y) for x, y in positions.clip(0, 100).tolist()])
    for row_index, series in enumerate(named_series):
        y = legend_top + row_index * _LINE_HEIGHT
        points = [(area.left + 10, y)] if series.style == "dots" else [(area.left, y), (area.left + 20, y)]
        _draw_series(canvas, series._replace(radii=3), points)
        canvas.draw_text((area.left + 28, y), format_drawable_text(series.name, MAX_NAME_LENGTH))
    return canvas.to_image()


def _draw_x_axis(canvas: Canvas, area: _PlotArea, scale: Scale) -> None:
    for position, text in scale.compute_ticks():
        x, bottom = area.get_point(position, 100)
        canvas.draw_line([(x, area.top), (x, bottom)], _GRID_COLOR)
        canvas.draw_text((x, bottom + 0.6 * _LINE_HEIGHT), text, "center")
    x, bottom = area.get_point(50, 100)
    canvas.draw_text((x, bottom + 1.6 * _LINE_HEIGHT), format_drawable_text(scale.axis.title, 70), "center")


def _draw_series(canvas: Canvas, series: Series, points: list[Point]) -> None:
    color = _PALETTE[series.color_index]
    if series.style == "guide":
        vertex_count = round(math.dist(points[0], points[-1]) / _DASH_LENGTH) + 2
        for dash in list(pairwise(np.linspace(points[0], points[-1], vertex_count).tolist()))[::2]:
            canvas.draw_line(dash, color, 1.5)
    if series.style in ("line", "both"):
        canvas.draw_line(points, color, 2)
    if series.style in ("dots", "both"):
        for point, radius in zip(points, np.broadcast_to(series.radii, len(points))):
            canvas.draw_circle(point, 1.2 * radius, f"{color}b0")


def plot_range_test(stage_index: int, range_test: RangeTest, cyclic: bool) -> Image.Image:
    return plot_chart(create_range_test_chart(stage_index, range_test, cyclic))


def _format_row_names(names: Sequence[str]) -> tuple[list[str], int, float]:
    """Return the drawable names, their font size and the width of the widest."""
    labels = [format_drawable_text(name, MAX_NAME_LENGTH) for name in names]
    font_size = DEFAULT_FONT_SIZE if len(names) <= MAX_FULL_SIZE_ROWS else _SMALL_FONT_SIZE
    return labels, font_size, max((measure_text(label, font_size) for label in labels), default=0)


def plot_confusion_matrix(matrix: ConfusionMatrix, total_class_count: int) -> Image.Image:
    class_count = len(matrix.classes)
    is_full_size = class_count <= MAX_FULL_SIZE_ROWS
    cell_size = max(36, 360 / class_count) if is_full_size else 16
    labels, font_size, label_width = _format_row_names(matrix.classes)
    left = label_width + 2 * _MARGIN
    top = 2 * _LINE_HEIGHT
    right = left + class_count * cell_size
    bottom = top + class_count * cell_size
    canvas = Canvas(right + _MARGIN, bottom + label_width + 2 * _MARGIN)

    title = "Rows are labels, and columns are answers"
    if class_count != total_class_count:
        title += f". The {class_count} most confused of {total_class_count:,} classes"
    canvas.draw_text((_MARGIN, _LINE_HEIGHT), title, size=15)
    for index, label in enumerate(labels):
        offset = (index + 0.5) * cell_size
        canvas.draw_text((left - 6, top + offset), label, "end", font_size)
        canvas.draw_text((left + offset, bottom + 6), label, "end", font_size, is_vertical=True)
    for offset in np.arange(class_count + 1) * cell_size:
        canvas.draw_line([(left + offset, top), (left + offset, bottom)], _GRID_COLOR)
        canvas.draw_line([(left, top + offset), (right, top + offset)], _GRID_COLOR)
    for row, column in np.argwhere(matrix.counts).tolist():
        x = left + column * cell_size
        y = top + row * cell_size
        intensity = matrix.intensities[row, column]
        canvas.draw_rectangle((x, y), (x + cell_size, y + cell_size), f"{BLUE}{round(255 * intensity):02x}")
        if is_full_size or row != column:
            center = (x + cell_size / 2, y + cell_size / 2)
            color = "white" if intensity > 0.6 else "black"
            canvas.draw_text(center, str(matrix.counts[row, column]), "center", font_size, color)
    return canvas.to_image()


def plot_class_counts(counts: Mapping[str, Mapping[str, int]]) -> Image.Image:
    """Plot stacked bars of `counts`, the image counts by class and split."""
    totals = {name: sum(split_counts.values()) for name, split_counts in counts.items()}
    names = sorted(counts, key=lambda name: -totals[name])
    title = "images"
    if len(names) > MAX_CLASS_BARS:
        half_count = MAX_CLASS_BARS // 2
        title += f". The {half_count} largest and {half_count} smallest of {len(names):,}"
        names = names[:half_count] + names[-half_count:]
    labels, font_size, label_width = _format_row_names(names)
    row_height = 24 if len(names) <= MAX_FULL_SIZE_ROWS else 14
    area = _PlotArea(label_width + 2 * _MARGIN, 2 * _LINE_HEIGHT, 500, len(names) * row_height)
    canvas = Canvas(area.left + area.width + 3 * _MARGIN, area.top + area.height + 2.5 * _LINE_HEIGHT)
    scale = Scale(Axis(title, "count"), 0, max([1, *totals.values()]), inverted=False)
    _draw_x_axis(canvas, area, scale)

    split_colors = {"train": BLUE, "val": ORANGE, "test": GRAY}
    for index, (split, color) in enumerate(split_colors.items()):
        canvas.draw_circle((area.left + 6 + 80 * index, _LINE_HEIGHT), 6, color)
        canvas.draw_text((area.left + 18 + 80 * index, _LINE_HEIGHT), split)
    for row_index, (name, label) in enumerate(zip(names, labels)):
        top = area.top + row_index * row_height
        canvas.draw_text((area.left - 6, top + row_height / 2), label, "end", font_size)
        edges = area.left + np.cumsum([0, *(counts[name][split] for split in split_colors)]) * area.width / scale.high
        for (start, stop), color in zip(pairwise(edges), split_colors.values()):
            if stop > start:
                canvas.draw_rectangle((start, top + 2), (stop, top + row_height - 2), color)
    return canvas.to_image()


def plot_kernels(weight: np.ndarray) -> Image.Image:
    """Tile a first layer's kernels, each at full contrast.

    `weight` has shape (height, width, 3, filters), or (height * width * 3, filters) in a transformer.
    """
    kernel_size = round((weight.size / weight.shape[-1] / 3) ** 0.5)
    kernels = np.moveaxis(weight.reshape(kernel_size, kernel_size, 3, -1), -1, 0)[:MAX_KERNEL_COUNT]
    column_count = 16 if len(kernels) > 32 else 8
    stride = _KERNEL_TILE_SIZE + 2 * _KERNEL_PADDING
    image = Image.new("RGB", (column_count * stride, math.ceil(len(kernels) / column_count) * stride), "white")
    for index, kernel in enumerate(kernels):
        pixels = ((kernel - kernel.min()) * 255 / (np.ptp(kernel) or 1)).astype(np.uint8)
        tile = Image.fromarray(pixels).resize((_KERNEL_TILE_SIZE, _KERNEL_TILE_SIZE), Image.Resampling.NEAREST)
        row, column = divmod(index, column_count)
        image.paste(tile, (column * stride + _KERNEL_PADDING, row * stride + _KERNEL_PADDING))
    return image
