"""Data quality checks, and their results as text."""

from collections import Counter, defaultdict
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from pipeline.common.errors import format_list
from pipeline.data.dataset import Dataset
from pipeline.data.duplicates import find_linked_sets
from pipeline.data.groups import GroupSummary
from pipeline.data.manifest import SPLIT_NAMES
from pipeline.data.readers.name_patterns import is_placeholder

_NO_LABEL = "(no label)"
_MIN_IMBALANCE_RATIO = 10


class TargetSummary(TypedDict):
    """The column name and the range of a numeric target, in its own units."""

    name: str
    least: float
    median: float
    most: float


class AuditReport(TypedDict):
    """The output of `stagefit inspect --json`, which a run also stores.

    Reports stored by older versions lack `reading`, `task`, `corrected` and `groups`.
    """

    layout: str
    reading: NotRequired[list[str]]
    """Sentences that state where the labels and the splits came from."""
    task: NotRequired[str]
    target: NotRequired[TargetSummary]
    """Present only for a numeric target."""
    images: int
    splits: dict[str, int]
    """Image count by split."""
    classes: dict[str, dict[str, int]]
    """Image count by class, then by split."""
    sizes: dict[str, list[int]]
    """The `smallest`, `median` and `largest` [width, height], in pixels."""
    left_out: list[dict[str, str]]
    """The `path` and `reason` of each excluded image."""
    corrected: NotRequired[list[dict[str, Any]]]
    """The fields of each `LabelChange`."""
    placeholder_labels: list[str]
    missing_from_split: dict[str, list[str]]
    """By split, the classes that have no image in it."""
    exact_duplicates: list[list[str]]
    near_duplicates: list[list[str]]
    duplicates_across_splits: list[list[str]]
    duplicates_across_classes: list[list[str]]
    groups_across_splits: list[str]
    """The names of the declared groups that the data's own splits divide."""
    groups: NotRequired[GroupSummary]


def audit_dataset(dataset: Dataset, group_summary: GroupSummary | None = None) -> AuditReport:
    """Return the statistics and the quality problems of a `dataset` whose splits are assigned."""
    samples = dataset.samples
    class_counts = _count_images_by_class(dataset)
    split_counts = Counter(sample.split for sample in samples)
    expects_every_class = dataset.choices["task"] != "anomaly"
    split_by_path = {sample.path: sample.split for sample in samples}
    digests = [sample.digest for sample in samples]
    duplicate_sets = find_linked_sets(dataset.get_near_duplicates(), digests)
    image_sizes = np.array([(metadata.width, metadata.height) for metadata in dataset.image_metadata] or [(0, 0)])
    splits_by_group = defaultdict(set)
    for sample in samples:
        splits_by_group[sample.group].add(sample.split)

    def get_paths(indices: list[int]) -> list[str]:
        return [samples[index].path for index in indices]

    def find_duplicates_differing_in(field_name: str) -> list[list[str]]:
        return [
            get_paths(indices)
            for indices in duplicate_sets
            if len({getattr(samples[index], field_name) for index in indices}) > 1
        ]

    report: AuditReport = {
        "layout": dataset.layout,
        "reading": dataset.notes,
        "task": dataset.choices["task"],
        "images": len(samples),
        "splits": {split: split_counts[split] for split in SPLIT_NAMES},
        "classes": class_counts,
        "sizes": {
            name: statistic(image_sizes, axis=0).astype(int).tolist()
            for name, statistic in (("smallest", np.min), ("median", np.median), ("largest", np.max))
        },
        "left_out": [{"path": entry.path, "reason": entry.reason} for entry in dataset.excluded],
        "corrected": [
            change._asdict() | {"split": split_by_path.get(change.path, change.split)}
            for change in dataset.label_changes
        ],
        "placeholder_labels": [label for label in class_counts if is_placeholder(label)],
        "missing_from_split": _find_missing_classes(class_counts, split_counts) if expects_every_class else {},
        "exact_duplicates": [get_paths(indices) for indices in find_linked_sets([], digests)],
        "near_duplicates": find_duplicates_differing_in("digest"),
        "duplicates_across_splits": find_duplicates_differing_in("split"),
        "duplicates_across_classes": find_duplicates_differing_in("label"),
        "groups_across_splits": sorted(group for group, splits in splits_by_group.items() if group and len(splits) > 1),
    }
    if group_summary:
        report["groups"] = group_summary
    if not dataset.target_name:
        return report
    # `target` follows `task` in the stored JSON.
    header = {"layout": report["layout"], "reading": report["reading"], "task": report["task"]}
    return cast(AuditReport, {**header, "target": _summarize_target(dataset), **report})


