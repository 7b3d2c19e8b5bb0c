"""What the labelling page shows, as JSON for templates/label.js."""

from collections.abc import Collection, Iterable
from typing import Any, Literal

from pipeline.common.errors import format_list
from pipeline.data.corrections import EXCLUDE_LABEL
from pipeline.reporting.formatting import format_count
from pipeline.services.labelling.batches import CHECK_BATCH_SIZE, select_next_batch
from pipeline.services.labelling.decisions import count_classes, get_labels, split_label
from pipeline.services.labelling.learner import MIN_CHECK_COUNT
from pipeline.services.labelling.session import LabellingSession, SessionState
from pipeline.tasks import Calibration

type QueueName = Literal["next", "checks", "issues", "labelled"]

MAX_QUEUE_LENGTH = 200
_TOP_CLASS_COUNT = 5
_CHECK_DESCRIPTION = "Spot check: random photos with no suggestion, which measure the accuracy. Label each one."
_BATCH_INSTRUCTION = "Tap any that differ and label those first, then label the rest together."
_SINGLE_DESCRIPTION = "Label each photo."
_ISSUES_DESCRIPTION = "The model disagrees with these labels. The likeliest mistakes come first."


def describe_status(session: LabellingSession, state: SessionState, indices: Iterable[int]) -> dict[str, Any]:
    """Return the session's counts and estimates, and the decisions on the images at `indices`."""
    project = session.project
    labels = get_labels(state.decisions)
    class_counts = count_classes(state.decisions, project.task_name)
    values = [float(label) for label in labels.values()] if project.task_name == "number" else []
    training = session.finisher.get_status()
    return {
        "revision": state.revision,
        "modelRevision": state.analysis.revision,
        "canUndo": state.can_undo,
        "decisions": {
            project.samples[index].path: {"label": decision.label, "revision": decision.revision}
            for index in indices
            if (decision := state.decisions.get(index))
        },
        "classCounts": sorted(class_counts.items()),
        "valueRange": [min(values), max(values)] if values else [],
        "imageCount": len(project.samples),
        "analyzedCount": state.progress.image_count,
        "labelCount": len(labels),
        "issueCount": len(_list_issue_indices(state)),
        "estimate": _format_estimate(session, state),
        "trend": _format_trend(state),
        "warnings": _list_warnings(state, session),
        "training": {
            "state": training.state,
            "command": training.command,
            "log": training.log,
            "isOutdated": training.revision != state.revision,
            "testsOnChecks": training.tests_on_checks,
        },
    }


def _format_estimate(session: LabellingSession, state: SessionState) -> str:
    task_name = session.project.task_name
    estimate = state.analysis.estimate
    if estimate is None and len(session.reserved_indices) < MIN_CHECK_COUNT:
        return "No estimate: too few photos are unlabelled for spot checks. The report of a trained model has one."
    if estimate is None:
        return f"No estimate yet: it needs {MIN_CHECK_COUNT} spot checks of unrelated photos."
    source = f"from {format_count(estimate.image_count, 'spot check')}"
    if task_name == "number":
        return f"Mean error {estimate.value:.3g}, likely {estimate.low:.3g} to {estimate.high:.3g}, {source}."
    name = "Every label right on" if task_name == "multi" else "Accuracy"
    return f"{name} {estimate.value:.0%}, likely {estimate.low:.0%} to {estimate.high:.0%}, {source}."


def _format_trend(state: SessionState) -> str:
    trend = state.analysis.trend
    if trend is None:
        return ""
    advice = "More labels have stopped helping" if trend.has_plateaued else "The model is still learning"
    return f"{advice}: the last {trend.recent_count:,} labels changed {trend.changed_share:.0%} of its answers."


def _list_warnings(state: SessionState, session: LabellingSession) -> list[str]:
    warnings = []
    if state.error:
        warnings.append(f"Suggestions have stopped: {state.error}")
    if failures := state.progress.failures:
        names = (f"{session.project.samples[index].path} ({reason})" for index, reason in failures.items())
        warnings.append(f"Skipped {format_count(len(failures), 'file')}: {format_list(names)}.")
    if paths := state.unmatched_paths:
        warnings.append(
            f"{format_count(len(paths), 'label')} cannot be used until the same files are back: {format_list(paths)}."
        )
    return warnings


