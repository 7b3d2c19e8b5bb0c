"""Parsing of delimited text, JSON and workbooks into a header and rows of strings."""

import csv
import io
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.common.errors import UserError
from pipeline.data import decode
from pipeline.data.decode import has_image_suffix
from pipeline.data.readers.detection_formats import join_coco_records
from pipeline.data.readers.name_patterns import has_unlabelled_word, is_split_name, normalize_name
from pipeline.data.readers.parquet import iter_parquet_records

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines", ".jl", ".manifest")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
CSV_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".tab", *_LIST_SUFFIXES, *_JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
GENERIC_DATA_SUFFIXES = (".mat", ".xml", ".pkl", ".npy")  # usually not tables
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".feather", *GENERIC_DATA_SUFFIXES)
MAX_TABLE_BYTES = 2**30
_PREVIEW_BYTES = 2**16
_PREVIEW_LINE_COUNT = 30
_IMAGE_SUFFIX_REGEX = "|".join(re.escape(suffix) for suffix in sorted(decode.SUFFIXES))
_LEADING_IMAGE_PATTERN = re.compile(rf"(.*?(?:{_IMAGE_SUFFIX_REGEX}))(?:\s+(.*))?", re.IGNORECASE)

type Line = tuple[int, list[str]]  # the line number, from 1, and the cells
type CellPredicate = Callable[[str], bool]


class UnevaluatedFormulaError(UserError):
    """A cell has a formula whose value was never computed."""


class Sheet(NamedTuple):
    title: str  # empty unless the workbook has several sheets
    header: list[str]  # the column numbers, from 1, if the file has no header
    lines: list[Line]  # each with as many cells as the header
    has_header: bool = True
    delimiter: str = ""
    unit: str = "line"  # what the line numbers count: "line", "row" or "item"


def make_unsupported_format_error(file: Path) -> UserError:
    return UserError(
        f"{file} is in an unsupported format. If it contains the labels, save them as 'CSV UTF-8' with "
        "the columns path,label, and pass that file as the data."
    )


