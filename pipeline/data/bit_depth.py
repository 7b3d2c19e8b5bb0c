"""Scaling of samples that have more than 8 bits, and the choice of one scale for a whole dataset."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pipeline.common.errors import format_list
from pipeline.data.decode_errors import ImageDecodeError

_MAX_UINT16 = 2**16 - 1
_FLOAT_OVERSHOOT = 0.1  # resampling and calibration leave float samples slightly outside 0 to 1
_MAX_OUTLIER_FRACTION = 0.001
_MIN_FILES_FOR_OUTLIERS = 20


class ScaledSamples(NamedTuple):
    pixels: np.ndarray  # uint8
    used_bits: int  # 0 if the scale does not depend on `data.bit_depth`


def scale_samples(samples: np.ndarray, bit_depth: int | None) -> ScaledSamples:
    """Convert (height, width[, channels]) samples to uint8. With `bit_depth` None, the bits in use are the scale.

    Floats from 0 to 1 span black to white, and NaN is black. Whole numbers of any type are 16-bit samples.
    """
    if samples.dtype.kind == "f":
        samples = np.nan_to_num(samples.astype(np.float32), nan=0, posinf=0, neginf=0)
        outlier_count = np.count_nonzero(np.abs(samples - 0.5) > 0.5 + _FLOAT_OVERSHOOT)
        if outlier_count <= _MAX_OUTLIER_FRACTION * samples.size:
            return ScaledSamples(np.rint(samples.clip(0, 1) * 255).astype(np.uint8), 0)
    if samples.dtype != np.uint16:
        minimum = samples.min()
        maximum = samples.max()
        if minimum < 0 or maximum > _MAX_UINT16 or (samples.dtype.kind == "f" and np.any(samples % 1)):
            raise ImageDecodeError(
                "samples with no agreed brightness, which must be converted to floats from 0 to 1 or to unsigned "
                f"16-bit integers ({samples.dtype.name} from {minimum:g} to {maximum:g})"
            )
        samples = samples.astype(np.uint16)
    used_bits = _count_used_bits(samples)
    shift = (bit_depth or used_bits) - 8
    return ScaledSamples((samples >> shift).clip(0, 255).astype(np.uint8), used_bits)


def _count_used_bits(samples: np.ndarray) -> int:
    """Return the bit length of the brightest sample, ignoring hot pixels, rows and columns."""
    if min(samples.shape[:2]) >= 8:
        samples = np.minimum(samples[1:], samples[:-1])  # an erosion by 2 x 2 pixels
        samples = np.minimum(samples[:, 1:], samples[:, :-1])
    return max(8, int(samples.max()).bit_length())


def choose_bit_depth(used_bits_by_path: Mapping[str, int], setting: int | str) -> tuple[int | None, list[str]]:
    """Return the value for a `data.bit_depth` of `auto`, and notes. The value is None if there is nothing to choose.

    All 16-bit files get one scale, so that a darker image stays darker. The brightest 1% of files do not set it.
    """
    depth_by_path = {path: bits + bits % 2 for path, bits in used_bits_by_path.items() if bits}  # sensors' are even
    if not depth_by_path:
        return None, []
    depths = sorted(depth_by_path.values(), reverse=True)
    ignored_count = max(1, len(depths) // 100) if len(depths) >= _MIN_FILES_FOR_OUTLIERS else 0
    bit_depth = depths[ignored_count]
    if isinstance(setting, int):
        if bit_depth <= setting <= depths[0]:
            return None, []
        effect = "too dark" if bit_depth < setting else "cut off at white"
        return None, [
            f"The 16-bit files use {bit_depth} bits but data.bit_depth is {setting}, so they may be {effect}."
        ]
    notes = []
    if bit_depth < 16:
        notes.append(f"The 16-bit files use {bit_depth} bits, so {2**bit_depth - 1:,} is taken as white.")
    if clipped_paths := [path for path, depth in depth_by_path.items() if depth > bit_depth]:
        notes.append(
            f"Brighter samples are cut off at white in {format_list(clipped_paths, 3)}. "
            f"data.bit_depth={depths[0]} keeps them, and darkens all other files."
        )
    return bit_depth, notes
