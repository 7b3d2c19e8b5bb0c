"""Discovery of the tables in the data, and their classification by what they provide."""

import functools
import os
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.common.errors import UserError, suggest_closest
from pipeline.config import DataConfig
from pipeline.data.decode import has_image_suffix
from pipeline.data.readers import sheets
from pipeline.data.readers.auxiliary_images import find_auxiliary_images
from pipeline.data.readers.detection_formats import read_yolo_rows
from pipeline.data.readers.locate import ImageIndex, LocatedTable
from pipeline.data.readers.name_patterns import has_label_word, is_split_name, parse_split
from pipeline.data.readers.table import (
    MissingImageColumnError,
    Table,
    get_label_column_names,
    is_image_column_name,
    parse_sheet,
    read_label_tables,
)
from pipeline.data.readers.walk import get_basename, get_parent, get_stem, list_images

OUTPUT_FILE_PATTERN = re.compile(r"submission|prediction|suspects|corrections|left_out", re.IGNORECASE)
_COCO_KEY_PATTERN = re.compile(r'"(categories|category_id|file_name)"')
_CELL_BOUNDARY_PATTERN = re.compile(r"[,;\t|\"']")


@dataclass
class AnnotationTables:
    label_tables: list[LocatedTable] = field(default_factory=list)
    split_tables: list[LocatedTable] = field(default_factory=list)  # these provide only splits
    ambiguous_tables: list[LocatedTable] = field(default_factory=list)  # the label column is not known
    legend_tables: list[LocatedTable] = field(default_factory=list)  # one image for each class
    unused: list[str] = field(default_factory=list)  # descriptions, for the manifest's notes
    deferred_errors: list[UserError] = field(default_factory=list)  # raised if nothing else provides labels
    fatal_errors: list[UserError] = field(default_factory=list)  # about files that are clearly label tables
    parsed_files: set[str] = field(default_factory=set)  # relative to the data root

    @property
    def used_tables(self) -> list[LocatedTable]:
        return self.label_tables + self.split_tables

    def merge_labels(self) -> dict[str, str]:
        return {path: label for located in self.label_tables for path, label in located.labels.items()}

    def add_table(self, located: LocatedTable) -> None:
        if located.table.label_columns:
            self.label_tables.append(located)
        elif located.table.label_candidates:
            self.ambiguous_tables.append(located)
        else:
            self.add_without_labels(located)

    def add_without_labels(self, located: LocatedTable) -> None:
        """Use only the splits of `located`, if it has any."""
        if located.table.split or located.table.split_column:
            self.split_tables.append(located)
            if located.table.label_candidates or located.table.label_columns:
                self.unused.append(f"all but the splits of {located.name}")
        else:
            self.unused.append(located.name)


def read_table_source(file: Path, data: DataConfig, task: str) -> AnnotationTables:
    """Read the table that was passed as the data. Its directory is the data root."""
    root = file.parent
    get_index = functools.cache(functools.partial(_build_image_index, root))
    get_image_directory = functools.cache(lambda: _resolve_image_directory(root, "", data))
    file_tables = read_label_tables(file, data, task, lambda cell: get_index(get_image_directory()).has_image(cell))
    has_absolute_paths = any(Path(row.name).is_absolute() for table in file_tables for row in table.rows[:9])
    has_image_directory = (root / (data.image_folder or "")).is_dir()  # optional with absolute paths
    directory = "" if has_absolute_paths and not has_image_directory else get_image_directory()
    if not any(table.label_columns for table in file_tables):
        raise make_missing_labels_error(file_tables[0], data)
    tables = AnnotationTables()
    for table in file_tables:
        tables.add_table(get_index(directory).locate_table(table, table.format_name(file.name), table.split, directory))
    if not any(any(located.paths) for located in tables.label_tables):
        raise _make_no_match_error(tables.label_tables[0])
    return tables


def discover_tables(root: Path, files: list[str], images: list[str], data: DataConfig, task: str) -> AnnotationTables:
    """Read every table among `files` that refers to `images`. Both are relative to `root`."""
    tables = AnnotationTables()
    candidates = [path for path in files if path.lower().endswith(sheets.TABLE_SUFFIXES + sheets.UNSUPPORTED_SUFFIXES)]
    if not candidates:
        return tables
    root_index = ImageIndex(root, lambda: images)
    get_index = functools.cache(functools.partial(_build_image_index, root))
    image_names = {*map(get_stem, images), *map(get_basename, images)}
    sidecars = {path for path in candidates if get_stem(path) in image_names and not parse_split(get_stem(path))}
    if sidecars and (rows := read_yolo_rows(root, files, images)):
        sheet = sheets.Sheet("", ["path", "labels"], list(enumerate(rows, 1)), unit="item")
        table = parse_sheet(root / "labels", sheet, data, task)
        tables.add_table(root_index.locate_table(table, "the YOLO label files", "", ""))
    elif sidecars:
        tables.unused.append(f"{len(sidecars):,} files that are each named after an image")
    correction_files = set(map(os.path.realpath, data.corrections))
    for path in candidates:
        if path in sidecars or os.path.realpath(root / path) in correction_files:
            continue
        file_tables = _try_read_tables(root / path, root_index, tables, data, task)
        if not file_tables:
            tables.unused.append(path)
        for table in file_tables:
            tables.parsed_files.add(path)
            directory = _resolve_image_directory(root, get_parent(path), data)
            split = table.split or _infer_table_split(path, images)
            index = get_index(directory) if data.image_folder else root_index
            _classify_table(index.locate_table(table, table.format_name(path), split, directory), tables, len(images))
    _discard_coincidental_matches(tables)
    return tables


