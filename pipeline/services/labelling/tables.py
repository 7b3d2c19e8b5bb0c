"""The tables of labels that training reads and the user downloads."""

import os
from typing import NamedTuple

import numpy as np

from pipeline.data.spreadsheet import format_csv
from pipeline.services.labelling.decisions import Decisions, get_labels, split_label
from pipeline.services.labelling.learner import MIN_CHECK_COUNT
from pipeline.services.labelling.project import Project

_MIN_TEST_SHARE = 0.04
_MAX_TEST_SHARE = 0.5


class LabelTable(NamedTuple):
    text: str
    has_groups: bool = False
    tests_on_checks: bool = False
    """Whether the spot checks are in its test split."""


def format_label_table(project: Project, decisions: Decisions, group_ids: np.ndarray | None) -> LabelTable:
    """Return every label, by absolute path. `group_ids` are those of the embedding."""
    labels = get_labels(decisions)
    samples = project.samples
    indices = sorted(labels, key=lambda index: samples[index].path)
    columns: dict[str, list[str] | list[float]] = {
        "path": [os.path.normpath(project.root / samples[index].path) for index in indices],
        "label": [_format_label_cell(labels[index], project) for index in indices],  # type: ignore[dict-item]
    }
    test_indices = _select_test_indices(project, decisions, group_ids)
    if test_indices or any(samples[index].split for index in indices):
        columns["split"] = [samples[index].split or ("test" if index in test_indices else "train") for index in indices]
    has_groups = any(samples[index].group for index in indices)
    if has_groups:
        columns["group"] = [samples[index].group or samples[index].path for index in indices]
    return LabelTable(format_csv(list(columns), zip(*columns.values())), has_groups, bool(test_indices))


def format_corrections_table(project: Project, decisions: Decisions) -> LabelTable:
    """Return the user's decisions alone, as a value for `data.corrections`."""
    rows = [(project.samples[index].path, decision.label) for index, decision in decisions.items() if decision.revision]
    return LabelTable(format_csv(["path", "label"], sorted(rows)))


def _format_label_cell(label: str, project: Project) -> str | float:
    return float(label) if project.task_name == "number" else label


def _select_test_indices(project: Project, decisions: Decisions, group_ids: np.ndarray | None) -> set[int]:
    """Return the spot checks and the rest of their groups, or nothing if they would be a poor test split.

    The other labels were chosen by doubt or accepted from suggestions, so a test on them is biased.
    """
    labels = get_labels(decisions)

    def get_group_id(index: int) -> int:
        return int(group_ids[index]) if group_ids is not None and index < len(group_ids) else index

    def list_classes(indices: set[int]) -> set[str]:
        return {name for index in indices for name in split_label(labels[index], project.task_name)}

    test_groups = {get_group_id(index) for index in labels if decisions[index].is_check}
    test_groups -= {get_group_id(index) for index in labels if project.samples[index].split in ("train", "val")}
    test_indices = {index for index in labels if get_group_id(index) in test_groups}
    untrained_classes = list_classes(test_indices) - list_classes(labels.keys() - test_indices)
    test_groups -= {get_group_id(index) for index in test_indices if list_classes({index}) & untrained_classes}
    test_indices = {index for index in test_indices if get_group_id(index) in test_groups}
    is_usable = (
        len(test_groups) >= MIN_CHECK_COUNT and _MIN_TEST_SHARE <= len(test_indices) / len(labels) <= _MAX_TEST_SHARE
    )
    return test_indices if is_usable else set()
