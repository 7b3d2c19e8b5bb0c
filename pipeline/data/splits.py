"""Seeded, stratified splits that depend on the images' content and not on their order."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.common.errors import UserError
from pipeline.config import Config, DataConfig
from pipeline.data.anomalies import hold_out_anomalies
from pipeline.data.dataset import Dataset, find_training_copies
from pipeline.data.groups import (
    GroupHistory,
    Grouping,
    GroupSummary,
    check_declared_groups,
    find_groups,
    summarize_groups,
)
from pipeline.data.manifest import SPLIT_NAMES, Sample
from pipeline.data.provenance import SplitProvenance
from pipeline.tasks import Task


class SplitResult(NamedTuple):
    dataset: Dataset
    group_ids: list[int]
    """For each sample, an id that it shares with its duplicates and with the rest of its group."""
    group_summary: GroupSummary


def split_dataset(
    dataset: Dataset,
    config: Config,
    seen: SplitProvenance | None = None,
    previous: SplitProvenance | None = None,
    history: GroupHistory | None = None,
) -> SplitResult:
    """Assign a split to every sample.

    `seen` holds the images that the initial weights have seen. None of them moves to a more strictly held-out split,
    whatever the data source says. `previous` holds splits to keep wherever the data source defines none. `history`
    holds the groups of the run that made the initial weights.
    """
    data_config = config.data
    link_near_duplicates = data_config.near_duplicates == "together"
    if data_config.train_per_class and data_config.val_per_class:
        samples = split_by_count(dataset.samples, data_config.train_per_class, data_config.val_per_class)
        dataset = replace(dataset, samples=samples)
    check_declared_groups(dataset, data_config)
    grouping = find_groups(dataset, data_config, history)
    group_ids = grouping.group_ids
    prior_splits = (previous or seen or SplitProvenance()).find_splits(dataset.image_metadata, link_near_duplicates)
    if seen:
        seen_splits = seen.find_splits(dataset.image_metadata, link_near_duplicates) if previous else prior_splits
        seen_splits = _add_absent_splits(seen_splits, grouping)
        leak_reasons = {
            index: f"in the data's {sample.split} split, but met by the starting weights"
            for index, (sample, seen_split) in enumerate(zip(dataset.samples, seen_splits))
            if _get_split_rank(seen_split) < _get_split_rank(sample.split or "train")
        }
        dataset = dataset.exclude_samples(leak_reasons)
        group_ids = _drop_indices(group_ids, leak_reasons)
        prior_splits = [min(pair, key=_get_split_rank) for pair in zip(prior_splits, seen_splits)]
        prior_splits = _drop_indices(prior_splits, leak_reasons)
    samples = list(dataset.samples)
    indices_by_group_id = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        indices_by_group_id[group_id].append(index)
    components = list(indices_by_group_id.values())
    task = dataset.task
    strata = task.get_strata([sample.label for sample in samples])
    # Copies are excluded after the assignment, so that data.training_copies moves no other image.
    copy_reasons, notes = find_training_copies(dataset, data_config)
    # A validation split that only repeats the test images counts as absent, so that a new one is drawn.
    for index in copy_reasons:
        if samples[index].split == "val":
            samples[index] = samples[index]._replace(split="test")
    assigned_samples = assign_splits(samples, strata, components, data_config, config.seed, prior_splits)
    drawn_components = [
        [index for index in component if samples[index].split in ("", "train")] for component in components
    ]
    _move_missing_classes_to_train(assigned_samples, drawn_components, task)
    if task.name == "anomaly":
        assigned_samples = hold_out_anomalies(assigned_samples)
    dataset = replace(dataset, samples=assigned_samples, notes=dataset.notes + notes).exclude_samples(copy_reasons)
    group_ids = _drop_indices(group_ids, copy_reasons)
    return SplitResult(dataset, group_ids, summarize_groups(dataset, group_ids, grouping))


def _drop_indices[T](values: Sequence[T], indices: Container[int]) -> list[T]:
    return [value for index, value in enumerate(values) if index not in indices]


def _add_absent_splits(seen_splits: list[str], grouping: Grouping) -> list[str]:
    """Return `seen_splits`, in which an image counts as seen wherever only removed members of its group were."""
    present_splits = set(zip(grouping.group_ids, seen_splits))
    result = []
    for seen_split, group_id in zip(seen_splits, grouping.group_ids):
        splits = [
            split for split in grouping.absent_splits.get(group_id, ()) if (group_id, split) not in present_splits
        ]
        result.append(min([seen_split, *splits], key=_get_split_rank))
    return result


def _move_missing_classes_to_train(samples: list[Sample], components: list[list[int]], task: Task) -> None:
    """For each class without a training image, move the smallest of `components` that has it to train, in place."""
    train_labels = {sample.label for sample in samples if sample.split == "train"}
    train_classes = {name for label in train_labels for name in task.split_label(label)}
    held_out_components = [
        component for component in components if component and samples[component[0]].split != "train"
    ]
    for component in sorted(held_out_components, key=lambda indices: (len(indices), samples[indices[0]].digest)):
        classes = {name for index in component for name in task.split_label(samples[index].label)}
        if not classes <= train_classes:
            train_classes |= classes
            for index in component:
                samples[index] = samples[index]._replace(split="train")


def _get_split_rank(split: str) -> int:
    """Return 0 for train, 1 for val, 2 for test and 3 for no split."""
    return (*SPLIT_NAMES, "").index(split)


def assign_splits(
    samples: list[Sample],
    strata: Sequence[str],
    components: list[list[int]],
    config: DataConfig,
    seed: int,
    prior_splits: Sequence[str],
) -> list[Sample]:
    """Keep the held-out splits that `samples` have, and draw the missing ones from the other samples.

    Each of `components` lists indices that must share a split. `prior_splits` has each sample's earlier split, or "".
    A component with several takes the first of train, val and test, so that no image inflates a held-out score.
    """
    existing_splits = {sample.split for sample in samples}
    fractions = {"val": config.val_fraction, "test": config.test_fraction}
    fractions = {split: fraction for split, fraction in fractions.items() if split not in existing_splits}
    splits = [sample.split if sample.split != "train" else "" for sample in samples]
    quotas = _compute_quotas(Counter(stratum for stratum, split in zip(strata, splits) if not split), fractions)
    assigned_counts: Counter[tuple[str, str]] = Counter()

    def get_sort_key(component: list[int]) -> tuple[bool, int, bytes]:
        is_new = not any(prior_splits[index] for index in component)
        digest = min(samples[index].digest for index in component)
        return is_new, -len(component), hashlib.sha256(f"{seed} {digest}".encode()).digest()

    def select_least_filled_split(indices: list[int]) -> str:
        stratum_counts = sorted(Counter(strata[index] for index in indices).items())
        return max(
            ("train", *fractions),
            key=lambda split: sum(
                _compute_deficit(quotas[stratum, split], assigned_counts[stratum, split], count)
                for stratum, count in stratum_counts
            ),
        )

    for component in sorted(components, key=get_sort_key):
        unassigned_indices = [index for index in component if not splits[index]]
        if prior_split := min((prior_splits[index] for index in unassigned_indices), key=_get_split_rank, default=""):
            split = prior_split if prior_split in fractions else "train"
        else:
            split = select_least_filled_split(unassigned_indices)
        for index in unassigned_indices:
            splits[index] = split
            assigned_counts[strata[index], split] += 1
    return [sample._replace(split=split) for sample, split in zip(samples, splits)]


def _compute_deficit(quota: int, assigned_count: int, sample_count: int) -> float:
    """Return the unfilled fraction of `quota`, weighted by `sample_count`."""
    return sample_count * (quota - assigned_count) / quota if quota else -1e9


def _compute_quotas(stratum_sizes: Counter[str], fractions: dict[str, float]) -> Counter[tuple[str, str]]:
    """Return image counts by (stratum, split). Rounding errors carry over between strata, so totals are exact."""
    quotas: Counter[tuple[str, str]] = Counter()
    offset = 0
    for stratum, size in sorted(stratum_sizes.items()):
        remaining_count = size
        for split, fraction in fractions.items():
            count = math.ceil(round((offset + size) * fraction, 6)) - math.ceil(round(offset * fraction, 6))
            quotas[stratum, split] = min(max(count, 1), remaining_count - 1) if fraction else 0
            remaining_count -= quotas[stratum, split]
        quotas[stratum, "train"] = remaining_count
        offset += size
    return quotas


def split_by_count(samples: list[Sample], train_count: int, val_count: int) -> list[Sample]:
    """Split each class in file name order: `train_count` images, then `val_count`, and the rest for the test split."""
    indices_by_label = defaultdict(list)
    for index, sample in sorted(enumerate(samples), key=lambda item: (item[1].path.rpartition("/")[2], item[1].path)):
        indices_by_label[sample.label].append(index)
    result = list(samples)
    for label, indices in indices_by_label.items():
        test_count = len(indices) - train_count - val_count
        if test_count < 0:
            raise UserError(
                f"The class {label!r} has {len(indices)} images, but data.train_per_class and data.val_per_class "
                f"require {train_count + val_count}. Lower them, or exclude the class."
            )
        splits = ["train"] * train_count + ["val"] * val_count + ["test"] * test_count
        for index, split in zip(indices, splits):
            result[index] = samples[index]._replace(split=split)
    return result
