"""Loading of image views. A view's pixels depend only on (seed, image content, view index)."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL

from pipeline.common.cache import Cache
from pipeline.common.errors import UserError
from pipeline.config import Config
from pipeline.data.augment import augment_image, get_source_config
from pipeline.data.decode import ImageDecodeError, compute_region_aspect, describe_preprocessing, load_pixels
from pipeline.data.manifest import Sample
from pipeline.data.scan import compute_digest

_DECODER_VERSION = f"{PIL.__version__} 2"  # raise the number when a file decodes to other pixels
PLAIN_VIEW = -1
"""The index of the view without augmentation."""


def get_view_key(sample: Sample, view: int) -> bytes:
    """Return the 16-byte cache key of one view of `sample`."""
    return bytes.fromhex(sample.digest)[:12] + view.to_bytes(4, "little", signed=True)


class ImageLoader:
    def __init__(self, root: Path, config: Config, cache: Cache) -> None:
        self.cache = cache
        self._root = root
        self._config = config
        self._source_config = get_source_config(config.data, config.augment)

    def get_cache_key(self, augmented: bool) -> list[Any]:
        """Return everything that determines the pixels, except the image and the view index."""
        config = self._config
        key: list[Any] = [describe_preprocessing(config.data), _DECODER_VERSION]
        if augmented:
            key += [config.augment.model_dump(exclude={"views"}), config.seed, cv2.__version__, np.__version__]
        return key

    def load_view(self, sample: Sample, view: int, cache_pixels: bool = False) -> np.ndarray:
        """Return uint8 (height, width, 3). With `cache_pixels`, the decoded pixels are stored in the cache."""
        decode_config = self._config.data if view == PLAIN_VIEW else self._source_config
        bucket = self.cache.get_bucket("pixels", describe_preprocessing(decode_config), _DECODER_VERSION)
        key = get_view_key(sample, PLAIN_VIEW)
        cached_bytes = bucket.get(key)
        if cached_bytes is not None:
            pixels = np.frombuffer(cached_bytes, np.uint8).reshape(*decode_config.shape, 3)
        else:
            try:
                pixels = load_pixels(read_verified_bytes(self._root, sample), decode_config)
            except ImageDecodeError as error:
                raise ImageDecodeError(f"{self._root / sample.path}: {error}") from None
            if cache_pixels:
                bucket.put(key, pixels.tobytes())
        if view == PLAIN_VIEW:
            return pixels
        rng = np.random.default_rng([self._config.seed, int(sample.digest, 16), view])
        aspect = compute_region_aspect(sample.aspect, self._config.data)
        return augment_image(pixels, aspect, self._config.data, self._config.augment, rng)


def read_verified_bytes(root: Path, sample: Sample) -> bytes:
    """Return the content of the sample's file. Raise `UserError` if it is unreadable or differs from the digest."""
    path = root / sample.path
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore it and repeat the command.") from None
    if compute_digest(content) != sample.digest:
        raise UserError(f"{path} has changed since the run began. Restore the original and repeat the command.")
    return content
