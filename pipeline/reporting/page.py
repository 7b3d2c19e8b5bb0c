"""Self-contained HTML pages: the templates escape every value, and images are embedded as data URLs."""

import base64
import html
import io
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from pipeline import __version__
from pipeline.common.atomic import write_atomic
from pipeline.common.errors import Argument, UserError, format_setting_value
from pipeline.common.parallel import map_parallel
from pipeline.config import DataConfig
from pipeline.data.decode import ImageDecodeError, decode_image
from pipeline.reporting import formatting

type ThumbnailAnnotator = Callable[[Path, Image.Image], Image.Image]

_GENERATOR_TAG = b'<meta name="generator" content="stagefit'
_HEADER_BYTES = 1000
_REPORT_NAME = "report.html"


def encode_image(image: Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def create_data_url(content: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def create_thumbnail_urls(
    paths: Iterable[Path], max_size: int, data_config: DataConfig, annotate: ThumbnailAnnotator | None = None
) -> dict[Path, str | None]:
    """Return a JPEG data URL, at most `max_size` pixels a side, for each path. It is None for an unreadable file."""

    def create_thumbnail_url(path: Path) -> str | None:
        try:
            image, _ = decode_image(path, max_size, data_config.bit_depth)
        except ImageDecodeError:
            return None
        image.thumbnail((max_size, max_size))
        if annotate:
            image = annotate(path, image)
        image.info.clear()  # pages are shared, so they must not carry an image's metadata
        return create_data_url(encode_image(image, "jpeg"), "jpeg")

    unique_paths = list(dict.fromkeys(paths))
    return dict(zip(unique_paths, map_parallel(create_thumbnail_url, unique_paths)))


def check_replaceable(output_path: Path, title: str | None = None) -> None:
    """Raise UserError if `output_path` exists and is not a page that stagefit wrote, or is a run's report.

    If `title` is set, only a page with that title may be replaced.
    """
    resolved_path = output_path.resolve()
    if resolved_path.name.casefold() == _REPORT_NAME and resolved_path.with_name("last.hdf5").exists():
        raise UserError(t"{output_path} is the report of a run. Give another {Argument('out')}.")
    if output_path.is_dir():
        example = Argument("out", output_path / "page.html")
        raise UserError(t"{output_path} is a directory. Expected a file path, such as {example}.")
    if output_path.exists():
        with output_path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if _GENERATOR_TAG not in header:
            raise UserError(t"{output_path} exists and is not a page of stagefit's. Give another {Argument('out')}.")
        if title and f"<title>{title} ·".encode() not in header:
            raise UserError(t"{output_path} exists and is another kind of page. Give another {Argument('out')}.")


def _escape_and_mark_commands(text: str) -> str:
    """Escape `text` as HTML, and turn each command in backticks into a <code> element."""
    return re.sub(r"`(stagefit [^`]*)`", r"<code>\1</code>", html.escape(text))


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template, and write it atomically to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        optimized=False,  # each template is rendered once, so constant folding only slows its compilation
    )
    environment.globals |= {"version": __version__, "formatting": formatting}
    environment.filters |= {
        "format_percent": formatting.format_percent,
        "format_number": formatting.format_number,
        "format_count": formatting.format_count,
        "format_integer": "{:,}".format,
        "format_setting": format_setting_value,
        "escape_and_mark_commands": _escape_and_mark_commands,
        "shell_quote": lambda word: shlex.quote(str(word)),
    }
    write_atomic(path, environment.get_template(template_name).render(**context))
