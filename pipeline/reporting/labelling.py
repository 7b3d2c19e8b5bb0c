"""The page of the labelling app, and its image previews."""

from pathlib import Path

import jinja2

from pipeline.config import DataConfig
from pipeline.data.corrections import EXCLUDE_LABEL
from pipeline.data.decode import decode_image
from pipeline.reporting.page import encode_image
from pipeline.tasks import LABEL_SEPARATOR


def render_labelling_page(run_name: str, task_name: str, description: str) -> str:
    page_data = {
        "task": "single" if task_name == "anomaly" else task_name,
        "labelSeparator": LABEL_SEPARATOR,
        "excludeLabel": EXCLUDE_LABEL,
    }
    environment = jinja2.Environment(loader=jinja2.PackageLoader("pipeline.reporting"), autoescape=True)
    template = environment.get_template("label.html")
    return template.render(title=f"Labelling {run_name}", description=description, page_data=page_data)


def encode_preview(path: Path, max_size: int, data_config: DataConfig) -> bytes:
    """Return a JPEG of at most `max_size` pixels a side, which any browser shows whatever the file's format is."""
    image, _ = decode_image(path, max_size, data_config.bit_depth)
    image.thumbnail((max_size, max_size))
    return encode_image(image, "jpeg")