def _resolve_image_directory(root: Path, table_directory: str, data: DataConfig) -> str:
    """Return the directory, relative to `root`, at which a table's paths start."""
    if not data.image_folder:
        return table_directory
    for base_directory in (root / table_directory, root):
        if (base_directory / data.image_folder).is_dir():
            path = Path(os.path.relpath(base_directory / data.image_folder, root)).as_posix()
            return "" if path == "." else path
    raise UserError(f"data.image_folder is {data.image_folder!r}, but {root / data.image_folder} is not a directory.")


def _build_image_index(root: Path, directory: str) -> ImageIndex:
    def list_sample_images() -> list[str]:
        images = [posixpath.join(directory, path) for path in list_images(root / directory)]
        auxiliary_paths = find_auxiliary_images(root, images).reason_by_path
        return [path for path in images if path not in auxiliary_paths]

    return ImageIndex(root, list_sample_images)


def _infer_table_split(table_path: str, images: list[str]) -> str:
    """Return the split that a table's directories name. A directory that contains all `images` names none."""
    directory = get_parent(table_path)
    while directory and not is_split_name(get_basename(directory)):
        directory = get_parent(directory)
    if not directory or all(image.startswith(f"{directory}/") for image in images):
        return ""
    return parse_split(get_basename(directory))


def _try_read_tables(
    file: Path, index: ImageIndex, tables: AnnotationTables, data: DataConfig, task: str
) -> list[Table]:
    """Return the tables in `file`, if any. It may be unrelated to the images, so errors are stored in `tables`."""
    suffix = file.suffix.lower()
    is_label_file = has_label_word(file.stem)
    if suffix in sheets.UNSUPPORTED_SUFFIXES:
        if is_label_file or "label" in file.stem or suffix not in sheets.GENERIC_DATA_SUFFIXES:
            tables.deferred_errors.append(sheets.make_unsupported_format_error(file))
        return []
    if OUTPUT_FILE_PATTERN.search(file.stem):
        return []
    is_binary = suffix in (*sheets.WORKBOOK_SUFFIXES, ".parquet")
    lines = [] if is_binary else sheets.read_preview_lines(file)[:200]
    image_fraction = sum(_mentions_image(line, index) for line in lines) / max(1, len(lines))
    if suffix in sheets.CSV_SUFFIXES:
        cells = (cell for line in lines[:30] for cell in _CELL_BOUNDARY_PATTERN.split(line))
        is_likely_table = image_fraction > 0 or any(map(is_image_column_name, cells))
    elif suffix.endswith(("json", "jsonl")):
        is_likely_table = image_fraction > 0 or any(map(_COCO_KEY_PATTERN.search, lines))
    else:
        is_likely_table = is_binary or image_fraction >= 0.5
    if not (is_likely_table or data.path_column):
        return []
    try:
        return read_label_tables(file, data, task, index.has_image)
    except MissingImageColumnError as error:
        if is_likely_table:
            tables.deferred_errors.append(error)
    except UserError as error:
        if (
            is_label_file
            or isinstance(error, sheets.UnevaluatedFormulaError)
            or (image_fraction >= 0.5 and suffix != ".json")
        ):
            tables.fatal_errors.append(error)
        else:
            tables.deferred_errors.append(error)
    return []


def _mentions_image(line: str, index: ImageIndex) -> bool:
    cells = [cell.strip() for cell in (*_CELL_BOUNDARY_PATTERN.split(line, 60), *line.split(None, 2)[:2])]
    return any(cell and (has_image_suffix(cell) or index.has_image(cell)) for cell in cells)


def _classify_table(located: LocatedTable, tables: AnnotationTables, image_count: int) -> None:
    table = located.table
    distinct_label_count = len({row.label for row in table.rows})
    if table.label_columns and not located.split and distinct_label_count == len(table.rows) < image_count / 2:
        tables.legend_tables.append(located)
        tables.deferred_errors.append(
            UserError(f"{table.title} labels few of the images. To use it, pass it as the data.")
        )
        tables.unused.append(located.name)
    elif any(located.paths) and table.label_columns and not table.has_explicit_labels and distinct_label_count == 1:
        tables.add_without_labels(located)  # a constant column is metadata
    elif any(located.paths) or located.ambiguity_error:
        tables.add_table(located)
    else:
        tables.unused.append(located.name)
        if table.label_columns or table.label_candidates:
            is_fatal = table.has_explicit_labels and table.has_explicit_paths and located.split in ("", "train")
            errors = tables.fatal_errors if is_fatal else tables.deferred_errors
            errors.append(_make_no_match_error(located))


def _discard_coincidental_matches(tables: AnnotationTables) -> None:
    """Keep a test table whose own images are missing from matching training images that have the same ids."""
    training_paths = {
        path for located in tables.label_tables if located.split in ("", "train") for path in located.paths
    }
    for located in tables.used_tables + tables.ambiguous_tables:
        if located.split != "test" or located.table.has_explicit_paths or not located.uses_training_images:
            continue
        if sum(path in training_paths for path in located.paths) > len(located.paths) / 2:
            located.paths = [None] * len(located.paths)


def _make_no_match_error(located: LocatedTable) -> UserError:
    table = located.table
    return located.ambiguity_error or UserError(
        f"No row of {table.title}, such as {table.rows[0].name!r}, names a labelled image in {table.file.parent} or "
        "below. Set data.image_folder to the images' directory, or data.path_column to the column that names them."
    )


def make_missing_labels_error(table: Table, data: DataConfig) -> UserError:
    if not data.label_column:
        return table.make_unknown_column_error("label")
    name = get_label_column_names(data)[0]
    hint = "It is empty." if name in table.sheet.header else suggest_closest(name, table.sheet.header)
    return UserError(f"data.label_column is {name!r}, but {table.title} has no labels in such a column. {hint}")
