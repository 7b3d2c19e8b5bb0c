"""The choice of int8 for frozen layers. It depends on no timing, so a run is reproducible."""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.common.logging import logger
from pipeline.data.manifest import Sample
from pipeline.graph import hardware
from pipeline.inference.feature_store import FeatureExtractor

_MIN_MAC_COUNT = 3e11  # with fewer, the comparison with float32 costs as much as int8 saves
_MIN_COSINE = 0.98
_COMPARISON_IMAGE_COUNT = 8


def should_use_int8(
    setting: bool | str,
    create_extractor: Callable[[bool], FeatureExtractor],
    samples: Sequence[Sample],
    image_count: int,
) -> bool:
    """Resolve `setting`, the value of `speed.int8`, for a run of `image_count` images.

    `create_extractor(int8)` returns either form of the extractor. They are compared on a few of the training `samples`.
    """
    if setting != "auto":
        return bool(setting)
    if not hardware.has_int8_dot_product() or hardware.has_gpu():
        return False
    float_extractor = create_extractor(False)
    if image_count * float_extractor.mac_count < _MIN_MAC_COUNT:
        return False
    comparison_samples = sorted(samples, key=lambda sample: sample.digest)[:_COMPARISON_IMAGE_COUNT]
    float_features = float_extractor.compute_features(comparison_samples)
    int8_features = create_extractor(True).compute_features(comparison_samples)
    cosine = compute_mean_cosine(float_features, int8_features)
    is_accurate = cosine >= _MIN_COSINE
    if not is_accurate:
        logger.info(
            f"The frozen layers run in float32: their int8 features have a cosine similarity of {cosine:.3f} "
            f"with the float32 ones, below {_MIN_COSINE}."
        )
    return is_accurate


def compute_mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean cosine similarity of corresponding rows."""
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    norm_products = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.mean((first * second).sum(1) / (norm_products + 1e-30)))
