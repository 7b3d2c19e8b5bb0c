"""Download of public datasets from their publishers."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline import __version__
from pipeline.common.download_errors import describe_download_failure
from pipeline.common.errors import UserError, suggest_closest
from pipeline.common.logging import logger, track_progress
from pipeline.data.readers.archive import extract_archive


def _prepare_caltech101(extracted_directory: Path) -> Path:
    extract_archive(extracted_directory / "caltech-101/101_ObjectCategories.tar.gz", extracted_directory / "images")
    return extracted_directory / "images"


def _prepare_cifar10(extracted_directory: Path) -> Path:
    """Convert the binary version, since the Python version would have to be unpickled."""
    batch_directory = extracted_directory / "cifar-10-batches-bin"
    image_directory = extracted_directory / "images"
    classes = (batch_directory / "batches.meta.txt").read_text().split()
    for file in sorted(batch_directory.glob("*.bin")):
        split = "test" if file.stem == "test_batch" else "train"
        for index, record in enumerate(np.fromfile(file, np.uint8).reshape(-1, 1 + 3 * 32 * 32)):
            class_directory = image_directory / split / classes[record[0]]
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = record[1:].reshape(3, 32, 32).transpose(1, 2, 0)
            Image.fromarray(pixels).save(class_directory / f"{file.stem}_{index:05}.png")
    return image_directory


class DatasetSource(NamedTuple):
    url: str
    md5: str
    prepare: Callable[[Path], Path] | None = None
    """Converts the extracted archive, and returns the directory to keep."""


_CALTECH_URL = "https://data.caltech.edu/records"
SOURCES = {
    "food101": DatasetSource("https://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "85eeb15f3717b99a5da872d97d918f87"),
    "caltech101": DatasetSource(
        f"{_CALTECH_URL}/mzrjq-6wc02/files/caltech-101.zip", "3138e1922a9193bfa496528edbbc45d0", _prepare_caltech101
    ),
    "caltech256": DatasetSource(
        f"{_CALTECH_URL}/nyy15-4j048/files/256_ObjectCategories.tar", "67b4f42ca05d46448c6bb8ecd2220f6d"
    ),
    "cifar10": DatasetSource(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530", _prepare_cifar10
    ),
}


def download_dataset(name: str, output_directory: Path) -> Path:
    """Download, verify and extract a dataset into `output_directory`, which must be new or empty, and return it."""
    if name not in SOURCES:
        raise UserError(f"There is no data set {name!r}. {suggest_closest(name, SOURCES)}")
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} is not empty. Expected a new or empty directory.")
    source = SOURCES[name]
    parent = output_directory.absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=f".{name}") as temporary_directory:
        file = Path(temporary_directory, source.url.rpartition("/")[2])
        _download_file(source, file)
        logger.info(f"Unpacking {file.name}")
        extracted_directory = Path(temporary_directory, "extracted")
        extract_archive(file, extracted_directory)
        data_directory = source.prepare(extracted_directory) if source.prepare else extracted_directory
        output_directory.mkdir(exist_ok=True)
        for entry in data_directory.iterdir():
            shutil.move(entry, output_directory)
    return output_directory


def _download_file(source: DatasetSource, file: Path) -> None:
    request = urllib.request.Request(source.url, headers={"User-Agent": f"stagefit/{__version__}"})
    checksum = hashlib.md5(usedforsecurity=False)
    try:
        with (
            urllib.request.urlopen(request, timeout=60) as response,
            file.open("wb") as output,
            track_progress(f"Downloading {file.name}", int(response.headers.get("Content-Length", 0))) as advance,
        ):
            while block := response.read(2**20):
                output.write(block)
                checksum.update(block)
                advance(len(block))
            if response.length:  # `read` with a size does not report a short body
                raise http.client.IncompleteRead(b"", response.length)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Could not download {source.url}: {describe_download_failure(error)}") from None
    if checksum.hexdigest() != source.md5:
        raise UserError(
            f"{source.url} has the MD5 checksum {checksum.hexdigest()}, expected {source.md5}. "
            "The download was deleted. Try again."
        )
