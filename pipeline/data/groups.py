"""Groups: the images of one object, subject or clip, which every split and every fold must keep together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

import numpy as np

from pipeline.common.errors import Setting, UserError, format_list
from pipeline.config import Config, DataConfig
from pipeline.data.dataset import Dataset
from pipeline.data.group_candidates import list_candidates
from pipeline.data.group_inference import MIN_GROUPS_TO_ESTIMATE, InferenceResult, infer_groups
from pipeline.data.manifest import Sample
from pipeline.data.partitions import count_groups, encode_keys, link_groups, merge_partitions
from pipeline.data.scan import ImageMetadata

_EXAMPLE_COUNT = 5
_EXAMPLE_SIZE = 8

type GroupSource = Literal["none", "declared", "inferred"]


class GroupSummary(TypedDict):
    """The member `groups` of an audit report."""

    count: int
    """A set of copies counts as one group, and so does an image that has no group."""
    source: GroupSource
    description: str
    examples: list[list[str]]
    """Paths from a few groups."""
    divided_count: int
    """The number of groups that the data's own splits divide."""
    scarce_classes: dict[str, int]
    """The group count of each class that has too few groups for an estimate."""
    cautions: list[str]
    """Sentences on groupings that were found, but are too coarse to split by. Scores may be inflated."""


@dataclass(frozen=True)
class GroupHistory:
    """The images of the run that the initial weights come from. The fields are parallel."""

    samples: list[Sample] = field(default_factory=list)
    """Each has the split in which the weights saw it."""
    group_ids: list[int] = field(default_factory=list)
    absent_images: dict[str, ImageMetadata] = field(default_factory=dict)
    """By digest, the metadata of those that the current data lacks."""


@dataclass(frozen=True)
class Grouping:
    group_ids: list[int]
    """Parallel to the dataset's samples. Copies always share a group."""
    source: GroupSource
    reasons: list[str]
    unused_reasons: list[str]
    absent_splits: dict[int, set[str]]
    """By group id, the splits in which the initial weights saw members that the dataset lacks."""


def find_group_ids(dataset: Dataset, config: Config) -> list[int]:
    """Return for each sample an id that it shares with its copies and with its declared or inferred group."""
    return find_groups(dataset, config.data).group_ids


def find_groups(dataset: Dataset, config: DataConfig, history: GroupHistory | None = None) -> Grouping:
    """Return the declared groups or, if there are none, the inferred ones.

    The images of `history` that the dataset lacks take part, so that a new image joins the group of a removed one.
    """
    history = history or GroupHistory()
    absent_samples = [sample for sample in history.samples if sample.digest in history.absent_images]
    samples = dataset.samples + absent_samples
    copy_ids = encode_keys(sample.digest for sample in samples)
    if config.near_duplicates == "together":
        copy_ids = link_groups(copy_ids, np.array(dataset.get_near_duplicates(), np.int64).reshape(-1, 2))
    result = InferenceResult(copy_ids)
    source: GroupSource = "none"
    if any(sample.group for sample in dataset.samples):
        source = "declared"
        result.group_ids = merge_partitions(copy_ids, encode_keys(sample.group for sample in samples))
        result.reasons.append(_describe_declaration(config))
    elif config.infer_groups and dataset.samples:
        result = _infer_with_history(dataset, config, copy_ids, absent_samples, history)
        source = "inferred" if result.reasons else "none"
    group_ids = result.group_ids.tolist()
    absent_splits = defaultdict(set)
    for sample, group_id in zip(absent_samples, group_ids[len(dataset.samples) :]):
        absent_splits[group_id].add(sample.split)
    return Grouping(group_ids[: len(dataset.samples)], source, result.reasons, result.unused_reasons, absent_splits)


def _describe_declaration(config: DataConfig) -> str:
    if config.group_pattern:
        return f"the pattern {config.group_pattern} (data.group_pattern)"
    return f"the column {config.group_column!r} (data.group_column)"


