"""A bank of normal patches, and an image's distance from it, as in PatchCore (Roth et al., 2022).

A patch's distance is one less its cosine with the nearest patch of the bank.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.common.vectors import normalize_rows

_PROJECTION_WIDTH = 64
_MAX_CANDIDATE_COUNT = 16_384


class MemoryBank(NamedTuple):
    vectors: np.ndarray
    """(bank size, channels), of length 1."""
    group_ids: np.ndarray
    """For each vector, the group of the image that it came from."""

    def compute_distances(self, patches: np.ndarray, group_id: int) -> np.ndarray:
        """Return the distance of each of one image's (patches, channels), ignoring the vectors of its own group."""
        similarities = normalize_rows(patches) @ self.vectors.T
        is_other_group = self.group_ids != group_id
        return 1 - similarities.max(1, where=is_other_group, initial=0)


def build_memory_bank(images: Iterable[tuple[np.ndarray, int]], max_size: int) -> MemoryBank:
    """Return up to `max_size` patches that cover those of `images`, which are ((patches, channels), group id).

    Candidates are reduced whenever they pass a limit, so memory is bounded at any number of images.
    """
    parts: list[MemoryBank] = []
    for patches, group_id in images:
        if sum(len(part.vectors) for part in parts) >= max_size + _MAX_CANDIDATE_COUNT:
            parts = [_reduce_candidates(parts, max_size)]
        parts.append(MemoryBank(normalize_rows(patches), np.full(len(patches), group_id)))
    return _reduce_candidates(parts, max_size)


def _reduce_candidates(parts: list[MemoryBank], max_size: int) -> MemoryBank:
    vectors = np.concatenate([part.vectors for part in parts])
    group_ids = np.concatenate([part.group_ids for part in parts])
    indices = select_k_centers(vectors, max_size) if len(vectors) > max_size else slice(None)
    return MemoryBank(vectors[indices], group_ids[indices])


def select_k_centers(vectors: np.ndarray, count: int) -> np.ndarray:
    """Return `count` row indices, each the farthest from those before it in a seeded random projection."""
    projection = np.random.default_rng(0).standard_normal((vectors.shape[1], _PROJECTION_WIDTH), np.float32)
    points = vectors @ projection
    squared_norms = np.einsum("ij,ij->i", points, points)
    squared_distances = np.full(len(points), np.inf, np.float32)
    indices = np.zeros(count, np.int64)
    for position in range(1, count):
        index = indices[position - 1]
        # Not BLAS, whose threads would wait for each other at every step on a busy machine.
        to_latest = squared_norms + squared_norms[index] - 2 * np.einsum("ij,j->i", points, points[index])
        np.minimum(squared_distances, to_latest, out=squared_distances)
        squared_distances[index] = -np.inf
        indices[position] = squared_distances.argmax()
    return indices
