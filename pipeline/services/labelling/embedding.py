"""Features reduced to a few hundred principal components, so that a head is solved in milliseconds."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from pipeline.common.vectors import normalize_rows

COMPONENT_COUNT = 256
MAX_FIT_COUNT = 1024
"""The maximum count of images that a projection is fitted on."""
_DENSITY_NEIGHBOR_COUNT = 10


class Projection(NamedTuple):
    columns: slice
    mean: np.ndarray
    matrix: np.ndarray

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return float32 (images, components), with rows of length 1."""
        return normalize_rows((features[:, self.columns] - self.mean) @ self.matrix)


def fit_projections(features: np.ndarray, last_tap_width: int) -> list[Projection]:
    """Return a projection of all taps, which suits textures, and one of the last tap, which suits objects."""
    projections = [_fit_projection(features, slice(None))]
    if last_tap_width < features.shape[1]:
        projections.append(_fit_projection(features, slice(-last_tap_width, None)))
    return projections


def _fit_projection(features: np.ndarray, columns: slice) -> Projection:
    sample = features[:MAX_FIT_COUNT, columns]
    mean = sample.mean(0)
    variance = sample.var(0)
    deviation = np.sqrt(variance + (0.01 * variance.mean() or 1))
    standardized = (sample - mean) / deviation
    eigenvalues, eigenvectors = linalg.eigh(standardized @ standardized.T, driver="evd")
    component_count = np.clip((eigenvalues > 1e-5 * eigenvalues[-1]).sum(), 1, COMPONENT_COUNT)
    singular_values = np.sqrt(eigenvalues[-component_count:].clip(1e-12))
    components = standardized.T @ (eigenvectors[:, -component_count:] / singular_values)
    return Projection(columns, mean, (components / deviation[:, None]).astype(np.float32))


def compute_typicalities(points: np.ndarray) -> np.ndarray:
    """Return each image's rank, in (0, 1], by its mean similarity to its nearest neighbors in a sample of `points`."""
    similarities = points @ points[:MAX_FIT_COUNT].T
    np.fill_diagonal(similarities, -1)
    neighbor_count = min(_DENSITY_NEIGHBOR_COUNT, similarities.shape[1])
    densities = np.partition(similarities, -neighbor_count, axis=1)[:, -neighbor_count:].mean(1)
    return (densities.argsort().argsort() + 1) / len(points)


class Embedding(NamedTuple):
    """The first `len(group_ids)` images of a session, whose order is random."""

    point_sets: list[np.ndarray]
    """(images, components) under each projection."""
    typicalities: np.ndarray
    group_ids: np.ndarray
    """Equal for copies and for the frames of a burst."""
