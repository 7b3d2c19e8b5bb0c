"""CSV whose text cells stay text in a spreadsheet and round-trip unchanged."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Formulas, and what a spreadsheet would rewrite as a number, a date or a boolean. Plain integers are not altered.
# The review page uses the pattern in JavaScript too.
ALTERED_CELL_PATTERN = re.compile(
    rf"'*(\s*[=+\-@].*|[\t\r].*|(?!(0|[1-9]\d{{0,10}})$)[\d.][\d.,:/%\- ]*(e[+-]?\d+)?|true|false|{_MONTH}[- ]?\d+)",
    re.IGNORECASE | re.DOTALL,
)


def escape_cell(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and ALTERED_CELL_PATTERN.fullmatch(cell) else cell


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and ALTERED_CELL_PATTERN.fullmatch(cell[1:]) else cell


def format_csv_row(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(escape_cell, cells))
    return text.getvalue().removesuffix("\r\n") + "\n"


def format_csv(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    text = format_csv_row(header) + "".join(map(format_csv_row, rows))
    return text if text.isascii() else "\ufeff" + text  # without the byte order mark, Excel misreads UTF-8


def parse_csv(text: str) -> list[dict[str, str]]:
    """Return the rows of a text from `format_csv`, keyed by column name."""
    rows = csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline=""))
    return [{name: unescape_cell(cell) for name, cell in row.items()} for row in rows]
