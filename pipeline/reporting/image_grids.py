"""Grids of images: batches and explanations."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import imutils
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from pipeline.reporting.figures import BLUE, DPI, create_figure, format_label
from pipeline.reporting.predictions import format_prediction

if TYPE_CHECKING:
    from pipeline.analysis.explanations import Explanation

MAX_TILE_ASPECT_RATIO = 4
TILE_PADDING = 2
CAPTION_HEIGHT = 22


def create_montage(images: Sequence[np.ndarray], column_count: int, tile_width: int) -> np.ndarray:
    """Tile uint8 RGB `images` on a white grid. Enlarged images keep sharp pixel edges."""
    row_count = math.ceil(len(images) / column_count)
    image_height, image_width = images[0].shape[:2]
    tile_height = min(max(round(tile_width * image_height / image_width), 1), MAX_TILE_ASPECT_RATIO * tile_width)
    resample = Image.Resampling.NEAREST if image_height < tile_height else Image.Resampling.BICUBIC
    resized = (np.asarray(Image.fromarray(image).resize((tile_width, tile_height), resample)) for image in images)
    tiles = [np.pad(image, ((TILE_PADDING,), (TILE_PADDING,), (0,)), constant_values=255) for image in resized]
    tiles += [np.full_like(tiles[0], 255)] * (row_count * column_count - len(tiles))
    padded_size = (tile_width + 2 * TILE_PADDING, tile_height + 2 * TILE_PADDING)
    return imutils.build_montages(tiles, padded_size, (column_count, row_count))[0]


def _normalize_to_rgb(values: np.ndarray) -> np.ndarray:
    """Min-max scale `values`, of shape (height, width) or (height, width, 3), to uint8 RGB."""
    scaled = ((values - values.min()) * 255 / (np.ptp(values) or 1)).astype(np.uint8)
    return scaled if values.ndim == 3 else np.dstack([scaled] * 3)


def plot_captioned_images(
    images: Sequence[np.ndarray], captions: Sequence[str], column_count: int = 8, tile_width: int = 128
) -> Figure:
    """Plot uint8 RGB `images`, each above its caption."""
    montage = create_montage(images, column_count, tile_width)
    rows = [
        np.pad(row, ((0, CAPTION_HEIGHT), (0, 0), (0, 0)), constant_values=255)
        for row in np.split(montage, math.ceil(len(images) / column_count))
    ]
    row_height = len(rows[0])
    figure = create_figure(montage.shape[1] / DPI, len(rows) * row_height / DPI)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(np.concatenate(rows), interpolation="nearest")
    axes.axis("off")
    for index, caption in enumerate(captions):
        row, column = divmod(index, column_count)
        x = (column + 0.5) * (tile_width + 2 * TILE_PADDING)
        y = (row + 1) * row_height - CAPTION_HEIGHT
        axes.text(x, y, format_label(caption, 18), ha="center", va="top", fontsize=8)
    return figure


def plot_activations(explanation: Explanation) -> Figure:
    """Plot the model's input, Grad-CAM, the top classes and the most active channels."""
    grad_cam = explanation.grad_cam
    assert grad_cam is not None
    figure = create_figure(10.5, 7)
    (image_axes, heatmap_axes, bar_axes), activation_axes = figure.subplots(2, 3)
    for axes, title in ((image_axes, explanation.path.name), (heatmap_axes, f"What raises {grad_cam.output_name}")):
        axes.imshow(grad_cam.pixels)
        axes.set_title(format_label(title, 44), fontsize=10)
    height, width, _ = grad_cam.pixels.shape
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    heatmap_axes.imshow(
        grad_cam.heatmap, cmap="inferno", alpha=0.55, vmin=0, vmax=1, extent=extent, interpolation="bicubic"
    )

    top_classes = explanation.prediction.top
    bar_axes.barh(range(len(top_classes)), [choice.probability for choice in top_classes], 0.3, color=BLUE)
    for rank, choice in enumerate(top_classes):
        bar_axes.text(0, rank - 0.22, f"{format_label(choice.label, 40)}  {choice.probability:.1%}")
    if not top_classes:
        caption = format_prediction(explanation.task, explanation.prediction)
        bar_axes.text(0, 2, format_label(caption, 80), wrap=True)
    bar_axes.set(xlim=(0, 1), ylim=(4.5, -0.7))

    for axes, (layer_name, channels) in zip(activation_axes, grad_cam.activations.items()):
        axes.imshow(create_montage([_normalize_to_rgb(channel) for channel in channels], 4, tile_width=96))
        axes.set_title(f"Most active channels of {layer_name}", fontsize=10)
    for axes in figure.axes:
        axes.axis("off")
    return figure
