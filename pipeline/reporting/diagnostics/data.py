"""Checks of a run's data: its groups, its corrections and its targets."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.common.errors import format_list
from pipeline.data.groups import GroupSummary
from pipeline.reporting.diagnostics.evidence import Evidence
from pipeline.reporting.formatting import format_count
from pipeline.reporting.metrics import Verdict, create_verdict
from pipeline.runs.state import RunState

_REDRAW_ADVICE = "For splits that keep each group whole, set data.predefined_splits=ignore in a new run."


def check_groups(evidence: Evidence, summary: GroupSummary | None) -> Iterator[Verdict]:
    """`summary` is None for a run of format 2 or earlier."""
    if evidence.inflated_test:
        yield _describe_shared_test_groups(evidence)
    elif summary and summary["divided_count"]:
        text = (
            f"The training and validation images share {format_count(summary['divided_count'], 'group')}, "
            "so the validation figures are inflated. No test image is affected."
        )
        yield create_verdict("splits_share_groups", "warning", text, _REDRAW_ADVICE)
    if not summary:
        return
    for caution in summary["cautions"]:
        yield create_verdict("groups_too_few_to_split", "warning", caution, "")
    if scarce_classes := summary["scarce_classes"]:
        class_list = format_list(f"{name!r} ({format_count(count, 'group')})" for name, count in scarce_classes.items())
        text = f"How it does on a new group of {class_list} cannot be known, however many images each group has."
        yield create_verdict("too_few_groups", "warning", text, "Add images of other subjects.")
    if summary["source"] == "inferred":
        advice = (
            "The figure to go by is for new groups. If these are not groups, declare the right ones with "
            "data.group_column or data.group_pattern, or set data.infer_groups=false."
        )
        yield create_verdict("groups_inferred", "good", summary["description"], advice)


def _describe_shared_test_groups(evidence: Evidence) -> Verdict:
    scores = evidence.inflated_test
    assert scores is not None
    text = (
        f"{scores['shared_group_images']:,} of the {format_count(scores['images'], 'test image')} are of groups that "
        f"the model learned from, so the test figure of {evidence.task.format_metric(scores['value'])} is inflated."
    )
    if not evidence.headline_scores:
        text += " How it does on a new group is not known."
    return create_verdict("splits_share_groups", "warning", text, _REDRAW_ADVICE)


def check_corrections(label_changes: Sequence[dict[str, Any]]) -> Iterator[Verdict]:
    changed_count = sum(change["split"] == "test" and change["old"] is not None for change in label_changes)
    if changed_count:
        text = f"Your corrections relabelled or excluded {format_count(changed_count, 'test image')}."
        advice = "If only the model's mistakes were checked, that inflates the test figures. Check the others too."
        yield create_verdict("test_labels_corrected", "warning", text, advice)


def check_target_outliers(state: RunState) -> Iterator[Verdict]:
    outliers = state.diagnosis.target_outliers if state.diagnosis else []
    if outliers:
        row_list = format_list((f"{path} ({value:.12g})" for path, value in outliers), 5)
        text = f"The {state.classes[0]} of {format_count(len(outliers), 'image')} is far from all others: {row_list}."
        yield create_verdict("target_outliers", "warning", text, "Check for a typing error or another unit.")
