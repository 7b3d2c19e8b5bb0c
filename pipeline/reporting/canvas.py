"""An antialiased Pillow drawing surface, with text in any script. Coordinates are in pixels of the result."""

import functools
import math
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Literal

from PIL import Image, ImageDraw, ImageFont

from pipeline.common.atomic import write_atomic
from pipeline.reporting.fonts import find_font, get_default_font
from pipeline.reporting.page import encode_image

type Point = tuple[float, float]
type Alignment = Literal["start", "center", "end"]

DEFAULT_FONT_SIZE = 13
_SUPERSAMPLING = 2
_ALIGNMENT_FRACTIONS = {"start": 0, "center": 0.5, "end": 1}


@functools.cache
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size * _SUPERSAMPLING)


def _split_by_font(text: str, size: int) -> list[tuple[ImageFont.FreeTypeFont, str]]:
    segments = groupby(text, lambda character: find_font(character) or get_default_font())
    return [(_load_font(font.path, size), "".join(characters)) for font, characters in segments]


def measure_text(text: str, size: int = DEFAULT_FONT_SIZE) -> float:
    """Return the width of `text`."""
    return sum(font.getlength(segment) for font, segment in _split_by_font(text, size)) / _SUPERSAMPLING


@functools.lru_cache(256)
def _render_text_mask(text: str, size: int) -> Image.Image:
    """Return a mask whose vertical middle is that of a lowercase letter."""
    pixel_size = size * _SUPERSAMPLING
    mask = Image.new("L", (math.ceil(measure_text(text, size) * _SUPERSAMPLING) + 1, 2 * pixel_size))
    x = 0.0
    for font, segment in _split_by_font(text, size):
        ImageDraw.Draw(mask).text((x, 1.35 * pixel_size), segment, 255, font, anchor="ls")
        x += font.getlength(segment)
    return mask


def _scale_points(points: Iterable[Point]) -> list[Point]:
    return [(x * _SUPERSAMPLING, y * _SUPERSAMPLING) for x, y in points]


class Canvas:
    """A color is any that Pillow parses. One with an alpha, such as "#2563a880", is blended."""

    def __init__(self, width: float, height: float) -> None:
        size = (math.ceil(width) * _SUPERSAMPLING, math.ceil(height) * _SUPERSAMPLING)
        self._image = Image.new("RGB", size, "white")
        self._draw = ImageDraw.Draw(self._image, "RGBA")

    def draw_line(self, points: Iterable[Point], color: str, width: float = 1) -> None:
        self._draw.line(_scale_points(points), color, round(width * _SUPERSAMPLING))

    def draw_circle(self, center: Point, radius: float, color: str) -> None:
        self._draw.circle(_scale_points([center])[0], radius * _SUPERSAMPLING, color)

    def draw_rectangle(self, top_left: Point, bottom_right: Point, color: str) -> None:
        self._draw.rectangle(_scale_points([top_left, bottom_right]), color)

    def draw_text(
        self,
        position: Point,
        text: str,
        alignment: Alignment = "start",
        size: int = DEFAULT_FONT_SIZE,
        color: str = "black",
        is_vertical: bool = False,
    ) -> None:
        """Draw `text`, centered on `position` across its direction. Vertical text reads upwards."""
        mask = _render_text_mask(text, size)
        x_fraction = _ALIGNMENT_FRACTIONS[alignment]
        y_fraction = 0.5
        if is_vertical:
            mask = mask.transpose(Image.Transpose.ROTATE_90)
            y_fraction = 1 - x_fraction
            x_fraction = 0.5
        ((x, y),) = _scale_points([position])
        self._image.paste(color, (round(x - x_fraction * mask.width), round(y - y_fraction * mask.height)), mask)

    def to_image(self) -> Image.Image:
        return self._image.reduce(_SUPERSAMPLING)


def save_plot(image: Image.Image, path: Path) -> Path:
    """Write `image` atomically as a PNG file, and return `path`."""
    write_atomic(path, encode_image(image, "png"))
    return path
