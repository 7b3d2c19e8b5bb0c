"""Partitions of a dataset, as arrays that give each image a group id from 0 in order of first appearance."""

from collections.abc import Hashable, Iterable

import numpy as np

from pipeline.data.duplicates import find_linked_sets


def encode_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return one id for each distinct key. Each occurrence of None or "" gets an id of its own."""
    id_by_key: dict[Hashable, int] = {}
    ids = [id_by_key.setdefault(object() if key in (None, "") else key, len(id_by_key)) for key in keys]
    return np.array(ids, np.int64)


def link_groups(group_ids: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the partition in which the two images of each of `pairs`, (pairs, 2), share a group."""
    group_pairs = group_ids[pairs]
    group_pairs = group_pairs[group_pairs[:, 0] != group_pairs[:, 1]]
    root_ids = np.arange(len(group_ids))
    for linked_ids in find_linked_sets(set(map(tuple, group_pairs.tolist()))):
        root_ids[linked_ids] = linked_ids[0]
    return encode_keys(root_ids[group_ids].tolist())


def merge_partitions(group_ids: np.ndarray, other_ids: np.ndarray) -> np.ndarray:
    """Return the finest partition that divides no group of either argument."""
    first_indices = np.unique(other_ids, return_index=True)[1]
    return link_groups(group_ids, np.column_stack([np.arange(len(other_ids)), first_indices[other_ids]]))


def count_groups(group_ids: np.ndarray) -> int:
    return int(group_ids.max(initial=-1)) + 1


def get_group_sizes(group_ids: np.ndarray) -> np.ndarray:
    """Return for each image the size of its group."""
    return np.bincount(group_ids)[group_ids]
