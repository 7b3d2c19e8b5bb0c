"""One pass over all files before training, which yields each image's metadata or the reason it is unreadable."""

import hashlib
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image

from pipeline.common.cache import Bucket, Cache
from pipeline.common.errors import format_list
from pipeline.common.logging import track_progress
from pipeline.common.parallel import map_parallel, split_into_batches
from pipeline.data.decode import DecodedImage, ImageDecodeError, decode_for_scan
from pipeline.data.fingerprint import DETAIL_SIDE, EMPTY_FINGERPRINT, compute_fingerprint

THUMBNAIL_SIDE = 16
MAX_FILE_BYTES = 2**32
_RECORD = struct.Struct(f"<16sII{THUMBNAIL_SIDE**2 * 3}sBd{len(EMPTY_FINGERPRINT)}sI")  # the fields of ImageMetadata


class ImageMetadata(NamedTuple):
    digest: str
    width: int
    height: int
    thumbnail: bytes  # uint8 RGB, (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
    used_bits: int = 0  # how many bits of a 16-bit file's samples are in use
    capture_time: float | None = None  # EXIF, in seconds since 1970
    fingerprint: bytes = EMPTY_FINGERPRINT
    page_count: int = 1


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def scan_images(root: Path, paths: list[str], cache: Cache) -> list[ImageMetadata | str]:
    """Return, for each path relative to `root`, the metadata or the failure's reason. Metadata is stored in `cache`."""
    bucket = cache.get_bucket("scanned", _RECORD.format, PIL.__version__)
    root_directory = os.fspath(root.resolve())

    def scan_batch(batch_paths: Iterable[str]) -> list[ImageMetadata | str]:
        return [_scan_image(root_directory, path, bucket) for path in batch_paths]

    results: list[ImageMetadata | str] = []
    with track_progress("Checking images", len(paths)) as advance:
        for batch_results in map_parallel(scan_batch, split_into_batches(paths, 32)):
            results += batch_results
            advance(len(batch_results))
    return results


def _scan_image(root_directory: str, relative_path: str, bucket: Bucket) -> ImageMetadata | str:
    path = os.path.join(root_directory, relative_path)  # noqa: PTH118  (pathlib would double a cache hit's time)
    try:
        stat = os.stat(path)  # noqa: PTH116
        # ctime cannot be set back, so an edit that keeps the size and the mtime still changes the key.
        identity = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
        key = hashlib.sha256(identity.encode()).digest()[:16]
        record = bucket.get(key)
        if record is None:
            if stat.st_size == 0:
                return "an empty file"
            if stat.st_size > MAX_FILE_BYTES:
                return "over the limit of 4 GiB"
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                content = file.read()
            record = _pack_record(read_image_metadata(content))
            bucket.put(key, record)
    except UnicodeEncodeError:
        return "a file name that is not UTF-8"
    except OSError as error:
        return f"cannot be opened ({error.strerror})"
    except ImageDecodeError as error:
        return str(error)
    return _parse_record(record)


def read_image_metadata(content: bytes) -> ImageMetadata:
    """Decode a file's `content`. Raise `ImageDecodeError` if that fails."""
    decoded = decode_for_scan(content, 2 * DETAIL_SIDE)
    properties = decoded.properties
    thumbnail = _resize_to_square(decoded.image, decoded, THUMBNAIL_SIDE)
    luma = np.asarray(_resize_to_square(decoded.image.convert("F"), decoded, DETAIL_SIDE))
    return ImageMetadata(
        compute_digest(content),
        *decoded.upright_size,
        thumbnail=thumbnail.tobytes(),
        used_bits=decoded.used_bits,
        capture_time=decoded.capture_time,
        fingerprint=compute_fingerprint(luma, properties.size, properties.quantization_step, properties.encoding),
        page_count=properties.page_count,
    )


def _resize_to_square(image: Image.Image, decoded: DecodedImage, side: int) -> Image.Image:
    """Return `image` upright and without its partial edge pixels, so that copies of any size are aligned."""
    return decoded.apply_orientation(image.resize((side, side), Image.Resampling.BILINEAR, (0, 0, *decoded.extent)))


def _pack_record(metadata: ImageMetadata) -> bytes:
    capture_time = math.nan if metadata.capture_time is None else metadata.capture_time
    return _RECORD.pack(bytes.fromhex(metadata.digest), *metadata._replace(capture_time=capture_time)[1:])


def _parse_record(record: bytes) -> ImageMetadata:
    digest, width, height, thumbnail, used_bits, capture_time, *other_fields = _RECORD.unpack(record)
    capture_time = None if math.isnan(capture_time) else capture_time
    return ImageMetadata(digest.hex(), width, height, thumbnail, used_bits, capture_time, *other_fields)


def describe_ignored_pages(metadata_by_path: Mapping[str, ImageMetadata]) -> list[str]:
    """Return a note on the files that have more pages than the one that is decoded, if there are any."""
    names = [f"{path} ({item.page_count} pages)" for path, item in metadata_by_path.items() if item.page_count > 1]
    return [f"Only the first page is decoded of {format_list(names, 3)}."] if names else []
