"""Label tables: detection of the columns that contain the image paths, the labels and the splits."""

import ast
import functools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline.common.errors import Setting, UserError, format_list, suggest_closest
from pipeline.config import DataConfig
from pipeline.data.decode import has_image_suffix
from pipeline.data.manifest import SPLIT_NAMES
from pipeline.data.readers.name_patterns import (
    are_integers,
    has_label_word,
    is_split_name,
    normalize_name,
    parse_split,
    parse_word_set,
    tokenize_name,
)
from pipeline.data.readers.sheets import CellPredicate, Sheet, read_sheets
from pipeline.data.spreadsheet import unescape_cell
from pipeline.tasks import LABEL_SEPARATOR

_CONTROL_PATTERN = re.compile(r" *(?:\x1b\[[\d;]*m|[\x00-\x1f\x7f]) *")  # or a terminal's color code
# Normalized column names, in tiers of decreasing priority.
_PATH_NAME_TIERS = (
    parse_word_set("path filepath imagepath imgpath relativepath sourceref"),
    parse_word_set("file filename fname imagefile imagename imgname imagefilename"),
    parse_word_set("image img photo picture imageid imgid idcode imageindex imageurl"),
)
_LABEL_NAME_TIERS = (
    parse_word_set("label"),
    parse_word_set(
        "labels class classname labelname categoryname category breed species target diagnosis dx "
        "classid labelid categoryid"
    ),
    parse_word_set(
        "choice choices classes tags annotation groundtruth classlabel classindex classidx labelindex labelidx"
    ),
    parse_word_set("tag type"),
)
_ID_NAMES = parse_word_set("id name")
_IMAGE_COLUMN_NAMES = _ID_NAMES.union(*_PATH_NAME_TIERS)
_LABEL_COLUMN_NAMES = frozenset[str]().union(*_LABEL_NAME_TIERS)
_SPLIT_COLUMN_NAMES = parse_word_set("split set subset partition dataset fold usage")
_AMBIGUOUS_LABEL_NAMES = parse_word_set("category tag tags type")  # also used for metadata
_NON_LABEL_NAMES = parse_word_set("note notes comment comments remark remarks url link id index idx unnamed0")
_LABEL_LAST_WORDS = parse_word_set("label labels class")  # as in `Finding Labels`
_METADATA_NAME_PATTERN = re.compile(r"patient|subject|^(sex|gender|age|view|date|width|height)")
_BOOLEAN_BY_TEXT = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MINUS_ONE_PATTERN = re.compile(r"[-\u2212]1([.,]0+)?(e[-+]?0+)?", re.IGNORECASE)
_MIN_MATCH_FRACTION = 0.8
_MAX_SAMPLED_CELLS = 200

type _ColumnRole = Literal["path", "label"]


class TableRow(NamedTuple):
    name: str  # of the image, as written in the table
    label: str | None  # None if the table provides no label
    split: str
    group: str
    line_number: int


@dataclass(eq=False)
class Table:
    file: Path
    sheet: Sheet
    rows: list[TableRow] = field(default_factory=list)
    has_explicit_paths: bool = True  # false if the images are identified by a generic column such as `id`
    label_columns: list[str] = field(default_factory=list)
    has_explicit_labels: bool = False  # the columns' names or values show that they are labels
    has_label_sets: bool = False  # each label is a set of names, joined by LABEL_SEPARATOR
    split_column: str = ""
    label_candidates: dict[str, Sequence[str]] = field(default_factory=dict)  # cells by column name, if ambiguous
    attributes: dict[str, Sequence[str]] = field(default_factory=dict)  # the cells of the columns without a role

    @property
    def title(self) -> str:
        return self.format_name(str(self.file))

    @property
    def split(self) -> str:
        """The split in the name of the sheet or of the file, or ""."""
        return parse_split(self.sheet.title) or parse_split(self.file.stem)

    def format_name(self, path: str) -> str:
        return f"{path} (sheet {self.sheet.title})" if self.sheet.title else path

    def format_location(self, line_number: int) -> str:
        """Return the location of a row, for error messages."""
        return f"{self.title}, {self.sheet.unit} {line_number}"

    def make_unknown_column_error(self, role: _ColumnRole) -> UserError:
        key = f"data.{role}_column"
        columns = format_list(filter(None, self.sheet.header), 12)
        header_note = "" if self.sheet.has_header else "no header, "
        message = t"{self.title} has {header_note}the columns {columns}, and it is not clear which has the {role}s."
        message += t" Set {key} to its name."
        if role == "label" and self.label_candidates:
            return UserError(t"{message} The likeliest is {Setting(key, self._guess_label_column())}.")
        return UserError(message)

    def _guess_label_column(self) -> str:
        def rank_column(name: str) -> tuple[bool, bool, bool]:
            values = set(self.label_candidates[name])
            return len(values) < 2, bool(_METADATA_NAME_PATTERN.search(normalize_name(name))), are_integers(values)

        return min(self.label_candidates, key=rank_column)