def read_preview_lines(file: Path) -> list[str]:
    """Return the first non-blank lines of a text file, tolerating read and decoding errors."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_PREVIEW_BYTES)
    except OSError:
        return []
    return [line for line in content.decode(json.detect_encoding(content), "replace").splitlines() if line.strip()]


def read_sheets(file: Path, known_columns: Collection[str], is_image: CellPredicate) -> list[Sheet]:
    """Return one sheet for a text file, or each visible non-empty sheet of a workbook.

    The header and the delimiter are detected with `known_columns`, which are normalized column names, and with
    `is_image`, which tells whether a cell names an image.
    """
    suffix = file.suffix.lower()
    try:
        if file.stat().st_size > MAX_TABLE_BYTES:
            raise UserError(f"{file} exceeds the limit of 1 GiB for a label table.")
        content = file.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    if suffix == ".parquet":
        return [_tabulate_records(list(enumerate(iter_parquet_records(file), 1)), "row")]
    if suffix in WORKBOOK_SUFFIXES:
        lines_by_title = {title: lines for title, lines in _parse_workbook(file, content).items() if lines}
        sheets = []
        for title, lines in lines_by_title.items():
            sheet = _build_sheet(file, lines, known_columns, is_image)
            sheets.append(sheet._replace(title=title if len(lines_by_title) > 1 else "", unit="row"))
        return sheets
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}, line {line_number} is not UTF-8 text. Save the table as 'CSV UTF-8'.") from None
    if text.startswith("```"):  # copied from Markdown
        text = re.sub(r"```\w*", "", text, count=1).rstrip().removesuffix("```")
    if suffix in _JSON_SUFFIXES:
        return [_parse_json(file, text, is_json_lines=suffix != ".json")]
    delimiter = _detect_delimiter(file, text[:_PREVIEW_BYTES], known_columns)
    first_lines = _parse_delimited(file, text[:_PREVIEW_BYTES], delimiter or "\t")[:2]
    has_text_after_path = any(
        (match := _LEADING_IMAGE_PATTERN.fullmatch(cells[0])) and match[2] for _, cells in first_lines
    )
    if suffix in _LIST_SUFFIXES:
        is_space_separated = has_text_after_path or not delimiter
    else:
        is_space_separated = has_text_after_path and not delimiter
    if is_space_separated:
        return [_build_sheet(file, _parse_space_separated(text), known_columns, is_image)]
    return [_build_sheet(file, _parse_delimited(file, text, delimiter or "\t"), known_columns, is_image, delimiter)]


def _detect_delimiter(file: Path, text: str, known_columns: Collection[str]) -> str:
    """Return the delimiter that gives the most known column names, then image names, then rows of equal width."""

    def score_delimiter(delimiter: str) -> tuple[int, int, int]:
        rows = [cells for _, cells in _parse_delimited(file, text, delimiter)[:_PREVIEW_LINE_COUNT]]
        delimited_rows = [cells for cells in rows if len(cells) > 1]
        known_count = max((_count_known_columns(cells, known_columns) for cells in delimited_rows), default=0)
        image_count = sum(any(map(has_image_suffix, cells)) for cells in delimited_rows)
        equal_width_count = max(Counter(map(len, delimited_rows)).values(), default=0)
        return known_count, image_count, equal_width_count if 2 * equal_width_count >= len(rows) else 0

    scores = {delimiter: score_delimiter(delimiter) for delimiter in "\t,;|"}
    best_delimiter = max(scores, key=scores.__getitem__)
    return best_delimiter if any(scores[best_delimiter]) else ""


def _count_known_columns(cells: list[str], known_columns: Collection[str]) -> int:
    return sum(normalize_name(cell) in known_columns for cell in cells)


def _parse_delimited(file: Path, text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = []
    line_number = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                lines.append((line_number, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {line_number} is not valid CSV: {error}. Look for an unclosed quote.") from None
    return lines


def _parse_space_separated(text: str) -> list[Line]:
    """Parse lines such as `path label`, in which both the path and the label may contain spaces."""
    lines = []
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = None if re.fullmatch(r"\d+\s+\S+", line) else _LEADING_IMAGE_PATTERN.fullmatch(line)
        cells = [match[1].strip('"'), *(match[2] or "").split()] if match else line.split()
        lines.append((line_number, cells))
    extra_cells = {cell for _, cells in lines[1:] for cell in cells[2:]}
    if len({len(cells) for _, cells in lines[1:]}) <= 1 and all(map(_is_number_or_split, extra_cells)):
        return lines
    return [(line_number, [cells[0], " ".join(cells[1:])]) for line_number, cells in lines]


def _is_number_or_split(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+\d.e]+", cell)) or is_split_name(cell)


def _find_header(rows: list[list[str]], known_columns: Collection[str], is_image: CellPredicate) -> tuple[int, bool]:
    """Return the index of the first data row, and whether the row before it is a header. Titles may come first."""
    data_index = next((index for index, cells in enumerate(rows) if any(map(has_image_suffix, cells))), len(rows))
    scores = [(_count_known_columns(cells, known_columns), _count_filled(cells)) for cells in rows[:data_index]]
    if scores and max(scores)[0]:
        return scores.index(max(scores)) + 1, True
    if data_index == len(rows):
        data_index = next((index for index, cells in enumerate(rows) if is_image(cells[0])), 1)
    if data_index == 0 or not rows:
        return 0, False
    is_title = data_index < len(rows) and _count_filled(rows[data_index - 1]) < min(2, _count_filled(rows[data_index]))
    return data_index, not is_title


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _build_sheet(
    file: Path, lines: list[Line], known_columns: Collection[str], is_image: CellPredicate, delimiter: str = ""
) -> Sheet:
    """Separate the header from `lines`, and pad or truncate the rows to its width."""
    first_rows = [cells for _, cells in lines[:_PREVIEW_LINE_COUNT]]
    data_index, has_header = _find_header(first_rows, known_columns, is_image)
    lines = lines[data_index:]
    if has_header:
        header = first_rows[data_index - 1]
        lines = [(line_number, cells) for line_number, cells in lines if cells != header]
    else:
        column_count = max((len(cells) for _, cells in lines), default=0)
        header = [str(column + 1) for column in range(column_count)]
    for line_number, cells in lines:
        if len(cells) == len(header):
            continue
        if delimiter and any(cells[len(header) :]):
            raise UserError(
                f"{file}, line {line_number} has more cells than the header. Quote values that contain {delimiter!r}."
            )
        cells[:] = (cells + [""] * len(header))[: len(header)]
    return Sheet("", header, lines, has_header, delimiter)


def _parse_workbook(file: Path, content: bytes) -> dict[str, list[Line]]:
    import zipfile

    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as zip_file:
            if sum(entry.file_size for entry in zip_file.infolist()) > MAX_TABLE_BYTES:
                raise UserError(f"Uncompressed, {file} exceeds the limit of 1 GiB for a label table.")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not read
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as workbook,
            closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True)) as formula_workbook,
        ):
            worksheets = (worksheet for worksheet in workbook.worksheets if worksheet.sheet_state == "visible")
            return {
                worksheet.title: list(_iter_worksheet_lines(file, worksheet, formula_workbook[worksheet.title]))
                for worksheet in worksheets
            }
    except UserError:
        raise
    except Exception:  # openpyxl raises many types on corrupt files
        raise UserError(f"{file} is corrupt, encrypted or not a workbook. Save its labels as 'CSV UTF-8'.") from None


def _iter_worksheet_lines(file: Path, worksheet: Any, formula_worksheet: Any) -> Iterator[Line]:
    worksheet.reset_dimensions()  # some tools write incorrect dimensions
    formula_worksheet.reset_dimensions()
    for row_number, (row, formula_row) in enumerate(zip(worksheet.iter_rows(), formula_worksheet.iter_rows()), 1):
        for cell, formula_cell in zip(row, formula_row):
            # A formula whose stored value is the empty string has a string type.
            if formula_cell.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UnevaluatedFormulaError(
                    f"{file}, sheet {worksheet.title}: the cell {formula_cell.coordinate} is a formula with no stored "
                    "value. Open the workbook in a spreadsheet program and save it."
                )
        if any(cells := [_format_cell(cell.value) for cell in row]):
            yield row_number, cells


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return json.dumps(value, default=str) if isinstance(value, list) else str(value).strip()


def _parse_json(file: Path, text: str, is_json_lines: bool) -> Sheet:
    """Parse JSON Lines, a JSON array of objects, or one JSON object that maps file names to labels."""
    records = []
    for line_number, document in enumerate(text.split("\n") if is_json_lines else [text], 1):
        if not document.strip():
            continue
        try:
            records.append((line_number, json.loads(document)))
        except (ValueError, RecursionError) as error:
            line_number += getattr(error, "lineno", 1) - 1
            reason = getattr(error, "msg", "nested too deeply")
            raise UserError(f"{file}, line {line_number} is not valid JSON: {reason}.") from None
    if records and not is_json_lines:
        records = list(enumerate(_extract_records(file, records[0][1]), 1))
    return _tabulate_records(records, "line" if is_json_lines else "item")


def _tabulate_records(records: list[tuple[int, Any]], unit: str) -> Sheet:
    rows = [(line_number, _flatten_record(record)) for line_number, record in records if isinstance(record, dict)]
    header = list(dict.fromkeys(key for _, row in rows for key in row))
    lines = [(line_number, [_format_cell(row.get(key)) for key in header]) for line_number, row in rows]
    return Sheet("", header, lines, unit=unit)


def _extract_records(file: Path, document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    if {"images", "categories"} <= document.keys():
        return join_coco_records(file, document)
    if any(isinstance(item, dict) for value in document.values() if isinstance(value, list) for item in value):
        raise make_unsupported_format_error(file)
    return [
        {"image": name} | (value if isinstance(value, dict) else {"label": value}) for name, value in document.items()
    ]


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Move nested values, as annotation tools export them, to the top level. The outermost use of a key wins."""
    flat_record: dict[str, Any] = {}
    current_level = [record]
    while current_level:
        values_by_key = defaultdict(list)
        next_level = []
        for key, value in (entry for mapping in current_level for entry in mapping.items()):
            nested_objects = [item for item in _ensure_list(value) if isinstance(item, dict)]
            if not nested_objects:
                values_by_key[key].append(value)
            elif not has_unlabelled_word(key):  # a model's predictions are not labels
                next_level += nested_objects
        for key, values in values_by_key.items():
            merged_values = [item for value in values for item in _ensure_list(value)]
            flat_record.setdefault(key, values[0] if len(values) == 1 else merged_values)
        current_level = next_level
    return flat_record


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
