"""Time the loading of 12-megapixel JPEG images, and draw a contact sheet of a directory of sample files.

python benchmarks/decoding.py [SAMPLES SHEET.png]
"""

import io
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from pipeline.config import DataConfig
from pipeline.data.decode import ImageDecodeError, load_pixels
from pipeline.data.pillow_settings import configure_pillow
from pipeline.data.readers.walk import list_images
from pipeline.reporting import image_grids
from pipeline.reporting.figures import save_figure

enlarged_pixels = np.asarray(Image.fromarray(load_sample_images().images[0]).resize((4032, 3024)))
noise = np.random.default_rng(0).normal(0, 4, (3024, 4032, 1))  # so that the file is as large as a camera's
jpeg_file = io.BytesIO()
Image.fromarray((enlarged_pixels + noise).clip(0, 255).astype(np.uint8)).save(jpeg_file, "JPEG", quality=90)
content = jpeg_file.getvalue()
configure_pillow()


def resize_with_pillow(size: int) -> None:
    Image.open(io.BytesIO(content)).resize((size, size))


def measure_milliseconds(function: Callable[[], object]) -> float:
    return 1000 * min(timeit.repeat(function, number=1, repeat=7))


for size in (96, 224):
    pillow_ms = measure_milliseconds(partial(resize_with_pillow, size))
    stagefit_ms = measure_milliseconds(partial(load_pixels, content, DataConfig(size=size)))
    print(
        f"{len(content) / 1e6:.1f} MB to {size} px: {stagefit_ms:.0f} ms, "
        f"against {pillow_ms:.0f} ms: {pillow_ms / stagefit_ms:.1f}x"
    )

if len(sys.argv) == 3:
    pixels_by_name = {}
    directory = Path(sys.argv[1])
    for name in list_images(directory):
        try:
            pixels_by_name[name] = load_pixels(directory / name, DataConfig(size=128))
        except ImageDecodeError as error:
            print(f"Refused {name}: {error}")
    save_figure(
        image_grids.plot_captioned_images(
            list(pixels_by_name.values()), [Path(name).name for name in pixels_by_name], 16
        ),
        Path(sys.argv[2]),
    )
    print(f"Decoded {len(pixels_by_name)}")
