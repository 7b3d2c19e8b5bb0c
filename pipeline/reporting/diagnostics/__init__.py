"""Diagnostic checks of a run's model, each with advice for the user. docs/tasks.md lists the verdicts."""

from collections.abc import Sequence
from typing import Any

from pipeline.data.groups import GroupSummary
from pipeline.reporting.diagnostics.anomalies import check_anomaly_model
from pipeline.reporting.diagnostics.data import check_corrections, check_groups, check_target_outliers
from pipeline.reporting.diagnostics.evidence import Evidence, collect_evidence
from pipeline.reporting.diagnostics.scores import (
    check_baseline,
    check_class_recall,
    check_requested_recalls,
    check_test_split,
)
from pipeline.reporting.diagnostics.training import (
    check_image_size,
    check_learning_curve,
    check_overfitting,
    check_stages,
)
from pipeline.reporting.metrics import Verdict
from pipeline.runs.state import RunState
from pipeline.tasks.scores import CurvePoint

__all__ = ["Evidence", "collect_evidence", "diagnose_run"]

_LEVELS = ("bad", "warning", "good")
_INFLATION_KINDS = {"groups_too_few_to_split", "test_labels_corrected"}
_PRAISE_KINDS = {"better_than_trivial", "recall"}
_MORE_DATA_KINDS = {
    *("class_never_found", "class_mostly_missed", "too_few_groups", "groups_too_few_to_split"),
    *("too_few_test_images", "test_differs", "recall_not_promised", "overfitting", "no_better_than_trivial"),
}


def diagnose_run(
    state: RunState,
    evidence: Evidence,
    learning_curve: Sequence[CurvePoint] | None = None,
    label_changes: Sequence[dict[str, Any]] = (),
    group_summary: GroupSummary | None = None,
) -> list[Verdict]:
    """Return the verdicts of metrics.json, most severe first."""
    baseline_verdict = check_baseline(evidence)
    verdicts = [baseline_verdict] if baseline_verdict else []
    verdicts += check_groups(evidence, group_summary)
    verdicts += check_anomaly_model(state, evidence)
    verdicts += check_class_recall(evidence)
    verdicts += check_requested_recalls(evidence.test)
    verdicts += check_test_split(evidence)
    verdicts += check_corrections(label_changes)
    verdicts += check_target_outliers(state)
    verdicts += check_stages(state)
    if not evidence.is_solved_head:
        verdicts += check_overfitting(state)

    kinds = {verdict["kind"] for verdict in verdicts}
    if kinds & _INFLATION_KINDS:
        _qualify_praise(verdicts)
    if baseline_verdict and all(verdict["level"] == "good" for verdict in verdicts):
        baseline_verdict["kind"] = "all_well"
        baseline_verdict["text"] += " No check found a problem."
    if not baseline_verdict or baseline_verdict["level"] != "bad":
        verdicts += check_image_size(state)
        is_fine_tuned = state.is_fine_tuned_at(state.best)
        verdicts += check_learning_curve(learning_curve or [], is_fine_tuned, bool(kinds & _MORE_DATA_KINDS))
    return sorted(verdicts, key=lambda verdict: _LEVELS.index(verdict["level"]))


def _qualify_praise(verdicts: list[Verdict]) -> None:
    """Downgrade, in place, each verdict that would praise a figure which another says may be inflated."""
    for verdict in verdicts:
        if verdict["kind"] in _PRAISE_KINDS:
            verdict["level"] = "warning"
            verdict["text"] = verdict["text"].replace("clearly beats", "seems to beat") + " That may be inflated."
