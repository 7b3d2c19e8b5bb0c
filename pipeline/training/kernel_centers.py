"""The centers of a kernel head. Each is a mean over several images, so that a model file holds no image's features."""

import numpy as np

from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights

IMAGES_PER_CENTER = 8
_CENTER_NORM = 0.99  # distinguishes these centers from the single images of formats 1 and 2, whose norm is 1


def compute_mean_centers(rows: np.ndarray, center_count: int) -> np.ndarray:
    """Return float32 (center_count, width): the directions of seeded means over `rows`, which are (images, width).

    A mean takes at most half of the rows, because all centered rows but one sum to the negative of that one.
    """
    rng = np.random.default_rng(0)
    member_count = int(np.clip(len(rows) // 2, 2, IMAGES_PER_CENTER))
    centers = np.empty((center_count, rows.shape[1]), np.float32)
    for center in centers:
        center[:] = rows[rng.choice(len(rows), member_count, replace=False)].sum(0)
    centers *= _CENTER_NORM / np.linalg.norm(centers, axis=1, keepdims=True).clip(1e-12)
    return centers


def has_single_image_centers(weights: Weights) -> bool:
    """Return whether `weights` has a kernel head from before format 3, whose centers are single images' features."""
    if layer_names.KERNEL not in weights:
        return False
    centers, _ = weights[layer_names.KERNEL]
    return bool((np.linalg.norm(centers, axis=0) > (1 + _CENTER_NORM) / 2).any())
