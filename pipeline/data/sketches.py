"""Random projections of thumbnails, and an approximate nearest-neighbor search over them in O(n log n) time."""

import hashlib
from collections.abc import Sequence

import numpy as np

from pipeline.common.vectors import iterate_forest_leaves
from pipeline.data.scan import THUMBNAIL_SIDE, ImageMetadata

_PROJECTION_COUNT = 32
SKETCH_WIDTH = 2 + _PROJECTION_COUNT
_CONTRAST_COLUMN = 0
_MAX_THUMBNAIL_DIFFERENCE = 0.12
"""The RMS difference between the thumbnails of two similar images, as a fraction of their contrast."""
_NEIGHBOR_COUNT = 8
_TREE_COUNT = 6
_MAX_LEAF_SIZE = 512
_BATCH_SIZE = 8192


def stack_thumbnails(images: Sequence[ImageMetadata]) -> np.ndarray:
    """Return uint8 (images, THUMBNAIL_SIDE**2, 3)."""
    return np.frombuffer(b"".join(image.thumbnail for image in images), np.uint8).reshape(-1, THUMBNAIL_SIDE**2, 3)


def compute_sketches(thumbnails: np.ndarray, margins: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Return float16 (images, SKETCH_WIDTH): each thumbnail's contrast, brightness and random projections.

    The Euclidean distance over all columns but the contrast estimates the RMS difference between two thumbnails.
    `margins` extends each image at its bottom and its right edge first, by these fractions of a side.
    """
    input_size = 3 * THUMBNAIL_SIDE**2
    entry_count = input_size * _PROJECTION_COUNT
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(b"sketch").digest(entry_count // 8), np.uint8))
    projection = (bits.reshape(input_size, _PROJECTION_COUNT) * np.float32(2) - 1) / np.float32(entry_count) ** 0.5
    if any(margins):
        resampling = np.kron(np.kron(*map(_build_margin_matrix, margins)), np.eye(3))
        projection = (resampling.T @ projection).astype(np.float32)
    sketches = np.zeros((len(thumbnails), SKETCH_WIDTH), np.float16)
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        pixels = thumbnails[start : start + _BATCH_SIZE]
        contrast = np.sqrt(np.ascontiguousarray(pixels.transpose(0, 2, 1)).var(2, dtype=np.float32).mean(1))
        vectors = pixels.reshape(len(pixels), -1).astype(np.float32)
        brightness = vectors.mean(1, keepdims=True)
        projected = (vectors - brightness) @ projection
        sketches[start : start + len(pixels)] = np.column_stack([contrast, brightness, projected])
    return sketches


def _build_margin_matrix(margin: float) -> np.ndarray:
    """Return the (output, input) matrix that resamples one axis of a thumbnail to include `margin` at its end."""
    from scipy.interpolate import CubicSpline

    centers = np.arange(THUMBNAIL_SIDE) + 0.5
    return CubicSpline(centers, np.eye(THUMBNAIL_SIDE), bc_type="natural")(centers * (1 + margin))


def find_similar_pairs(queries: np.ndarray, references: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return (query index, reference index) pairs of similar sketches, and their distances, from 0 to 1.

    Without `references`, the queries are compared with each other. A query has only its few nearest neighbors, so
    the result stays linear in size if all images are similar. They are searched in a random projection forest.
    """
    sketches = (queries if references is None else np.concatenate([queries, references])).astype(np.float32)
    first_reference = 0 if references is None else len(queries)
    results = [(np.zeros((0, 2), np.int64), np.zeros(0, np.float32))]
    for leaf in iterate_forest_leaves(sketches, _project_between_pivots, _MAX_LEAF_SIZE, _TREE_COUNT):
        query_indices = leaf[leaf < len(queries)]
        reference_indices = leaf[leaf >= first_reference]
        if len(query_indices) and len(reference_indices):
            results.append(_find_neighbors(sketches, query_indices, reference_indices))
    pairs, distances = map(np.concatenate, zip(*results))
    _, unique_indices = np.unique(pairs[:, 0] * len(sketches) + pairs[:, 1], return_index=True)
    return pairs[unique_indices] - [0, first_reference], distances[unique_indices]


def _project_between_pivots(sketches: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    return sketches @ (pivots[0] - pivots[1])


def _find_neighbors(
    sketches: np.ndarray, query_indices: np.ndarray, reference_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `find_similar_pairs` for one leaf, with indices into `sketches`."""
    origin = sketches[query_indices[0], 1:]  # avoids cancellation in float32
    queries = sketches[query_indices, 1:] - origin
    references = sketches[reference_indices, 1:] - origin
    squared_distances = np.square(queries).sum(1)[:, None] + np.square(references).sum(1) - 2 * queries @ references.T
    squared_distances[query_indices[:, None] == reference_indices] = np.inf
    query_radii = _MAX_THUMBNAIL_DIFFERENCE * sketches[query_indices, _CONTRAST_COLUMN]
    reference_radii = _MAX_THUMBNAIL_DIFFERENCE * sketches[reference_indices, _CONTRAST_COLUMN]
    near_rows = np.flatnonzero(squared_distances.min(1) < np.square(query_radii))
    neighbor_count = min(_NEIGHBOR_COUNT, len(references))
    columns = np.argpartition(squared_distances[near_rows], neighbor_count - 1)[:, :neighbor_count].ravel()
    rows = near_rows.repeat(neighbor_count)
    distances = np.sqrt(squared_distances[rows, columns].clip(0))
    radii = np.minimum(query_radii[rows], reference_radii[columns])
    is_similar = distances < radii
    pairs = np.column_stack([query_indices[rows], reference_indices[columns]])
    return pairs[is_similar], distances[is_similar] / radii[is_similar]
