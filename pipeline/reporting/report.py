"""A run's report.html and its plot files."""

import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from pipeline.data.audit import AuditReport, format_audit_summary, list_audit_problems
from pipeline.data.readers.layouts import get_data_root
from pipeline.data.spreadsheet import parse_csv
from pipeline.models.hdf5 import get_member, open_hdf5, read_name_list
from pipeline.models.registry import has_patch_head
from pipeline.reporting.canvas import save_plot
from pipeline.reporting.charts import (
    Chart,
    create_confusion_matrix,
    create_history_chart,
    create_learning_curve_chart,
    create_learning_rate_chart,
    create_range_test_chart,
    create_regression_chart,
    create_reliability_chart,
)
from pipeline.reporting.formatting import format_target_value, get_display_root
from pipeline.reporting.headline import list_estimates
from pipeline.reporting.label_issues import LABEL_ISSUES_FILE, describe_label_errors, read_disputed_labels
from pipeline.reporting.metrics import RunMetrics
from pipeline.reporting.overlays import create_map_annotator
from pipeline.reporting.page import create_data_url, create_thumbnail_urls, write_page
from pipeline.reporting.plots import plot_chart, plot_class_counts, plot_confusion_matrix, plot_kernels
from pipeline.reporting.stages import summarize_stages
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import RunState
from pipeline.tasks import Regression, Task

type CsvRow = dict[str, str]

MAX_GALLERY_CARDS = 12
THUMBNAIL_SIZE = 200
GROUP_THUMBNAIL_SIZE = 120
_TOP_CLASS_COLUMNS = (("predicted", "probability"), ("second", "second_probability"), ("third", "third_probability"))
_OPTIONAL_PLOTS = ("accuracy", "loss", "learning_rate", "learning_curve", "reliability", "predicted", "confusion")
"""Plots that can stop applying to a run, whose stale files must then be removed."""


class Gallery(NamedTuple):
    cards: list[dict[str, Any]]
    total_count: int
    """The row count before truncation to MAX_GALLERY_CARDS."""


def write_report(run_directory: RunDirectory, checkpoint: Checkpoint, metrics: RunMetrics) -> None:
    """Write report.html and plots/*.png, from `metrics` and the run's predictions.csv and suspects.csv."""
    state = checkpoint.state
    audit_report = checkpoint.audit_report
    test_scores = metrics["test"]
    plot_directory = run_directory.plot_directory
    predictions = parse_csv((run_directory.path / "predictions.csv").read_bytes().decode())
    charts = _create_charts(state, metrics, predictions)

    plots = {name: plot_chart(chart) for name, chart in charts.items()}
    plots["classes"] = plot_class_counts(audit_report["classes"])
    plots["kernels"] = _plot_first_layer(run_directory.best_path)
    confusion_matrix = None
    if test_scores and "confusions" in test_scores:
        confusion_matrix = create_confusion_matrix(test_scores)
        plots["confusion"] = plot_confusion_matrix(confusion_matrix, len(state.classes))
    for name, plot in plots.items():
        save_plot(plot, plot_directory / f"{name}.png")
    run_directory.remove_files([f"plots/{name}.png" for name in _OPTIONAL_PLOTS if name not in plots])
    # A range test that was run on its own leaves a plot file, and no data in the run's state.
    range_test_paths = [path for path in sorted(plot_directory.glob("lr_find_stage*.png")) if path.stem not in charts]

    write_page(
        run_directory.path / "report.html",
        f"tasks/{state.task.name}.html",
        title=run_directory.path.resolve().name,
        run=run_directory.path.resolve(),
        source=state.source,
        display_root=get_display_root(Path(state.source)),
        task=state.task,
        config=state.resolve_config(),
        metrics=metrics,
        test=test_scores,
        estimates=list_estimates(metrics),
        stages=summarize_stages(state),
        epoch_count=len(state.log),
        charts=charts,
        matrix=confusion_matrix,
        kernels_url=create_data_url((plot_directory / "kernels.png").read_bytes()),
        range_test_urls=[create_data_url(path.read_bytes()) for path in range_test_paths],
        galleries=_create_galleries(run_directory, checkpoint, predictions),
        has_label_issues=(run_directory.path / LABEL_ISSUES_FILE).exists(),
        label_error_text=describe_label_errors(metrics),
        group_examples=_create_group_examples(state, audit_report),
        audit_report=audit_report,
        summary=format_audit_summary(audit_report),
        problems=list_audit_problems(audit_report),
    )


