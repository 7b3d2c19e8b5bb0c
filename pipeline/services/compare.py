"""Rank runs by their validation metrics."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.common.errors import Argument, UserError, format_list, format_setting_value, suggest_closest
from pipeline.reporting.formatting import format_metric, format_sample_size
from pipeline.reporting.headline import list_estimates
from pipeline.reporting.page import check_replaceable
from pipeline.reporting.run_comparison import (
    HEADLINE_COLUMN,
    PAGE_TITLE,
    Conclusion,
    RunComparison,
    write_comparison_page,
)
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import RunState, rank_runs
from pipeline.tasks.intervals import Z_95, count_distinct_groups, count_effective_groups

_MAX_LISTED_DIFFERENCES = 4
_MONITOR_DESCRIPTIONS = {"val_loss": "lowest validation loss", "val_accuracy": "highest validation accuracy"}


class RunAccuracy(NamedTuple):
    name: str
    accuracy: float
    image_count: int
    group_count: int
    effective_count: float
    """The size of an independent sample that is as informative, if all images of a group agree."""


def compare_runs(paths: list[Path], sort_column: str | None, output_path: Path) -> RunComparison:
    """Compare the runs at or directly under `paths`, and write the page to `output_path`.

    The rows have the best run first, unless `sort_column` is set.
    """
    check_replaceable(output_path, PAGE_TITLE)
    directories = _find_run_directories(paths)
    unranked = [(name, directory.read_trained_checkpoint()) for name, directory in directories.items()]
    order, monitor = rank_runs([checkpoint.state for _, checkpoint in unranked])
    checkpoints = dict(unranked[index] for index in order)
    states = {name: checkpoint.state for name, checkpoint in checkpoints.items()}

    differing_keys = _find_differing_settings(list(states.values()))
    rows = [_create_row(name, state, directories[name], differing_keys) for name, state in states.items()]
    columns = [column for column in rows[0] if column != "notes" or any(row["notes"] for row in rows)]
    if sort_column is not None:
        if sort_column == HEADLINE_COLUMN:
            raise UserError(
                t"{Argument('sort', sort_column)} would rank the runs by test figures, which spoils them. "
                t"Expected another column, such as val_accuracy."
            )
        if sort_column not in columns:
            raise UserError(t"{Argument('sort', sort_column)} is not a column. {suggest_closest(sort_column, columns)}")
        rows = _sort_rows(rows, sort_column)

    comparison = RunComparison(columns, rows, _list_conclusions(checkpoints, monitor), output_path)
    report_paths = {name: directory.path / "report.html" for name, directory in directories.items()}
    write_comparison_page(comparison, states, report_paths)
    return comparison


def _find_run_directories(paths: list[Path]) -> dict[str, RunDirectory]:
    """Return the runs by directory name, or by path if the names are not unique."""
    run_paths = []
    for path in paths:
        children = []
        if not (path / "last.hdf5").exists():
            children = sorted(file.parent for file in path.glob("*/last.hdf5"))
        run_paths += [child for child in children if (child / "best.hdf5").exists()] or [path]
    names = [path.resolve().name for path in run_paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in run_paths]
    return {name: RunDirectory(path) for name, path in zip(names, run_paths)}


def _find_differing_settings(states: list[RunState]) -> list[str]:
    first, *others = (state.resolve_config().flatten() for state in states)
    return [key for key in first if key != "notes" and any(other[key] != first[key] for other in others)]


def _create_row(name: str, state: RunState, directory: RunDirectory, setting_keys: list[str]) -> dict[str, Any]:
    assert state.best is not None
    settings = state.resolve_config().flatten()
    return {
        "run": name,
        HEADLINE_COLUMN: _format_headline(directory, state),
        "val_accuracy": state.best.val_accuracy,
        "val_loss": state.best.val_loss,
        "best_stage": state.best.stage,
        "epochs": len(state.log),
        "seconds": round(sum(record.seconds for record in state.log)),
        "model_mb": directory.best_path.stat().st_size / 1e6 if directory.best_path.exists() else None,
        **{key: settings[key] for key in setting_keys},
        "notes": state.config.notes or "",
    }


def _format_headline(directory: RunDirectory, state: RunState) -> str:
    """Return the figure that the run's summary and report lead with, or "-" if the run has not been evaluated."""
    try:
        metrics = json.loads((directory.path / "metrics.json").read_bytes())
    except FileNotFoundError, ValueError:
        return "-"
    estimates = list_estimates(metrics) if metrics.get("commit") == state.commit else []
    if not estimates:
        return "-"
    estimate = estimates[0]
    return f"{format_metric(estimate.scores['value'], estimate.scores)} ({estimate.title.lower()})"


def _sort_rows(rows: list[dict[str, Any]], column: str) -> list[dict[str, Any]]:
    if all(isinstance(row[column], int | float) for row in rows):
        return sorted(rows, key=lambda row: row[column], reverse=column == "val_accuracy")
    return sorted(rows, key=lambda row: format_setting_value(row[column]))