def _infer_with_history(
    dataset: Dataset, config: DataConfig, copy_ids: np.ndarray, absent_samples: list[Sample], history: GroupHistory
) -> InferenceResult:
    """Return groups for `dataset.samples + absent_samples`, which divide none of the groups in `history`."""
    present_count = len(dataset.samples)
    labels = [sample.label for sample in dataset.samples]
    stratum_by_label = dict(zip(labels, dataset.task.get_strata(labels))) if len(set(labels)) > 1 else {}

    def infer_for(samples: list[Sample], images: list[ImageMetadata]) -> InferenceResult:
        class_ids = encode_keys((stratum_by_label.get(sample.label),) for sample in samples)
        capture_times = [image.capture_time for image in images]
        keys, sequences = list_candidates(samples, class_ids, dataset.attributes, capture_times)
        include_bursts = config.near_duplicates == "together"
        return infer_groups(images, class_ids, copy_ids[: len(samples)], keys, sequences, include_bursts)

    # The dataset is first tested alone, because many unrelated absent images would dilute its evidence.
    result = infer_for(dataset.samples, dataset.image_metadata)
    if not history.samples:
        return result
    samples = dataset.samples + absent_samples
    present_ids = encode_keys(result.group_ids.tolist() + [None] * len(absent_samples))
    id_by_digest = {sample.digest: group_id for sample, group_id in zip(history.samples, history.group_ids)}
    group_ids = merge_partitions(present_ids, encode_keys(id_by_digest.get(sample.digest) for sample in samples))
    if absent_samples:
        absent_images = [history.absent_images[sample.digest] for sample in absent_samples]
        group_ids = merge_partitions(group_ids, infer_for(samples, dataset.image_metadata + absent_images).group_ids)
    if count_groups(group_ids[:present_count]) < count_groups(result.group_ids):
        result.reasons.append("the groups of the earlier run")
    result.group_ids = group_ids
    return result


def check_declared_groups(dataset: Dataset, config: DataConfig) -> None:
    """Raise `UserError` if groups are declared and an image that could be drawn into any split has none.

    Images that corrections add are exempt, as no table lists them.
    """
    if not (config.group_column or config.group_pattern):
        return
    added_paths = {change.path for change in dataset.label_changes if change.old is None}
    paths = [
        sample.path
        for sample in dataset.samples
        if not sample.group and sample.split in ("", "train") and sample.path not in added_paths
    ]
    if not paths:
        return
    subject = f"{len(paths):,} of {len(dataset.samples):,} images, such as {format_list(paths, 2)}"
    if config.group_pattern:
        raise UserError(
            t"{Setting('data.group_pattern', config.group_pattern)} gives no group for {subject}. "
            t"Expected a pattern that matches every file name or, if it contains a slash, every path."
        )
    raise UserError(
        f"The column {config.group_column!r} (data.group_column) is blank for {subject}, so their groups could be "
        "divided between the splits. Expected a value in every row: unmerge and fill any merged cells, and give an "
        "image that is related to no other a value of its own."
    )


def summarize_groups(dataset: Dataset, group_ids: Sequence[int], grouping: Grouping) -> GroupSummary:
    """Describe `group_ids`, which are those of `grouping` for the samples that remain in the split `dataset`."""
    members_by_id: dict[int, list[Sample]] = defaultdict(list)
    for sample, group_id in zip(dataset.samples, group_ids, strict=True):
        members_by_id[group_id].append(sample)
    groups = list(members_by_id.values()) if grouping.source != "none" else []
    # Digests order the groups at random, so the examples are typical.
    examples = sorted((members for members in groups if len(members) > 1), key=lambda members: members[0].digest)
    return {
        "count": len(members_by_id),
        "source": grouping.source,
        "description": _describe_groups(grouping, [len(members) for members in groups]),
        "examples": [[sample.path for sample in members[:_EXAMPLE_SIZE]] for members in examples[:_EXAMPLE_COUNT]],
        "divided_count": sum(len({sample.split for sample in members}) > 1 for members in groups),
        "scarce_classes": _find_scarce_classes(dataset, groups),
        "cautions": [
            f"There seem to be groups, from {reason}, but too few to split by, so they are not used. "
            "If they are subjects or clips, the scores are inflated: add more of them, or declare them with "
            "data.group_pattern or data.group_column. If they are subclasses, the scores hold."
            for reason in grouping.unused_reasons[:1]
        ],
    }


def _describe_groups(grouping: Grouping, sizes: list[int]) -> str:
    if not sizes:
        return "No groups were declared or inferred."
    verb = "Declared" if grouping.source == "declared" else "Inferred"
    return f"{verb} {len(sizes):,} groups of up to {max(sizes):,} images, from {', and from '.join(grouping.reasons)}."


def _find_scarce_classes(dataset: Dataset, groups: list[list[Sample]]) -> dict[str, int]:
    if not groups:
        return {}
    if dataset.target_name:
        return {dataset.target_name: len(groups)} if len(groups) < MIN_GROUPS_TO_ESTIMATE else {}
    split_label = dataset.task.split_label
    group_counts = Counter(
        name for members in groups for name in {name for sample in members for name in split_label(sample.label)}
    )
    return {name: count for name, count in sorted(group_counts.items()) if count < MIN_GROUPS_TO_ESTIMATE}