def _list_issue_indices(state: SessionState) -> list[int]:
    """The analysis may be older than the decisions."""
    return [
        index
        for index in state.analysis.issue_indices
        if index in state.decisions and state.decisions[index].revision <= state.analysis.revision
    ]


def create_queue(
    session: LabellingSession,
    state: SessionState,
    name: QueueName,
    skipped_indices: Collection[int] = (),
    class_name: str | None = None,
) -> dict[str, Any]:
    """Return the images of one tab. `class_name` restricts the labelled images to a class."""
    if name == "issues":
        indices = _list_issue_indices(state)
        return _describe_queue(session, state, indices, _ISSUES_DESCRIPTION if indices else "No label is in doubt.")
    if name == "labelled":
        indices = [
            index
            for index, decision in reversed(state.decisions.items())
            if class_name is None or class_name in split_label(decision.label, session.project.task_name)
        ]
        description = f"{format_count(len(indices), 'photo')}{f' of {class_name}' if class_name else ''}, newest first."
        if len(indices) > MAX_QUEUE_LENGTH:
            description += f" These are the first {MAX_QUEUE_LENGTH}."
        return _describe_queue(session, state, indices, description, shows_suggestions=False)

    unavailable_indices = state.decisions.keys() | state.progress.failures.keys()
    undecided_indices = [index for index in range(len(session.project.samples)) if index not in unavailable_indices]
    if name == "checks":
        indices = [index for index in undecided_indices if index in session.reserved_indices][:CHECK_BATCH_SIZE]
        return _describe_queue(session, state, indices, _CHECK_DESCRIPTION if indices else "No spot check is left.")
    # A spot check is never skipped, since a sample without its hard images would flatter the model.
    skipped_indices = set(skipped_indices) - session.reserved_indices
    offered_indices = [index for index in undecided_indices if index not in skipped_indices] or undecided_indices
    check_count = sum(decision.is_check for decision in state.decisions.values())
    batch = select_next_batch(state.analysis.ranking, offered_indices, session.reserved_indices, check_count)
    return describe_batch(session, state, batch.indices)


def describe_batch(session: LabellingSession, state: SessionState, indices: list[int]) -> dict[str, Any]:
    """Return a queue of images that are offered together, or that one undone decision had."""
    if not indices:
        return _describe_queue(session, state, [], "Every photo is decided.")
    if indices[0] in session.reserved_indices:
        return _describe_queue(session, state, indices, _CHECK_DESCRIPTION)
    if len(indices) == 1 or session.project.task_name in ("multi", "number"):
        return _describe_queue(session, state, indices, _SINGLE_DESCRIPTION)
    queue = _describe_queue(session, state, indices, "")
    suggestion, *other_suggestions = {item["suggestedLabel"] for item in queue["items"]}
    subject = "Similar photos" if suggestion is None or other_suggestions else f"These look like “{suggestion}”"
    return queue | {"isBatch": True, "description": f"{subject}. {_BATCH_INSTRUCTION}"}


def _describe_queue(
    session: LabellingSession, state: SessionState, indices: list[int], description: str, shows_suggestions: bool = True
) -> dict[str, Any]:
    indices = indices[:MAX_QUEUE_LENGTH]
    return {
        "description": description,
        "items": [_describe_item(session, state, index, shows_suggestions) for index in indices],
        "status": describe_status(session, state, indices),
    }


def _describe_item(
    session: LabellingSession, state: SessionState, index: int, shows_suggestion: bool
) -> dict[str, Any]:
    path = session.project.samples[index].path
    decision = state.decisions.get(index)
    is_excluded = decision is not None and decision.label == EXCLUDE_LABEL
    is_check = decision.is_check if decision else index in session.reserved_indices
    item: dict[str, Any] = {
        "index": index,
        "path": path,
        "displayName": path,
        "label": decision.label if decision and not is_excluded else None,
        "suggestedLabel": None,
        "confidenceText": "",
        "topClasses": [],
        "note": "Excluded." if is_excluded else "",
    }
    model = state.analysis.ranking.model if state.analysis.ranking else None
    if model and shows_suggestion and not is_check and index < len(model.outputs):
        thresholds = model.task.get_thresholds(Calibration(), {})
        prediction = model.task.predict(model.outputs[index], thresholds, Calibration(), _TOP_CLASS_COUNT)
        item["suggestedLabel"] = prediction.label
        item["topClasses"] = [choice.label for choice in prediction.top]
    return item