def _list_conclusions(checkpoints: dict[str, Checkpoint], monitor: str) -> list[Conclusion]:
    """`checkpoints` has the best run first."""
    if len(checkpoints) == 1:
        return [Conclusion("neutral", "There is only one run. Give several, or a directory of them.")]
    task, *other_tasks = (checkpoint.state.task for checkpoint in checkpoints.values())
    if any((other.name, other.classes) != (task.name, task.classes) for other in other_tasks):
        text = "These runs have different classes or targets, so their figures cannot say which is best."
        return [Conclusion("bad", text)]
    validation_sets = {
        name: [(sample.digest, sample.label) for sample in checkpoint.samples if sample.split == "val"]
        for name, checkpoint in checkpoints.items()
    }
    best, *others = (_get_run_accuracy(name, checkpoint) for name, checkpoint in checkpoints.items())
    text = f"The best run is {best.name}: it has the {_MONITOR_DESCRIPTIONS[monitor]} ({monitor})."
    conclusions = [Conclusion("neutral", text), *assess_significance(best, others)]
    runner_up_name = others[0].name
    difference_text = _describe_differences(checkpoints[best.name].state, checkpoints[runner_up_name].state)
    conclusions.append(Conclusion("neutral", f"Against the next best, {runner_up_name}, it has {difference_text}."))
    if leaky_names := [name for name, checkpoint in checkpoints.items() if _has_shared_validation_groups(checkpoint)]:
        text = (
            f"In {format_list(leaky_names)}, validation images share groups with training images, so the validation "
            "figures are inflated and favour a model that memorizes."
        )
        conclusions = [conclusion for conclusion in conclusions if conclusion.level != "good"]
        conclusions.append(Conclusion("warning", text))
    if len(set(map(frozenset, validation_sets.values()))) > 1:
        text = "These runs were validated on different images or labels, so their figures do not compare exactly."
        conclusions.append(Conclusion("warning", text))
    if task.accuracy_name != "accuracy":
        conclusions.append(Conclusion("neutral", f"In these runs, val_accuracy is the {task.accuracy_name}."))
    text = f"Choose by {monitor}. The {HEADLINE_COLUMN} says how good a run is, and choosing by it would inflate it."
    return [*conclusions, Conclusion("neutral", text)]


def _list_group_ids(checkpoint: Checkpoint, split: str) -> list[int]:
    return [group_id for sample, group_id in zip(checkpoint.samples, checkpoint.group_ids) if sample.split == split]


def _has_shared_validation_groups(checkpoint: Checkpoint) -> bool:
    return not set(_list_group_ids(checkpoint, "val")).isdisjoint(_list_group_ids(checkpoint, "train"))


def _get_run_accuracy(name: str, checkpoint: Checkpoint) -> RunAccuracy:
    assert checkpoint.state.best is not None
    group_ids = _list_group_ids(checkpoint, "val")
    return RunAccuracy(
        name=name,
        accuracy=checkpoint.state.best.val_accuracy,
        image_count=len(group_ids),
        group_count=count_distinct_groups(group_ids),
        effective_count=count_effective_groups(group_ids),
    )


def _describe_differences(state: RunState, other_state: RunState) -> str:
    """Return the settings of `state` that differ. Those that the user set come before those that a rule chose."""
    settings = state.resolve_config().flatten()
    other_settings = other_state.resolve_config().flatten()
    chosen_keys = state.get_choices().keys() & other_state.get_choices().keys()
    keys = sorted(_find_differing_settings([state, other_state]), key=lambda key: key in chosen_keys)
    differences = [
        f"{key}={format_setting_value(settings[key])} (not {format_setting_value(other_settings[key])})" for key in keys
    ]
    return format_list(differences, _MAX_LISTED_DIFFERENCES) if differences else "the same settings"


def assess_significance(best: RunAccuracy, others: list[RunAccuracy]) -> list[Conclusion]:
    """State whether the accuracy of `best` differs from that of each other run at the 95% level."""
    conclusions = []
    if better_names := [other.name for other in others if _compute_relative_difference(best, other) < -1]:
        text = f"By val_accuracy, {format_list(better_names)} would be clearly ahead of it."
        conclusions.append(Conclusion("warning", text))
    if tied_runs := [other for other in others if abs(_compute_relative_difference(best, other)) <= 1]:
        runner_up, *other_tied_runs = tied_runs
        difference = round(abs(best.accuracy - runner_up.accuracy) * best.image_count)
        sample_text = format_sample_size({"images": best.image_count, "groups": best.group_count})
        text = (
            f"The difference is too small to decide: its accuracy differs from that of {runner_up.name} "
            f"by {difference:,} of {sample_text}."
        )
        if other_tied_runs:
            text += f" The same holds for {format_list(run.name for run in other_tied_runs)}."
        conclusions.append(Conclusion("warning", text))
    if not conclusions:
        sample_text = format_sample_size({"images": best.image_count, "groups": best.group_count}, "validation image")
        text = f"Its lead in accuracy, on {sample_text}, is too large to be chance."
        conclusions.append(Conclusion("good", text))
    return conclusions


def _compute_relative_difference(best: RunAccuracy, other: RunAccuracy) -> float:
    """Return the difference in accuracy as a multiple of its 95% margin of error."""
    return (best.accuracy - other.accuracy) / (Z_95 * math.sqrt(_estimate_variance(best) + _estimate_variance(other)))


def _estimate_variance(run: RunAccuracy) -> float:
    """Return the Agresti-Caffo estimate, which is also valid at 0% and 100%."""
    proportion = (run.accuracy * run.effective_count + 1) / (run.effective_count + 2)
    return proportion * (1 - proportion) / (run.effective_count + 2)
