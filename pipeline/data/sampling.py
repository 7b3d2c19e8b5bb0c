"""Deterministic stratified sampling."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, zip_longest

import numpy as np

from pipeline.data.manifest import Sample
from pipeline.tasks import Task

_MIN_STRATUM_COUNT = 20


def select_stratified_indices(
    samples: Sequence[Sample], group_ids: np.ndarray, task: Task, max_count: int
) -> list[int]:
    """Return up to `max_count` indices, balanced over strata. If there are as many groups, each gives one first.

    Digest order keeps them stable as images are added.
    """
    order = sorted(range(len(samples)), key=lambda index: samples[index].digest)
    if len(samples) <= max_count:
        return order
    strata = task.get_strata([sample.label for sample in samples])
    if len(np.unique(group_ids)) >= max_count:
        counters: defaultdict[tuple[str, int], Iterator[int]] = defaultdict(count)
        rank_in_group = {index: next(counters[strata[index], group_ids[index]]) for index in order}
        order.sort(key=rank_in_group.__getitem__)
    indices_by_stratum = defaultdict(list)
    for index in order:
        indices_by_stratum[strata[index]].append(index)
    selected_strata: list[list[int]] = []
    for stratum_indices in indices_by_stratum.values():
        if len(selected_strata) < _MIN_STRATUM_COUNT or sum(map(len, selected_strata)) < max_count:
            selected_strata.append(stratum_indices)
    interleaved = [index for indices in zip_longest(*selected_strata) for index in indices if index is not None]
    return interleaved[:max_count]


def select_stratified_prefix(strata: Sequence[str], prefix_length: int, min_per_stratum: int) -> list[int]:
    """Return the first indices, and enough later ones to include a few of every stratum."""
    counts: Counter[str] = Counter()
    indices = []
    for index, stratum in enumerate(strata):
        counts[stratum] += 1
        if index < prefix_length or counts[stratum] <= min_per_stratum:
            indices.append(index)
    return indices


def shuffle_stratified(targets: np.ndarray) -> np.ndarray:
    """Return a seeded permutation of the row indices in which every prefix has the class proportions of `targets`."""
    rng = np.random.default_rng(0)
    shuffled = rng.permutation(len(targets))
    strata = targets.argmax(1)
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata)
    ranks = np.arange(len(targets)) - np.repeat(sizes.cumsum() - sizes, sizes)
    quantiles = (ranks + rng.random(len(ranks))) / np.repeat(sizes, sizes)
    return by_stratum[np.argsort(quantiles, kind="stable")]


def select_whole_groups(order: np.ndarray, group_ids: np.ndarray, min_row_count: int) -> np.ndarray:
    """Return the sorted row indices of the first groups in `order` that together have `min_row_count` rows."""
    unique_ids, first_indices, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    group_order = np.argsort(first_indices)
    group_count = np.searchsorted(sizes[group_order].cumsum(), min_row_count) + 1
    return np.sort(order[np.isin(group_ids[order], unique_ids[group_order[:group_count]])])