class MissingImageColumnError(UserError):
    """The file has no column of images."""


def read_label_tables(file: Path, data: DataConfig, task: str, is_image: CellPredicate) -> list[Table]:
    """Return a table for each sheet of `file` that has a column of images. There is at least one."""
    configured_names = {normalize_name(name) for name in (data.path_column, *get_label_column_names(data)) if name}
    known_columns = _IMAGE_COLUMN_NAMES | _LABEL_COLUMN_NAMES | _SPLIT_COLUMN_NAMES | configured_names
    tables = []
    errors = []
    for sheet in read_sheets(file, known_columns, is_image):
        try:
            tables.append(_TableParser(Table(file, sheet), data, task, is_image).parse_table())
        except MissingImageColumnError as error:
            errors.append(error)
    if not tables:
        raise errors[0] if errors else MissingImageColumnError(f"{file} is empty.")
    return tables


def parse_sheet(file: Path, sheet: Sheet, data: DataConfig, task: str) -> Table:
    return _TableParser(Table(file, sheet), data, task, lambda _: False).parse_table()


def find_path_column(table: Table, data: DataConfig) -> int:
    return _TableParser(table, data, "auto", lambda _: False).find_path_column()


def is_image_column_name(name: str) -> bool:
    return normalize_name(name) in _IMAGE_COLUMN_NAMES


def get_label_column_names(data: DataConfig) -> tuple[str, ...]:
    if isinstance(data.label_column, str):
        return (data.label_column,)
    return data.label_column or ()


def is_one_to_one(first: Sequence[str], second: Sequence[str]) -> bool:
    return len(set(zip(first, second))) == len(set(first)) == len(set(second))