def _count_images_by_class(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Return image counts by class and split. Images without a class, as in regression, are counted by stratum."""
    task = dataset.task
    labels = [sample.label for sample in dataset.samples]
    splits = [sample.split for sample in dataset.samples]
    rows = list(Counter(zip(labels, task.get_strata(labels), splits)).items())
    if dataset.target_name:
        rows.sort(key=lambda row: float(row[0][0]))
    counts: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(SPLIT_NAMES, 0))
    for (label, stratum, split), count in rows:
        for name in task.split_label(label) or [stratum or _NO_LABEL]:
            if split in counts[name]:
                counts[name][split] += count
    return dict(counts) if dataset.target_name else dict(sorted(counts.items()))


def _find_missing_classes(class_counts: dict[str, dict[str, int]], split_counts: Counter[str]) -> dict[str, list[str]]:
    missing_by_split = {}
    for split in SPLIT_NAMES:
        names = [name for name, counts in class_counts.items() if not counts[split] and name != _NO_LABEL]
        if split_counts[split] and names:
            missing_by_split[split] = names
    return missing_by_split


def _summarize_target(dataset: Dataset) -> TargetSummary:
    values = [float(sample.label) for sample in dataset.samples]
    return {"name": dataset.target_name, "least": min(values), "median": float(np.median(values)), "most": max(values)}


def format_audit_summary(report: AuditReport) -> str:
    """Return one paragraph on the size, the labels and the layout of the dataset."""
    split_text = ", ".join(f"{count:,} {split}" for split, count in report["splits"].items())
    if target := report.get("target"):
        label_text = f"with {target['name']} from {target['least']:g} to {target['most']:g}"
    elif report.get("task") == "multi":
        label_text = f"with {len(report['classes'].keys() - {_NO_LABEL}):,} labels"
    else:
        label_text = f"in {len(report['classes']):,} classes"
    sentences = [f"{report['images']:,} images {label_text}: {split_text}."]
    sentences += report.get("reading") or [f"They are read from {report['layout']}."]
    if action_counts := Counter(map(_get_correction_action, report.get("corrected", ()))):
        action_text = ", ".join(f"{action} {count:,}" for action, count in sorted(action_counts.items()))
        sentences.append(f"Corrections {action_text}.")
    if (group_summary := report.get("groups")) and group_summary["source"] != "none":
        sentences.append(group_summary["description"])
    width, height = report["sizes"]["median"]
    sentences.append(f"Median size {width}x{height}.")
    return " ".join(sentences)


def _get_correction_action(change: dict[str, Any]) -> str:
    if change["old"] is None:
        return "add"
    return "exclude" if change["new"] is None else "relabel"


def _list_group_problems(report: AuditReport) -> list[str]:
    problems = []
    summary = report.get("groups")
    names = report["groups_across_splits"]
    if divided_count := summary["divided_count"] if summary else len(names):
        examples = f" ({format_list(names)})" if names else ""
        problems.append(
            f"The data's own splits divide {divided_count:,} of the groups{examples}, which inflates the scores. "
            "data.predefined_splits=ignore draws splits that keep each group whole."
        )
    if not summary:
        return problems
    if scarce_classes := summary["scarce_classes"]:
        counts = format_list([f"{name} ({count})" for name, count in scarce_classes.items()], 5)
        problems.append(
            f"Too few groups to know the score on a new group, however many images each has: {counts}. "
            "Add images of other subjects."
        )
    return problems + summary["cautions"]


def list_audit_problems(report: AuditReport) -> list[str]:
    """Return one sentence for each problem in `report`."""
    paths_by_reason = defaultdict(list)
    for entry in report["left_out"]:
        paths_by_reason[entry["reason"].partition(" (")[0]].append(entry["path"])
    problems = [
        f"Left out, {reason} ({len(paths):,}): {format_list(paths, 2)}" for reason, paths in paths_by_reason.items()
    ]
    if names := report["placeholder_labels"]:
        problems.append(
            f"These look like placeholders, not classes: {format_list(names)}. data.exclude leaves them out."
        )
    for split, names in report["missing_from_split"].items():
        problems.append(f"No {split} images for: {format_list(names, 5)}")
    for path_sets, title in (
        (report["exact_duplicates"], "Sets of identical files"),
        (report["near_duplicates"], "Sets of near duplicates"),
        (report["duplicates_across_splits"], "Sets of duplicates that cross splits and so inflate accuracy"),
        (report["duplicates_across_classes"], "Sets of near duplicates with different labels"),
    ):
        if path_sets:
            problems.append(f"{title} ({len(path_sets):,}), such as {' and '.join(path_sets[0][:2])}")
    problems += _list_group_problems(report)
    class_sizes = [(sum(counts.values()), name) for name, counts in report["classes"].items() if name != _NO_LABEL]
    if class_sizes and "target" not in report:
        min_count, smallest_class = min(class_sizes)
        max_count, largest_class = max(class_sizes)
        if max_count >= _MIN_IMBALANCE_RATIO * min_count:
            problems.append(
                f"Classes are unbalanced: {largest_class} has {max_count:,} images, {smallest_class} {min_count:,}. "
                "See loss.class_balanced."
            )
    return problems
