"""Detection of bursts from content alone: clusters of similar images that are isolated from all others.

Single-linkage clusters are formed at a strict and at a loose threshold. A burst hardly grows between the two, whereas
a dense region of a continuous distribution merges with its surroundings.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.common.vectors import iterate_forest_leaves
from pipeline.data.group_descriptors import compute_distances
from pipeline.data.partitions import encode_keys, get_group_sizes, link_groups

_MAX_LEAF_SIZE = 2048
_TREE_COUNT = 4
_BACKGROUND_RANK = 40
_DISTANCE_FLOOR = 0.01  # the effect of noise and compression
_MAX_GROWTH = 2.5
_MIN_BURST_FRACTION = 0.2
_MIN_BURST_FRACTION_TO_ATTACH = 0.6
_MAX_ATTACHMENT_DISTANCE = 0.85  # relative


class _Thresholds(NamedTuple):
    certain: float
    """In data that has bursts, this links two images even if their cluster is not isolated."""
    strict: float
    loose: float


_RELATIVE_THRESHOLDS = _Thresholds(0.3, 0.4, 0.65)  # fractions of the distance to the neighbor at _BACKGROUND_RANK
_ABSOLUTE_THRESHOLDS = _Thresholds(0, 0.15, 0.4)  # for bursts that are longer than _BACKGROUND_RANK


def find_bursts(descriptors: np.ndarray, attach_fragments: bool) -> Iterator[np.ndarray]:
    """Yield up to two partitions into bursts: one at each image's local scale, and one for long, static scenes."""
    edges, distances, background_distances = _build_neighbor_graph(descriptors)
    relative_distances = (distances + _DISTANCE_FLOOR) / (background_distances[edges].min(1) + _DISTANCE_FLOOR)
    for weights, thresholds, min_size in (
        (relative_distances, _RELATIVE_THRESHOLDS, 2),
        (distances, _ABSOLUTE_THRESHOLDS, _get_background_rank(len(descriptors))),
    ):
        certain_ids = link_groups(np.arange(len(descriptors)), edges[weights < thresholds.certain])
        strict_ids = link_groups(certain_ids, edges[weights < thresholds.strict])
        loose_ids = link_groups(strict_ids, edges[weights < thresholds.loose])
        strict_sizes = get_group_sizes(strict_ids)
        is_core = (strict_sizes >= min_size) & (get_group_sizes(loose_ids) <= _MAX_GROWTH * strict_sizes)
        if is_core.mean() >= _MIN_BURST_FRACTION:
            is_in_burst = np.isin(loose_ids, loose_ids[is_core])
            burst_ids = encode_keys(np.where(is_in_burst, -1 - loose_ids, certain_ids).tolist())
            if attach_fragments and is_core.mean() >= _MIN_BURST_FRACTION_TO_ATTACH:
                burst_ids = _attach_fragments(burst_ids, edges, relative_distances)
            yield burst_ids


def _attach_fragments(burst_ids: np.ndarray, edges: np.ndarray, relative_distances: np.ndarray) -> np.ndarray:
    """Merge each cluster of at most half the typical size with its nearest one, unless that is an ordinary neighbor.

    Where most images are in bursts, a small cluster is more often the outlying frames of one than a scene of its own.
    """
    sizes = get_group_sizes(burst_ids)
    is_fragment = sizes <= np.median(sizes) / 2
    order = np.argsort(relative_distances, kind="stable")
    close_edges = edges[order[relative_distances[order] < _MAX_ATTACHMENT_DISTANCE]]
    directed_edges = np.stack([close_edges, close_edges[:, ::-1]], axis=1).reshape(-1, 2)
    source_ids, target_ids = burst_ids[directed_edges].T
    is_outgoing = is_fragment[directed_edges[:, 0]] & (source_ids != target_ids)
    nearest_indices = np.unique(source_ids[is_outgoing], return_index=True)[1]
    return link_groups(burst_ids, directed_edges[is_outgoing][nearest_indices])


def _get_background_rank(image_count: int) -> int:
    return min(_BACKGROUND_RANK, image_count // 4)


def _build_neighbor_graph(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges (edges, 2) of an approximate minimum spanning tree, their distances, and each image's distance
    to its neighbor at the background rank.

    Images are compared only within the leaves of random projection trees, so the time is linear in their number.
    """
    image_count = len(descriptors)
    background_rank = _get_background_rank(image_count)
    background_distances = np.full(image_count, np.inf, np.float32)
    edge_arrays = []
    distance_arrays = []
    for indices in iterate_forest_leaves(descriptors, _compare_pivot_distances, _MAX_LEAF_SIZE, _TREE_COUNT):
        distances = compute_distances(descriptors[indices], descriptors[indices])
        edges = _compute_spanning_tree(distances)
        edge_arrays.append(indices[edges])
        distance_arrays.append(distances[edges[:, 0], edges[:, 1]])
        distances.partition(background_rank)
        background_distances[indices] = np.minimum(background_distances[indices], distances[:, background_rank])
    return np.concatenate(edge_arrays), np.concatenate(distance_arrays), background_distances


def _compare_pivot_distances(descriptors: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    distances = compute_distances(descriptors, pivots)
    return distances[:, 0] - distances[:, 1]


def _compute_spanning_tree(distances: np.ndarray) -> np.ndarray:
    """Return the edges (nodes - 1, 2) of the minimum spanning tree of a dense distance matrix, by Prim's algorithm."""
    node_count = len(distances)
    is_outside = np.ones(node_count, bool)
    tree_distances = np.full(node_count, np.inf, np.float32)
    parents = np.zeros(node_count, np.int64)
    node = 0
    for _ in range(node_count - 1):
        is_outside[node] = False
        tree_distances[node] = np.inf
        is_closer = is_outside & (distances[node] < tree_distances)
        np.copyto(tree_distances, distances[node], where=is_closer)
        parents[is_closer] = node
        node = int(tree_distances.argmin())
    return np.column_stack([np.arange(node_count), parents])[1:]
