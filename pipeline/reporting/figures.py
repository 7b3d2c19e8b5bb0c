"""Shared code of the Matplotlib figures, which show images: literal labels in any script, and PNG output."""

import io
import warnings
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from pipeline.common.atomic import write_atomic
from pipeline.reporting.canvas import save_plot
from pipeline.reporting.fonts import find_font, format_drawable_text, get_default_font

BLUE = "#2563a8"
DPI = 110


def create_figure(width: float, height: float) -> Figure:
    """`width` and `height` are in inches."""
    return Figure((width, height), dpi=DPI, layout="constrained")


def format_label(text: str, max_length: int = 32) -> str:
    """Shorten and escape `text`, so that Matplotlib draws it literally."""
    return format_drawable_text(text, max_length).replace("$", r"\$")


def save_figure(figure: Figure | Image.Image, path: Path) -> Path:
    """Write a Matplotlib figure or a plot atomically as a PNG file, and return `path`."""
    if isinstance(figure, Image.Image):
        return save_plot(figure, path)
    _set_fallback_fonts(figure)
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context({"text.usetex": False}):
        figure.savefig(buffer, format="png")
    write_atomic(path, buffer.getvalue())
    return path


def _set_fallback_fonts(figure: Figure) -> None:
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    fonts = {find_font(character) for text in texts for character in text.get_text()}
    default_font = get_default_font()
    fallback_families = sorted(font.family for font in fonts if font and font != default_font)
    for text in texts:
        text.set_fontfamily([default_font.family, *fallback_families])