class _TableParser:
    """Assigns a role to each column of a sheet, and fills in the table. A `column` is a column index."""

    def __init__(self, table: Table, data: DataConfig, task: str, is_image: CellPredicate) -> None:
        self._table = table
        self._data = data
        self._task = task
        self._is_image = is_image
        self._header = table.sheet.header
        self._line_numbers = [line_number for line_number, _ in table.sheet.lines]
        self._cells = list(zip(*(cells for _, cells in table.sheet.lines)))  # indexed by column, then by row
        self._unassigned = list(range(len(self._header)))
        self._value_map = {normalize_label_cell(cell): value for cell, value in data.value_map.items()}

    def _map_cell(self, cell: str) -> str:
        """Apply data.value_map to a label cell."""
        return self._value_map.get(normalize_label_cell(cell), cell) if self._value_map else cell

    def parse_table(self) -> Table:
        row_count = len(self._line_numbers)
        if not row_count:
            raise MissingImageColumnError(f"{self._table.title} has no rows.")
        group_columns = self._find_configured(self._data.group_column or "")
        label_columns = []
        for name in get_label_column_names(self._data):
            if columns := self._find_configured(name):
                label_columns.append(self._claim_column(columns[0]))
        path_column = self._claim_column(self.find_path_column())
        self._check_unclosed_quotes(path_column)
        self._unassigned = [column for column in self._unassigned if column not in group_columns]
        groups = self._cells[group_columns[0]] if group_columns else [""] * row_count
        splits = self._read_split_column() or self._read_split_flags() or [""] * row_count
        if get_label_column_names(self._data):
            labels = self._read_configured_labels(label_columns)
        else:
            labels = self._detect_labels()
        names = map(unescape_cell, self._cells[path_column])
        self._table.rows = list(map(TableRow, names, labels or [None] * row_count, splits, groups, self._line_numbers))
        self._table.attributes = {
            name: self._cells[column]
            for column in self._unassigned
            if (name := self._header[column]) and name not in self._table.label_columns
        }
        return self._table

    def _claim_column(self, column: int) -> int:
        self._unassigned.remove(column)
        return column

    def _find_columns(self, normalized_names: Collection[str]) -> list[int]:
        return [column for column in self._unassigned if normalize_name(self._header[column]) in normalized_names]

    def _find_configured(self, name: str) -> list[int]:
        normalized_name = normalize_name(name)
        return self._find_columns({normalized_name}) if normalized_name else []

    def _find_best_tier(self, tiers: Iterable[Collection[str]]) -> list[int]:
        return next(filter(None, map(self._find_columns, tiers)), [])

    def _require_single_column(self, columns: list[int], role: _ColumnRole) -> int:
        if len(columns) > 1:
            names = [self._header[column] for column in columns]
            raise UserError(
                t"{self._table.title} has the columns {' and '.join(map(repr, names))}. "
                t"Choose one, such as {Setting(f'data.{role}_column', names[0])}."
            )
        return columns[0]

    def _sample_cells(self, column: int) -> Sequence[str]:
        return self._cells[column][:: len(self._line_numbers) // _MAX_SAMPLED_CELLS + 1]

    def _estimate_fraction(self, column: int, predicate: CellPredicate) -> float:
        cells = self._sample_cells(column)
        return sum(map(predicate, cells)) / len(cells)

    def find_path_column(self) -> int:
        if name := self._data.path_column:
            if columns := self._find_configured(name):
                return columns[0]
            raise MissingImageColumnError(
                f"data.path_column is {name!r}, but {self._table.title} has no such column. "
                f"{suggest_closest(name, self._header)}"
            )
        file_columns = [column for column in self._unassigned if self._estimate_fraction(column, _is_file_name) >= 0.5]
        named_columns = self._find_best_tier(_PATH_NAME_TIERS)
        named_file_columns = [column for column in named_columns if column in file_columns]
        if named_file_columns or (named_columns and len(file_columns) != 1):
            return self._require_single_column(named_file_columns or named_columns, "path")
        if named_columns and self._estimate_fraction(named_columns[0], self._is_image) > _MIN_MATCH_FRACTION:
            return named_columns[0]
        if file_columns:
            return file_columns[0]
        self._table.has_explicit_paths = False
        id_columns = self._find_columns(_ID_NAMES)
        fallback_columns = self._unassigned if self._table.sheet.has_header else self._unassigned[:1]
        if columns := list(filter(self._could_identify_images, id_columns or fallback_columns)) or id_columns:
            return columns[0]
        raise MissingImageColumnError(t"{self._table.make_unknown_column_error('path')}")

    def _could_identify_images(self, column: int) -> bool:
        cells = self._cells[column]
        # Small integers match 1.jpg and 2.jpg by chance, so they need more evidence.
        if are_integers(cells) and column not in self._find_columns(_ID_NAMES):
            is_label_file = self._table.split or has_label_word(self._table.file.stem)
            if not (is_label_file and len(set(cells)) == len(cells)):
                return False
        return self._estimate_fraction(column, self._is_image) >= 0.5

    def _check_unclosed_quotes(self, path_column: int) -> None:
        """Raise if a multi-line cell contains what look like further rows."""
        delimiter = self._table.sheet.delimiter
        if not delimiter:
            return
        for line_number, cells in self._table.sheet.lines:
            for cell in cells:
                if "\n" not in cell and "\r" not in cell:
                    continue
                rows = [line.split(delimiter) for line in cell.splitlines()[1:]]
                names = [
                    row[path_column].strip(' "') for row in rows if len(row) > path_column and len(rows[0] + row) > 2
                ]
                if any(_is_file_name(name) or self._is_image(name) for name in names):
                    raise UserError(
                        f"{self._table.format_location(line_number)} opens a quote that includes the following rows. "
                        "Remove the quote, or close it."
                    )

    def _read_split_column(self) -> list[str]:
        """Return each row's split from a column of split names, or [] if there is no such column."""
        for column in self._find_columns({"split"}) + self._unassigned:
            name = normalize_name(self._header[column])
            cells = self._cells[column]
            values = set(cells) - {""}
            if not values or column in self._find_best_tier(_LABEL_NAME_TIERS):
                continue
            if len(values) > 12 and name != "split":
                continue
            if name == "partition" and values == set(cells) == {"0", "1", "2"} and cells.count("0") > len(cells) / 2:
                self._table.split_column = self._header[self._claim_column(column)]
                return [SPLIT_NAMES[int(cell)] for cell in cells]
            if all(map(is_split_name, values)):
                if name in _SPLIT_COLUMN_NAMES or len(set(map(parse_split, values))) > 1:
                    self._table.split_column = self._header[self._claim_column(column)]
                    return list(map(parse_split, cells))
            elif name == "split":
                index = next(index for index, cell in enumerate(cells) if cell and not is_split_name(cell))
                raise UserError(
                    f"{self._table.format_location(self._line_numbers[index])}: the split is {cells[index]!r}, "
                    "but must be train, val, test or empty."
                )
        return []

    def _read_split_flags(self) -> list[str]:
        """Return each row's split from boolean columns such as `is_valid`, or [] if there are none."""
        boolean_columns = list(filter(self._is_boolean, self._unassigned))
        split_by_column = {
            column: split for column in boolean_columns if (split := self._parse_split_flag(column, boolean_columns))
        }
        if not split_by_column:
            return []
        self._table.split_column = " and ".join(self._header[self._claim_column(column)] for column in split_by_column)
        splits = list(split_by_column.values())
        default_split = "test" if set(splits) == {"train"} else "train"
        return [
            next((split for split, cell in zip(splits, cells) if _parse_boolean(cell)), default_split)
            for cells in zip(*(self._cells[column] for column in split_by_column))
        ]

    def _parse_split_flag(self, column: int, boolean_columns: list[int]) -> str:
        """Return the split that a boolean column marks, or "".

        A column `train` is a class if there are other boolean columns, or no other column for the labels.
        """
        words = tokenize_name(self._header[column])
        has_is_prefix = words[:1] == ["is"]
        name = " ".join(words[1:] if has_is_prefix else words)
        if not is_split_name(name):
            return ""
        other_names = [self._header[other] for other in boolean_columns if not parse_split(self._header[other])]
        if has_is_prefix and not any(tokenize_name(other)[:1] == ["is"] for other in other_names):
            return parse_split(name)
        has_label_column = (
            self._find_best_tier(_LABEL_NAME_TIERS)
            or self._data.label_column
            or len(self._unassigned) > len(boolean_columns)
        )
        return parse_split(name) if has_label_column and not other_names else ""

    def _is_boolean(self, column: int) -> bool:
        values = set(self._cells[column]) - {""}
        return bool(values) and all(_parse_boolean(value) is not None for value in values)

    def _is_mostly_boolean(self, column: int) -> bool:
        cells = list(filter(None, self._sample_cells(column)))
        boolean_count = sum(
            _parse_boolean(cell) is not None or _is_minus_one(cell) for cell in map(self._map_cell, cells)
        )
        return bool(cells) and boolean_count >= _MIN_MATCH_FRACTION * len(cells)

    def _read_configured_labels(self, columns: list[int]) -> Sequence[str | None]:
        self._table.has_explicit_labels = True
        if not columns:
            return []
        expected_names = get_label_column_names(self._data)
        if len(columns) < len(expected_names):
            missing_names = format_list(sorted(set(expected_names) - {self._header[column] for column in columns}))
            raise UserError(f"data.label_column names {missing_names}, but {self._table.title} has no such column.")
        return self._read_label_column(columns[0]) if len(columns) == 1 else self._read_indicator_columns(columns)

    def _detect_labels(self) -> Sequence[str | None]:
        """Return each row's label, or else [] after storing the possible columns in `label_candidates`."""
        table = self._table
        columns = [column for column in self._unassigned if self._header[column] and any(self._cells[column])]
        non_label_columns = self._find_columns(_NON_LABEL_NAMES)
        columns = [column for column in columns if column not in non_label_columns] or columns
        named_columns = self._find_named_label_columns(columns)
        boolean_columns = list(filter(self._is_mostly_boolean, columns)) if table.sheet.has_header else []
        if len(boolean_columns) > 1 and self._task != "number":
            rows = set(zip(*(self._cells[column] for column in boolean_columns)))
            is_one_hot = all(sum(bool(_parse_boolean(cell)) for cell in row) == 1 for row in rows)
            is_multi_label = self._task == "multi"
            if named_columns:  # one of the classes may have a name such as `target`
                is_class_name = named_columns[0] in boolean_columns and len(boolean_columns) > 2
                are_indicators = is_class_name and (is_one_hot or is_multi_label)
            else:
                has_alternative = any(not (column in boolean_columns or self._is_id(column)) for column in columns)
                has_coded_cells = bool(self._value_map) or any(map(_is_minus_one, set().union(*rows)))
                has_evidence = (is_one_hot or has_coded_cells) and len(boolean_columns) > 2
                are_indicators = not has_alternative or is_multi_label or has_evidence
            if are_indicators:
                table.has_explicit_labels = is_one_hot or is_multi_label
                return self._read_indicator_columns(boolean_columns)
        if named_columns:
            column = self._require_single_column(self._drop_index_columns(named_columns), "label")
            table.has_explicit_labels = normalize_name(self._header[column]) not in _AMBIGUOUS_LABEL_NAMES
            return self._read_label_column(self._find_class_name_column(column, columns))
        columns = self._drop_index_columns(columns)
        text_columns = [column for column in columns if not are_integers(self._cells[column])]
        if not table.sheet.has_header and len(text_columns) == 1 and len(columns) > 4:  # a class and a bounding box
            columns = text_columns
        if len(columns) == 1 and (self._task == "number" or not self._is_id(columns[0])):
            return self._read_label_column(columns[0])
        table.label_candidates = {
            self._header[column]: self._cells[column] for column in columns if not self._is_id(column)
        }
        return []

    def _find_named_label_columns(self, candidates: list[int]) -> list[int]:
        """Return the columns whose names denote labels, preferring `candidates`."""
        if columns := self._find_best_tier(_LABEL_NAME_TIERS):
            return [column for column in columns if column in candidates] or columns
        columns = [
            column for column in candidates if _LABEL_LAST_WORDS.intersection(tokenize_name(self._header[column])[-1:])
        ]
        return columns if len(columns) == 1 else []

    def _is_id(self, column: int) -> bool:
        """Return whether every row has a unique value that is not a measurement."""
        cells = self._cells[column]
        return len(set(cells)) == len(cells) > 9 and self._estimate_fraction(column, _is_decimal_number) < 0.5

    def _drop_index_columns(self, columns: list[int]) -> list[int]:
        """Return `columns` without the integer columns that only encode the values of another."""
        integer_columns = [column for column in columns if are_integers(self._cells[column])]
        text_columns = [
            column for column in columns if column not in integer_columns and len(set(self._cells[column])) > 1
        ]
        index_columns = [
            column
            for column in integer_columns
            if any(is_one_to_one(self._cells[column], self._cells[other]) for other in text_columns[:20])
        ]
        return [column for column in columns if column not in index_columns]

    def _find_class_name_column(self, label_column: int, candidates: list[int]) -> int:
        """Return the column with the names of the class indices in `label_column`, or else `label_column`."""
        labels = self._cells[label_column]
        if not are_integers(labels) or len(set(labels)) < 2:
            return label_column
        for column in candidates:
            name = self._header[column]
            cells = self._cells[column]
            is_related = (
                normalize_name(name) in _LABEL_COLUMN_NAMES or has_label_word(name) or "name" in tokenize_name(name)
            )
            if is_related and not are_integers(cells) and is_one_to_one(labels, cells):
                return column
        return label_column

    def _read_label_column(self, column: int) -> Sequence[str | None]:
        cells = self._cells[column]
        if not any(cells):
            return []
        self._table.label_columns = [self._header[column]]
        label_by_cell = {}
        for cell in set(cells):
            names = _parse_label_list(self._map_cell(cell))
            if names is None:
                label_by_cell[cell] = normalize_label_cell(self._map_cell(cell))
            else:
                label_by_cell[cell] = LABEL_SEPARATOR.join(sorted(names))
                self._table.has_label_sets = True
        return [label_by_cell[cell] for cell in cells]

    def _read_indicator_columns(self, columns: list[int]) -> list[str | None]:
        """Return each row's label set from 0/1 columns. Without any 0, either empty cells or -1 mean 0."""
        class_names = [self._header[column] for column in columns]
        self._table.label_columns = class_names
        self._table.has_label_sets = True
        flag_by_cell = {
            cell: _parse_boolean(self._map_cell(cell)) for column in columns for cell in set(self._cells[column])
        }
        unknown_cells = {cell for cell, flag in flag_by_cell.items() if flag is None}
        if False not in flag_by_cell.values() and (unknown_cells == {""} or all(map(_is_minus_one, unknown_cells))):
            flag_by_cell |= dict.fromkeys(unknown_cells, False)
        labels: list[str | None] = []
        for line_number, cells in zip(self._line_numbers, zip(*(self._cells[column] for column in columns))):
            flags = [flag_by_cell[cell] for cell in cells]
            if None not in flags:
                labels.append(LABEL_SEPARATOR.join(sorted(name for name, flag in zip(class_names, flags) if flag)))
            elif not any(cells):
                labels.append(None)
            else:
                index = flags.index(None)
                value = repr(cells[index]) if cells[index] else "empty"
                value_map = self._data.value_map | dict.fromkeys(sorted(unknown_cells)[:10], "0")
                values = format_list(repr(cell) if cell else "empty cells" for cell in sorted(unknown_cells))
                raise UserError(
                    t"{self._table.format_location(line_number)}: {class_names[index]!r} is {value}, but must be 0 "
                    t"or 1. Correct the cell, list the label columns in data.label_column, or map {values} to 0 or "
                    t"1, as in {Setting('data.value_map', value_map)}."
                )
        return labels


def _is_file_name(cell: str) -> bool:
    return has_image_suffix(cell) or ("?" in cell and has_image_suffix(cell.partition("?")[0]))


def _is_minus_one(cell: str) -> bool:
    return bool(_MINUS_ONE_PATTERN.fullmatch(cell))


def _is_decimal_number(cell: str) -> bool:
    return bool(
        re.fullmatch(r"\W?(\d{1,3}[,.'’ ](\d{3}[,.'’ ])*)?\d*[.,]\d+(e[-+]?\d+)? ?\D{0,4}", cell, re.IGNORECASE)
    )


@functools.lru_cache(maxsize=256)
def _parse_boolean(cell: str) -> bool | None:
    return _BOOLEAN_BY_TEXT.get(re.sub(r"[.,]0+(e[-+]?0+)?$", "", cell.casefold()))


def normalize_label_cell(cell: str) -> str:
    """Return the label in `cell`. Unless the cell is escaped, `3.0` becomes `3`, since spreadsheets add the `.0`."""
    text = unescape_cell(cell)
    label = _replace_control_characters(text)
    return re.sub(r"^(-?\d+)\.0$", r"\1", label) if text == cell else label


def _replace_control_characters(text: str) -> str:
    """Remove them from the ends of `text`, and replace each run inside it with a space."""
    return " ".join(filter(None, _CONTROL_PATTERN.split(text)))


def _parse_label_list(cell: str) -> set[str] | None:
    """Return the names in a cell such as `["a", "b"]`, `['a']` or `{"choices": ["a"]}`, or else None."""
    if not cell.startswith(("[", "{")) or len(cell) > 10_000:
        return None
    try:
        value = ast.literal_eval(cell) if cell.startswith("['") else json.loads(cell)
    except ValueError, SyntaxError, RecursionError, MemoryError:
        return None
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return {_replace_control_characters(str(item)).strip() for item in value}
    return None
