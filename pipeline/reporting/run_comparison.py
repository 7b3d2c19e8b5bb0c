"""A comparison of runs, as a page and as terminal text.

Runs are ranked by validation metrics alone, because selecting a run by its test metrics would bias them.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from pipeline.common.errors import format_setting_value
from pipeline.reporting.charts import create_overlay_chart
from pipeline.reporting.formatting import format_number, format_percent
from pipeline.reporting.page import write_page
from pipeline.reporting.text import format_table
from pipeline.runs.state import RunState

MAX_CURVE_COUNT = 8
PAGE_TITLE = "Runs compared"
HEADLINE_COLUMN = "headline"
_COLUMN_FORMATTERS = {
    "val_accuracy": format_percent,
    "val_loss": "{:.3f}".format,
    "model_mb": format_number,
    HEADLINE_COLUMN: str,
}


class Conclusion(NamedTuple):
    level: Literal["good", "neutral", "warning", "bad"]
    text: str


@dataclass(frozen=True)
class RunComparison:
    columns: list[str]
    rows: list[dict[str, Any]]
    """The unformatted values of each run, by column."""
    conclusions: list[Conclusion]
    page_path: Path


def format_comparison(comparison: RunComparison) -> str:
    """Return the table and the conclusions as terminal text."""
    table = format_table(comparison.columns, _format_rows(comparison))
    sentences = [conclusion.text for conclusion in comparison.conclusions]
    return "\n".join([table, "", *sentences, f"A sortable table, with links to reports: {comparison.page_path}"])


def write_comparison_page(
    comparison: RunComparison, states: dict[str, RunState], report_paths: dict[str, Path]
) -> None:
    """Write `comparison.page_path`. Both mappings are keyed by run name, and `states` has the best run first."""
    plotted_names = [name for name, state in states.items() if len(state.log) > 1][:MAX_CURVE_COUNT]
    logs = {name: states[name].log for name in plotted_names}
    task = next(iter(states.values())).task
    write_page(
        comparison.page_path,
        "comparison.html",
        title=PAGE_TITLE,
        unsortable_columns=[HEADLINE_COLUMN],
        conclusions=comparison.conclusions,
        columns=comparison.columns,
        rows=_format_rows(comparison),
        links={name: _get_report_url(path, comparison.page_path) for name, path in report_paths.items()},
        curves=[create_overlay_chart(logs, quantity, task) for quantity in ("accuracy", "loss")] if logs else [],
    )


def _format_rows(comparison: RunComparison) -> list[list[str]]:
    return [
        [_COLUMN_FORMATTERS.get(column, format_setting_value)(row[column]) for column in comparison.columns]
        for row in comparison.rows
    ]


def _get_report_url(report_path: Path, page_path: Path) -> str | None:
    """Return a relative URL where possible, so that the page can move with the runs."""
    if not report_path.exists():
        return None
    report_path = report_path.resolve()
    page_directory = page_path.resolve().parent
    if report_path.anchor != page_directory.anchor:
        return report_path.as_uri()
    return quote(os.fsencode(Path(os.path.relpath(report_path, page_directory)).as_posix()))
