"""A run's suspects.csv, as the pages and the terminal use it."""

from pathlib import Path

from pipeline.data.spreadsheet import parse_csv
from pipeline.reporting.metrics import RunMetrics

LABEL_ISSUES_FILE = "suspects.csv"


def read_disputed_labels(run_path: Path) -> list[dict[str, str]]:
    """Return the rows whose suggestion differs from the label, by descending score. Some runs have no such file."""
    path = run_path / LABEL_ISSUES_FILE
    if not path.exists():
        return []
    return [row for row in parse_csv(path.read_bytes().decode()) if row["suggested"] != row["label"]]


def describe_label_errors(metrics: RunMetrics) -> str | None:
    """Return a sentence on how many labels are likely to be wrong, or None if the run cannot tell."""
    counts = metrics.get("label_errors")
    if not counts:
        return None
    if not counts["likely"]:
        return f"None of the {counts['checked']:,} labels looks wrong to the model."
    verb = "is" if counts["likely"] == 1 else "are"
    return (
        f"{counts['likely']:,} of {counts['checked']:,} labels ({counts['likely'] / counts['checked']:.1%}) {verb} "
        "likely to be wrong, by the model's own thresholds. Some will only be hard images."
    )
