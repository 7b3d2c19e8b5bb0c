"""Links between images that are not independent, found from features alone. They need no labels and no metadata."""

import numpy as np

_NEIGHBOR_COUNT = 32
_MAX_DISTANCE_RATIO = 0.5
_BATCH_SIZE = 512


def find_burst_pairs(points: np.ndarray) -> list[tuple[int, int]]:
    """Return the index pairs of images that are much nearer to each other than to the rest.

    An image is linked to its neighbors up to the last step at which the cosine distance at least doubles. Both images
    of a pair must agree. So a burst of up to 31 frames is linked, and a class, whose distances grow smoothly, is not.
    """
    neighbor_count = min(_NEIGHBOR_COUNT, len(points) // 8)
    if neighbor_count < 2:
        return []
    links = set()
    for start in range(0, len(points), _BATCH_SIZE):
        distances = 1 - points[start : start + _BATCH_SIZE] @ points.T
        np.fill_diagonal(distances[:, start:], np.inf)
        neighbors = np.argpartition(distances, neighbor_count, axis=1)[:, :neighbor_count]
        neighbors = np.take_along_axis(neighbors, np.take_along_axis(distances, neighbors, 1).argsort(1), 1)
        sorted_distances = np.take_along_axis(distances, neighbors, 1).clip(1e-6)
        is_step = sorted_distances[:, :-1] < _MAX_DISTANCE_RATIO * sorted_distances[:, 1:]
        for row in np.flatnonzero(is_step.any(1)).tolist():
            linked_count = np.flatnonzero(is_step[row])[-1] + 1
            links |= {(start + row, neighbor) for neighbor in neighbors[row, :linked_count].tolist()}
    return sorted((left, right) for left, right in links if left < right and (right, left) in links)
