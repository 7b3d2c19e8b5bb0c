"""A compact fingerprint of an image's detail, which distinguishes a copy from another shot of the same scene.

It is a count sketch of the luma at 64 x 64 pixels: each of 256 buckets sums 16 scattered pixels with random signs. A
small defect changes a few buckets by its full contrast, whereas recompression changes all of them slightly. The sums
are stored modulo 128 gray levels, which keeps small differences and discards the large values that form the image.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence

import numpy as np

DETAIL_SIDE = 64
_BUCKET_COUNT = 256
_BUCKET_SIZE = DETAIL_SIDE**2 // _BUCKET_COUNT
_STEPS_PER_LEVEL = 2
FINGERPRINT_DTYPE = np.dtype(
    [("buckets", np.uint8, _BUCKET_COUNT), ("tolerance", "<f2"), ("resave_tolerance", "<f2"), ("encoding", "<u4")]
)
"""`tolerance` is the RMS error in gray levels that the file's size and compression explain, or 0 in an empty record.
`resave_tolerance` is the error of saving it again with the same `encoding`: a hash of size, format and quantization.
"""
EMPTY_FINGERPRINT = bytes(FINGERPRINT_DTYPE.itemsize)

_MIN_QUANTIZATION_STEP = 6  # JPEG at quality 75, which any file may have been through
_MAX_PEAK_RATIO = 4
_LOSSLESS_RESAVE_TOLERANCE = 0.02
_LOSSY_RESAVE_TOLERANCE = 0.3
_SAME_ENCODING_FACTOR = 0.85
_OTHER_ENCODING_FACTOR = 1.75  # allows for resizing without anti-aliasing
# Stored fingerprints depend on this order, so it must not come from a random generator that may change.
_PIXEL_ORDER = np.argsort(np.frombuffer(hashlib.shake_256(b"fingerprint").digest(8 * DETAIL_SIDE**2), "<u8"))


def compute_fingerprint(luma: np.ndarray, size: tuple[int, int], quantization_step: float, encoding: str) -> bytes:
    """Return one FINGERPRINT_DTYPE record for the float (DETAIL_SIDE, DETAIL_SIDE) `luma` of a file of `size`."""
    added, subtracted = luma.ravel()[_PIXEL_ORDER].reshape(2, -1, _BUCKET_COUNT).sum(1)
    buckets = np.rint((added - subtracted) * _STEPS_PER_LEVEL).astype(np.int64) % 256
    tolerance = _estimate_tolerance(luma, size, quantization_step)
    resave_tolerance = _LOSSY_RESAVE_TOLERANCE if quantization_step else _LOSSLESS_RESAVE_TOLERANCE
    encoding_hash = zlib.crc32(f"{size} {encoding}".encode())
    return np.array((buckets, tolerance, resave_tolerance, encoding_hash), FINGERPRINT_DTYPE).tobytes()


def _estimate_tolerance(luma: np.ndarray, size: tuple[int, int], quantization_step: float) -> float:
    """Return a bound on the RMS difference between `luma` and the luma of the file's original, in gray levels."""
    # Quantization adds white noise of step / sqrt(12), which downscaling averages.
    compression_scale = min(1, DETAIL_SIDE / math.sqrt(size[0] * size[1]))
    compression_error = 0.33 * max(quantization_step, _MIN_QUANTIZATION_STEP) * compression_scale
    # Resampling blurs, aliases or shifts edges by a part of one of the file's pixels.
    gradient = math.sqrt(np.square(luma[1:] - luma[:-1]).mean() + np.square(luma[:, 1:] - luma[:, :-1]).mean())
    pixel_size = DETAIL_SIDE / min(size)
    resampling_error = gradient * (0.02 + 0.2 * max(pixel_size, pixel_size**1.5))
    return math.hypot(0.3, compression_error, resampling_error)


def parse_fingerprints(records: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(records), FINGERPRINT_DTYPE)


def compare_fingerprints(left: np.ndarray, right: np.ndarray, is_fixed_scene: np.ndarray) -> np.ndarray:
    """Return for each pair of records their difference as a multiple of its tolerance. A copy is below 1.

    `is_fixed_scene` marks the pairs that are among many similar images, which are compared more strictly. Such shots
    may differ only by sensor noise, so two of one encoding are copies only if saving again explains their difference.
    """
    steps = (left["buckets"] - right["buckets"]).view(np.int8).astype(np.float32)
    differences = np.abs(steps) / (_STEPS_PER_LEVEL * math.sqrt(_BUCKET_SIZE))
    rms_differences = np.sqrt(np.square(differences).mean(1))
    is_same_encoding = left["encoding"] == right["encoding"]
    factors = np.select([is_same_encoding, is_fixed_scene], [_SAME_ENCODING_FACTOR, 1], _OTHER_ENCODING_FACTOR)
    tolerances = factors * np.maximum(left["tolerance"], right["tolerance"])
    rms_tolerances = np.where(is_same_encoding & is_fixed_scene, left["resave_tolerance"], tolerances)
    with np.errstate(divide="ignore", invalid="ignore"):  # empty records match nothing
        return np.maximum(rms_differences / rms_tolerances, differences.max(1) / (_MAX_PEAK_RATIO * tolerances))
