"""Results as plain text, for a terminal."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from rich.cells import cell_len

from pipeline.data.audit import AuditReport, format_audit_summary, list_audit_problems
from pipeline.reporting.formatting import (
    describe_operating_point,
    describe_rare_class,
    format_interval,
    format_megabytes,
    format_metric,
    format_number,
    format_percent,
    format_sample_size,
    format_verdicts,
    get_metric_name,
)
from pipeline.reporting.headline import list_estimates
from pipeline.reporting.label_issues import describe_label_errors
from pipeline.reporting.metrics import RunMetrics
from pipeline.tasks.scores import MetricSummary, Scores


def _format_confusion(confusion: dict[str, Any] | None) -> str:
    return f"{confusion['class']} ({confusion['images']})" if confusion else "-"


_CLASS_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "class": ("class", str),
    "images": ("images", str),
    "groups": ("groups", str),
    "recall": ("recall", format_percent),
    "precision": ("precision", format_percent),
    "f1": ("F1", format_percent),
    "average_precision": ("average precision", format_percent),
    "threshold": ("threshold", format_number),
    "taken_for": ("most often taken for", _format_confusion),
}
"""By key of a class row, the column's title and the formatter of its cells."""


class TrainingResultLike(Protocol):
    """The result of a training command."""

    @property
    def run(self) -> Path: ...
    @property
    def model(self) -> Path: ...
    @property
    def report(self) -> Path: ...
    @property
    def metrics(self) -> dict[str, Any]: ...


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Left-align the first column, and right-align the others."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]

    def format_row(row: list[str]) -> str:
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths)]
        right_aligned_cells = [padding + cell for padding, cell in zip(paddings[1:], row[1:])]
        return "  ".join([row[0] + paddings[0], *right_aligned_cells]).rstrip()

    return "\n".join(map(format_row, cells))


def _list_secondary_metrics(scores: Scores) -> list[str]:
    """Scores of cross-validation have only some of the keys."""
    texts = []
    if scores["metric"] == "accuracy":
        texts.append(f"mean per class {scores['mean_class_accuracy']:.1%}")
        if "top5_accuracy" in scores and len(scores["per_class"]) > 5:
            texts.append(f"top-5 {scores['top5_accuracy']:.1%}")
    if scores["metric"] == "mean_average_precision" and "accuracy" in scores:
        texts.append(f"every label is right for {scores['accuracy']:.1%}")
    if "specificity" in scores:
        normal, anomalous = scores["per_class"]
        if anomalous["images"]:
            texts.append(f"it finds {anomalous['found']:,} of {anomalous['images']:,} anomalies")
        if normal["images"]:
            texts.append(
                f"false alarms on {normal['images'] - normal['found']:,} of {normal['images']:,} normal images"
            )
    if "error_90" in scores:
        texts.append(f"9 in 10 answers are within {format_number(scores['error_90'])} of the true {scores['target']}")
    return texts


def _format_estimate(scores: MetricSummary, sample_text: str) -> str:
    value = format_metric(scores["value"], scores)
    text = f"{get_metric_name(scores)} {value} ({format_interval(scores)}) on {sample_text}"
    if secondary_texts := _list_secondary_metrics(cast(Scores, scores)):
        text += f"; {', '.join(secondary_texts)}"
    return f"{text}."


def _capitalize(text: str) -> str:
    return text[0].upper() + text[1:]


def _list_estimate_lines(metrics: RunMetrics) -> list[str]:
    estimates = list_estimates(metrics)
    headline = metrics.get("headline")
    lines = []
    for estimate in estimates:
        lines.append(f"{estimate.title}: {_format_estimate(estimate.scores, estimate.sample_text)}")
        if not estimate.is_headline:
            continue
        if headline and len(estimates) > 1:
            lines.append(f"  Go by this figure: {headline['reason']}.")
        if rare_class_text := describe_rare_class(estimate.scores):
            lines.append(f"  {rare_class_text}")
    return lines


def _describe_model_origin(metrics: RunMetrics) -> str:
    if not metrics["best_stage"]:
        return "the given weights"
    if not metrics["best_epoch"]:
        return f"stage {metrics['best_stage']}, as it started"
    return f"stage {metrics['best_stage']}, epoch {metrics['best_epoch']}"


def format_training_result(result: TrainingResultLike) -> str:
    metrics = cast(RunMetrics, result.metrics)
    lines = _list_estimate_lines(metrics)
    for verdict in format_verdicts(metrics["verdicts"]):
        lines.append(f"{verdict.prefix} {verdict.text} {verdict.advice}".rstrip())
    label_errors = metrics.get("label_errors")
    if label_errors and label_errors["likely"]:
        command = shlex.join(["stagefit", "review", str(result.run)])
        lines.append(f"{describe_label_errors(metrics)} To check them: {command}")
    model_size = format_megabytes(metrics["model_bytes"])
    lines.append(f"Model:  {result.model} ({_describe_model_origin(metrics)}; {model_size})")
    lines.append(f"Report: {result.report}")
    if previous := metrics.get("previous"):
        lines.append(f"Against the model before: {previous['text']}")
    return "\n".join(lines)


def _format_class_table(scores: Scores) -> str:
    rows = scores["per_class"]
    keys = [key for key in _CLASS_COLUMNS if key in rows[0]]
    if scores["groups"] == scores["images"]:
        keys.remove("groups")
    titles, formatters = zip(*(_CLASS_COLUMNS[key] for key in keys))
    return format_table(titles, [[format_cell(row[key]) for key, format_cell in zip(keys, formatters)] for row in rows])


def format_scores(scores: Scores) -> str:
    """Return the output of `stagefit evaluate`."""
    lines = [_format_class_table(scores), ""] if scores.get("per_class") else []
    tradeoffs = scores.get("tradeoffs", [])
    lines += [describe_operating_point(tradeoff) for tradeoff in tradeoffs if tradeoff["asked"] or len(tradeoffs) == 1]
    noun = "image" if scores["split"] == "all" else f"{scores['split']} image"
    if unseen_scores := scores.get("unseen_groups"):
        lines.append(f"Unseen groups: {_format_estimate(unseen_scores, format_sample_size(unseen_scores, noun))}")
    estimate_text = _format_estimate(scores, format_sample_size(scores, noun))
    if shared_count := scores.get("shared_group_images"):
        lines.append(
            f"Inflated: {estimate_text} The model learned from {shared_count:,} of them, or from their groups."
        )
    else:
        lines.append(_capitalize(estimate_text))
    trivial = (unseen_scores or scores)["trivial"]
    lines.append(f"Without a model it would be {format_metric(trivial['value'], scores)}, by {trivial['answer']}.")
    return "\n".join(lines)


def format_audit_report(report: AuditReport) -> str:
    rows = [(name, *split_counts.values()) for name, split_counts in report["classes"].items()]
    table = format_table(("class", *report["splits"]), rows)
    smallest_size = "{}x{}".format(*report["sizes"]["smallest"])
    largest_size = "{}x{}".format(*report["sizes"]["largest"])
    summary = f"{format_audit_summary(report)} Sides run from {smallest_size} to {largest_size}."
    problems = list_audit_problems(report) or ["No problem was found."]
    return "\n".join([table, "", summary, *(f"- {problem}" for problem in problems)])
