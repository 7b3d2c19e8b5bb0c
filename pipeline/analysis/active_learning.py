"""Ranking unlabelled images for labelling, by uncertainty and diversity."""

import functools

import numpy as np

from pipeline.common.vectors import normalize_rows

_PROJECTION_WIDTH = 256
_MIN_OOD_UNCERTAINTY = 0.5
_BASE_WEIGHT = 0.01
"""Orders images with zero uncertainty by diversity alone, which includes every image of a regression task."""


def project_features(features: np.ndarray) -> np.ndarray:
    """Return a random projection to (images, 256), which nearly preserves angles and bounds memory use."""
    return features @ _create_projection_matrix(features.shape[1])


@functools.lru_cache(maxsize=1)
def _create_projection_matrix(feature_count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((feature_count, _PROJECTION_WIDTH), np.float32)


def select_labelling_order(
    projections: np.ndarray, uncertainties: np.ndarray, is_ood: np.ndarray, count: int
) -> list[int]:
    """Return the indices of the first `count` images to label. Every prefix is a diverse batch too.

    Each step selects the image with the largest product of its uncertainty, in [0, 1], and its cosine distance from the
    nearest selected image. An out-of-distribution image has an uncertainty of at least 0.5.
    """
    weights = np.maximum(uncertainties, _MIN_OOD_UNCERTAINTY * is_ood) + _BASE_WEIGHT
    points = normalize_rows(projections - projections.mean(0))
    distances = np.full(len(points), 2.0)
    order = []
    for _ in range(min(count, len(points))):
        index = int(np.argmax(weights * distances))
        order.append(index)
        distances = np.minimum(distances, (1 - points @ points[index]).clip(0))
        distances[index] = -1
    return order
