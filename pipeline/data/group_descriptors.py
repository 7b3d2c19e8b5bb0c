"""Low-level image descriptors for group inference, computed from the scan's thumbnails.

They need no model, and they match two images of one object rather than two objects of one kind. Each is a vector of
integers with the norm `_NORM`, so a dot product is exact in float32 and does not depend on the number of threads.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.common.parallel import split_into_batches
from pipeline.data.scan import THUMBNAIL_SIDE

_NORM = 2048
_BATCH_SIZE = 4096
_FREQUENCY_COUNTS = (9, 5, 5)  # per axis, for the luminance and the two opponent color channels
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_OPPONENT_BASIS = (np.array([[1, 1, 1], [1, -1, 0], [1, 1, -2]]) / np.sqrt([[3], [2], [6]])).astype(np.float32)


def compute_structure_descriptors(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return float32 (images, 262): the low frequencies of each image's gradients, which exposure hardly changes.

    The mean is subtracted, which removes a fixed camera's background. A uniform image gets the zero vector.
    """
    features = _compute_in_batches(_compute_gradient_spectra, thumbnails)
    has_contrast = features.any(1)
    if has_contrast.any():
        features[has_contrast] -= features[has_contrast].mean(0, np.float64).astype(np.float32)
    return np.rint(_NORM * _normalize_rows(features))


def compute_color_descriptors(thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return float32 (images, 18): whitened color and texture statistics, which do not depend on the viewpoint."""
    features = _compute_in_batches(_compute_color_statistics, thumbnails).astype(np.float64)
    features -= features.mean(0)
    features /= features.std(0) + 1e-3
    variances, axes = np.linalg.eigh(features.T @ features / len(features))
    whitened = features @ (axes / np.sqrt(variances + 0.05)) @ axes.T
    return np.rint(_NORM * _normalize_rows(whitened)).astype(np.float32)


def compute_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the cosine distances (len(left), len(right)) between two arrays of descriptors."""
    distances = left @ right.T
    distances *= -1 / _NORM**2
    distances += 1
    return distances


def compute_paired_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the cosine distance between each row of `left` and the same row of `right`."""
    return 1 - np.einsum("ij,ij->i", left, right) / _NORM**2


def _compute_in_batches(function: Callable[[np.ndarray], np.ndarray], thumbnails: Sequence[bytes]) -> np.ndarray:
    """Apply `function` to float32 (channels, images, rows, columns) in the opponent color space."""
    results = []
    for batch in split_into_batches(thumbnails, _BATCH_SIZE):
        pixels = np.frombuffer(b"".join(batch), np.uint8).reshape(-1, 3).astype(np.float32)
        channels = (_OPPONENT_BASIS @ pixels.T).round(2)
        results.append(function(channels.reshape(3, len(batch), THUMBNAIL_SIDE, THUMBNAIL_SIDE)))
    return np.concatenate(results)


def _compute_gradient_spectra(channels: np.ndarray) -> np.ndarray:
    spectra = []
    for channel, frequency_count in zip(channels, _FREQUENCY_COUNTS):
        for axis in (1, 2):
            gradients = np.diff(channel, axis=axis)
            gradients = np.copysign(np.sqrt(np.abs(gradients)), gradients)  # so that no single edge dominates
            row_basis, column_basis = (_build_dct_basis(frequency_count, length) for length in gradients.shape[1:])
            spectra.append((row_basis @ gradients @ column_basis.T).reshape(len(channel), -1))
    return _normalize_rows(np.concatenate(spectra, axis=1))


def _build_dct_basis(frequency_count: int, length: int) -> np.ndarray:
    basis = np.cos(np.pi * np.arange(frequency_count)[:, None] * (np.arange(length) + 0.5) / length)
    return _normalize_rows(basis).astype(np.float32)


def _compute_color_statistics(channels: np.ndarray) -> np.ndarray:
    sorted_values = np.sort(channels.reshape(*channels.shape[:2], -1))
    quantiles = sorted_values[..., [int(quantile * THUMBNAIL_SIDE**2) for quantile in _QUANTILES]]
    mean_gradients = sum(np.abs(np.diff(channels, axis=axis)).mean((2, 3)) for axis in (2, 3))
    return np.column_stack([*quantiles, *np.log1p(mean_gradients)])


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)
