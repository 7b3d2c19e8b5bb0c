"""Detection of resized or recompressed copies of an image, in about linear time."""

from collections.abc import Hashable, Iterable

import numpy as np

from pipeline.data.fingerprint import compare_fingerprints, parse_fingerprints
from pipeline.data.scan import ImageMetadata
from pipeline.data.sketches import compute_sketches, find_similar_pairs, stack_thumbnails

_MIN_FIXED_SCENE_COUNT = 4
_BATCH_SIZE = 8192


def find_near_duplicates(images: list[ImageMetadata]) -> list[tuple[int, int]]:
    """Return the index pairs of files that differ but show the same image.

    Sketches of the thumbnails propose pairs, and fingerprints of the detail confirm them.
    """
    first_index_by_digest: dict[str, int] = {}
    for index, image in enumerate(images):
        first_index_by_digest.setdefault(image.digest, index)
    unique_indices = np.array([index for _, index in sorted(first_index_by_digest.items())], np.int64)
    unique_images = [images[index] for index in unique_indices.tolist()]
    fingerprints = parse_fingerprints([image.fingerprint for image in unique_images])
    pairs, _ = find_similar_pairs(compute_sketches(stack_thumbnails(unique_images)))
    is_copy = measure_detail_differences(pairs, fingerprints, fingerprints) < 1
    return sorted({(left, right) for left, right in np.sort(unique_indices[pairs[is_copy]]).tolist()})


def measure_detail_differences(
    pairs: np.ndarray, query_fingerprints: np.ndarray, reference_fingerprints: np.ndarray
) -> np.ndarray:
    """Return `compare_fingerprints` for each (query, reference) pair of `find_similar_pairs`. A copy is below 1."""
    is_fixed_scene = np.bincount(pairs[:, 0]) >= _MIN_FIXED_SCENE_COUNT
    differences = np.empty(len(pairs), np.float32)
    for start in range(0, len(pairs), _BATCH_SIZE):
        queries, references = pairs[start : start + _BATCH_SIZE].T
        differences[start : start + _BATCH_SIZE] = compare_fingerprints(
            query_fingerprints[queries], reference_fingerprints[references], is_fixed_scene[queries]
        )
    return differences


def find_linked_sets(pairs: Iterable[tuple[int, int]], *key_columns: Iterable[Hashable]) -> list[list[int]]:
    """Return the sorted sets of two or more indices linked by `pairs` or by an equal, non-empty key in any column."""
    edges = list(pairs)
    for keys in key_columns:
        first_index_by_key: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if key and first_index_by_key.setdefault(key, index) != index:
                edges.append((first_index_by_key[key], index))
    parents = {index: index for edge in edges for index in edge}

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for left, right in edges:
        parents[find_root(left)] = find_root(right)
    members_by_root: dict[int, list[int]] = {}
    for index in sorted(parents):
        members_by_root.setdefault(find_root(index), []).append(index)
    return list(members_by_root.values())


def find_connected_components(
    node_count: int, pairs: Iterable[tuple[int, int]], *key_columns: Iterable[Hashable]
) -> list[list[int]]:
    """Return the sets of `find_linked_sets`, plus a singleton for every other index below `node_count`."""
    linked_sets = find_linked_sets(pairs, *key_columns)
    linked_indices = {index for indices in linked_sets for index in indices}
    return sorted(linked_sets + [[index] for index in range(node_count) if index not in linked_indices])
