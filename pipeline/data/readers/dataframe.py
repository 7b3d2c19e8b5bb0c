"""Conversion of in-memory labels to a CSV label table."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from pipeline.common.errors import UserError
from pipeline.config import DataConfig
from pipeline.data.readers.sheets import Sheet
from pipeline.data.readers.table import Table, find_path_column
from pipeline.data.spreadsheet import format_csv

_EXPECTED_INPUT = (
    "Expected the path of a directory or a table, a DataFrame, or a list of (path, label) or (path, label, split)."
)


def convert_rows_to_csv(rows: Any, data: DataConfig) -> str:
    """Return the CSV text for `rows`: a DataFrame, a mapping from path to label, or tuples or mappings.

    Paths of existing files become absolute, so the table can be stored anywhere.
    """
    header, records = _tabulate_rows(rows)
    if not records:
        raise UserError(f"The data has no rows. {_EXPECTED_INPUT}")
    text_rows = [[_format_cell(value) for value in record] for record in records]
    sheet = Sheet("", header, list(enumerate(text_rows, 1)))
    path_column = find_path_column(Table(Path("The data"), sheet), data)
    image_directory = Path(data.image_folder or "").absolute()
    output_rows = []
    for record, texts in zip(records, text_rows):
        cells: list[Any] = [value if isinstance(value, Real) and text else text for value, text in zip(record, texts)]
        name = texts[path_column]
        cells[path_column] = str(image_directory / name) if name and (image_directory / name).is_file() else name
        output_rows.append(cells)
    return format_csv(header, output_rows)


def _tabulate_rows(rows: Any) -> tuple[list[str], list[list[Any]]]:
    """Return the column names and the values of each row. A missing value is None."""
    if hasattr(rows, "itertuples"):
        missing_masks = rows.isna().itertuples(index=False, name=None)
        records = [
            [None if is_missing else value for value, is_missing in zip(values, mask)]
            for values, mask in zip(rows.itertuples(index=False, name=None), missing_masks)
        ]
        return [str(name) for name in rows.columns], records
    if not isinstance(rows, Iterable):
        raise UserError(f"The data is {rows!r:.60}. {_EXPECTED_INPUT}")
    items: list[Any] = list(rows.items() if isinstance(rows, Mapping) else rows)
    if not items:
        return [], []
    if all(isinstance(item, Mapping) for item in items):
        keys = list(dict.fromkeys(key for item in items for key in item))
        return [str(key) for key in keys], [[item.get(key) for key in keys] for item in items]
    for index, item in enumerate(items):
        has_valid_length = isinstance(item, tuple | list) and len(item) == len(items[0]) and len(item) in (2, 3)
        if not (has_valid_length and isinstance(item[0], str | os.PathLike)):
            raise UserError(f"Item {index} of the data is {item!r:.60}. {_EXPECTED_INPUT}")
    return ["path", "label", "split"][: len(items[0])], [list(item) for item in items]


def _format_cell(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset):
        return json.dumps(sorted(map(str, value)), ensure_ascii=False)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value)
