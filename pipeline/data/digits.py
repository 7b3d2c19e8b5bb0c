"""The demo's images: scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998)."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from pipeline.common.atomic import write_atomic

_CLASS_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write_digits(output_directory: Path) -> None:
    """Write the 1,797 images as one directory for each class. Existing files are not overwritten."""
    digits = load_digits()
    for index, (intensities, target) in enumerate(zip(digits.images, digits.target)):
        path = output_directory / _CLASS_NAMES[target] / f"{index:04}.png"
        if not path.exists():
            content = io.BytesIO()
            Image.fromarray((255 - intensities * 255 / 16).astype(np.uint8)).save(content, "PNG")
            write_atomic(path, content.getvalue())