def _create_charts(state: RunState, metrics: RunMetrics, predictions: list[CsvRow]) -> dict[str, Chart]:
    """Return the charts that apply to the run, by the stem of their plot file."""
    charts: dict[str, Chart] = {}
    if state.log and any(stage_state.step for stage_state in state.stages.values()):
        charts["accuracy"] = create_history_chart(state, "accuracy")
        charts["loss"] = create_history_chart(state, "loss")
        charts["learning_rate"] = create_learning_rate_chart(state)
    for stage_index, stage_state in state.stages.items():
        if stage_state.range_test:
            cyclic = state.resolve_config().get_stage(stage_index).schedule == "cyclic"
            charts[f"lr_find_stage{stage_index}"] = create_range_test_chart(stage_index, stage_state.range_test, cyclic)
    curve_points = metrics["learning_curve"] or []
    if len(curve_points) > 1:
        charts["learning_curve"] = create_learning_curve_chart(curve_points, state.task)
    test_scores = metrics["test"]
    if test_scores and "calibration" in test_scores:
        charts["reliability"] = create_reliability_chart(test_scores["calibration"])
    if test_scores and "target" in test_scores:
        charts["predicted"] = create_regression_chart(predictions, test_scores["target"])
    return charts


def _plot_first_layer(model_path: Path) -> Image.Image:
    with open_hdf5(model_path) as file:
        layers = get_member(file, "model_weights")
        first_layer_name = read_name_list(layers, "layer_names")[0]
        weight = get_member(layers, f"{first_layer_name}/0")[()]
    return plot_kernels(weight)


def _get_image_root(state: RunState) -> Path:
    source = Path(state.source)
    return get_data_root(source) if source.exists() else source


def _create_group_examples(state: RunState, audit_report: AuditReport) -> list[dict[str, str | None]]:
    """Return a few groups, each as thumbnail URLs by path."""
    examples = audit_report["groups"]["examples"] if "groups" in audit_report else []
    root = _get_image_root(state)
    all_paths = [root / path for paths in examples for path in paths]
    urls = create_thumbnail_urls(all_paths, GROUP_THUMBNAIL_SIZE, state.resolve_config().data)
    return [{path: urls[root / path] for path in paths} for paths in examples]


def _create_galleries(
    run_directory: RunDirectory, checkpoint: Checkpoint, predictions: list[CsvRow]
) -> dict[str, Gallery]:
    """Only test images get a map, because a model's map of an image that it learned from says little."""
    state = checkpoint.state
    config = state.resolve_config()
    disputed_rows = read_disputed_labels(run_directory.path)
    incorrect_rows = [row for row in predictions if _is_incorrect(state.task, row)]
    # Rows that are flagged come first. A file of format 2 has no flags.
    disputed_rows = sorted(disputed_rows, key=lambda row: row.get("likely_wrong") != "1")
    rows_by_gallery = {
        "worst": sorted(incorrect_rows, key=lambda row: -float(row["error"])),
        "random": random.Random(state.config.seed).sample(predictions, len(predictions)),
        "disputed": [row | {"predicted": row["suggested"]} for row in disputed_rows],
    }
    root = _get_image_root(state)
    paths = [root / row["path"] for rows in rows_by_gallery.values() for row in rows[:MAX_GALLERY_CARDS]]
    annotate = None
    if has_patch_head(config):
        present_paths = {path for path in paths if path.exists()}
        test_samples = [sample for sample in checkpoint.samples if sample.split == "test"]
        shown_samples = [sample for sample in test_samples if root / sample.path in present_paths]
        annotate = create_map_annotator(run_directory.best_path, root, shown_samples)
    urls = create_thumbnail_urls(paths, THUMBNAIL_SIZE, config.data, annotate)
    return {
        name: Gallery([_create_card(row, urls[root / row["path"]]) for row in rows[:MAX_GALLERY_CARDS]], len(rows))
        for name, rows in rows_by_gallery.items()
    }


def _is_incorrect(task: Task, row: CsvRow) -> bool:
    """A value is correct if its error vanishes at the precision that the page shows."""
    if isinstance(task, Regression):
        return format_target_value(float(row["error"]), task.deviation) != "0"
    return row["correct"] == "0"


def _create_card(row: CsvRow, thumbnail_url: str | None) -> dict[str, Any]:
    return {
        "path": row["path"],
        "label": row["label"],
        "predicted": row["predicted"],
        "top": [(row[name], float(row[column])) for name, column in _TOP_CLASS_COLUMNS if row.get(column)],
        "score": float(row["score"]) if "threshold" in row else None,
        "thumbnail_url": thumbnail_url,
    }
