"""Consistency checks between the tables in the data, and between the tables and the images' paths."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from pipeline.common.errors import Message, Setting, UserError, format_list
from pipeline.config import DataConfig
from pipeline.data.manifest import SPLIT_NAMES
from pipeline.data.readers.annotation_tables import AnnotationTables, make_missing_labels_error
from pipeline.data.readers.directories import TABLE_LAYOUT, PathAnnotations
from pipeline.data.readers.locate import LocatedTable
from pipeline.data.readers.name_patterns import (
    are_integers,
    are_shard_or_subject_names,
    has_label_word,
    is_split_name,
    is_trainval_name,
    remove_split_words,
)
from pipeline.data.readers.sheets import CSV_SUFFIXES
from pipeline.data.readers.table import is_one_to_one
from pipeline.tasks import LABEL_SEPARATOR


def reconcile_tables(root: Path, tables: AnnotationTables, annotations: PathAnnotations, data: DataConfig) -> None:
    """Keep in `tables.label_tables` only tables consistent with each other and with `annotations`, or raise."""
    if data.layout in ("auto", "table") and not data.label_pattern:
        fallback_hint: Message = ""
        path_classes = annotations.get_class_names()
        if len(path_classes) > 1 and not are_shard_or_subject_names(path_classes):
            fallback_hint = t" To use the {annotations.source} instead, add {annotations.get_layout_setting()}."
        if tables.fatal_errors:
            raise UserError(t"{tables.fatal_errors[0]}{fallback_hint}")
        _merge_per_class_lists(tables)
        _resolve_table_conflicts(root, tables, fallback_hint)
        _resolve_ambiguous_tables(tables, annotations, data, fallback_hint)
        if not tables.label_tables:
            _check_table_not_required(tables, data)
        elif data.layout == "auto":
            _compare_with_paths(root, tables, annotations)
    else:
        for located in tables.label_tables + tables.ambiguous_tables:
            tables.add_without_labels(located)
        tables.label_tables = []
    for located in tables.used_tables:
        if located.ambiguity_error:
            raise located.ambiguity_error


def _merge_per_class_lists(tables: AnnotationTables) -> None:
    """Rewrite lists such as `cat_train.txt`, in which 1 marks the class and -1 its absence, as sets of labels."""
    lists = [
        located
        for located in tables.label_tables
        if not located.table.sheet.has_header and {"-1"} <= set(located.labels.values()) <= {"-1", "0", "1"}
    ]
    class_names = {located: remove_split_words(located.table.file.stem) for located in lists}
    if len(set(class_names.values())) < 2:
        return
    names_by_path = defaultdict(set)
    for located in lists:
        if "0" in located.labels.values():
            raise UserError(
                t"{located.table.title} lists one class as 1 or -1, but also has the value 0. "
                t"Map it to one of them, as in {Setting('data.value_map', {'0': '1'})}."
            )
        for path, label in located.labels.items():
            if label == "1":
                names_by_path[path].add(class_names[located])
    for located in lists:
        located.table.label_columns = sorted(set(class_names.values()))
        located.table.has_label_sets = True
        located.table.rows = [
            row._replace(label=LABEL_SEPARATOR.join(sorted(names_by_path[path or ""])))
            for row, path in zip(located.table.rows, located.paths)
        ]
        del located.labels  # invalidates the cached property


def _get_priority(located: LocatedTable) -> int:
    if located.table.has_explicit_labels:
        return 2
    return 1 if has_label_word(located.table.file.stem) else 0


def _has_integer_labels(located: LocatedTable) -> bool:
    return are_integers(located.labels.values())


def _resolve_table_conflicts(root: Path, tables: AnnotationTables, fallback_hint: Message) -> None:
    """Of two tables that disagree, keep the one with the higher priority. Raise if their priorities are equal."""
    accepted: list[LocatedTable] = []
    table_by_path: dict[str, LocatedTable] = {}
    for located in sorted(tables.label_tables, key=lambda table: (-_get_priority(table), _has_integer_labels(table))):
        conflicting = _find_conflicting_table(located, accepted, table_by_path)
        if not conflicting:
            accepted.append(located)
            table_by_path |= {path: located for path in located.labels if path not in table_by_path}
        elif _get_priority(located) < _get_priority(conflicting) or _are_equivalent_encodings(located, conflicting):
            tables.add_without_labels(located)
        else:
            largest = max(conflicting, located, key=lambda table: len(table.labels))
            raise UserError(
                t"{root} has several label tables that disagree: {conflicting.name} and {located.name}. "
                t"Pass one of them as the data, such as {largest.table.file}.{fallback_hint}"
            )
    tables.label_tables = sorted(accepted, key=lambda located: located.name)


def _find_conflicting_table(
    located: LocatedTable, accepted: list[LocatedTable], table_by_path: dict[str, LocatedTable]
) -> LocatedTable | None:
    labels = located.labels
    mismatches = [path for path, label in labels.items() if table_by_path.get(path, located).labels[path] != label]
    if mismatches:
        conflicting = table_by_path[mismatches[0]]
        # A few images that are in two splits with different labels are excluded later.
        if conflicting.split == located.split or len(mismatches) > len(labels) / 10:
            return conflicting
    if accepted and labels and located.table.label_columns != accepted[0].table.label_columns:
        class_names = {label for table in accepted for label in table.labels.values()}
        if class_names.isdisjoint(labels.values()):
            return accepted[0]
    return None


def _are_equivalent_encodings(first: LocatedTable, second: LocatedTable) -> bool:
    """Return whether one table has the class indices for the other's class names."""
    shared_paths = [path for path in first.labels if path in second.labels]
    if not shared_paths or _has_integer_labels(first) == _has_integer_labels(second):
        return False
    return is_one_to_one([first.labels[path] for path in shared_paths], [second.labels[path] for path in shared_paths])


def _resolve_ambiguous_tables(
    tables: AnnotationTables, annotations: PathAnnotations, data: DataConfig, fallback_hint: Message
) -> None:
    """Ignore a table with an unknown label column only if other labels are clear, or if it repeats them."""
    label_by_path = annotations.labels | tables.merge_labels()
    for located in tables.ambiguous_tables:
        label_by_row = {index: label_by_path[path] for index, path in enumerate(located.paths) if path in label_by_path}
        labels = list(label_by_row.values())
        repeats_labels = len(set(labels)) > 1 and any(
            is_one_to_one(labels, [cells[index] for index in label_by_row])
            for cells in located.table.label_candidates.values()
        )
        expects_labels = has_label_word(located.table.file.stem) or data.layout == "table" or data.label_column
        can_ignore = (
            tables.label_tables
            or (located.split in ("val", "test") and not labels)
            or (repeats_labels and data.layout == "auto")
            or (annotations.has_clear_classes() and not expects_labels)
        )
        if not can_ignore:
            raise UserError(t"{make_missing_labels_error(located.table, data)}{fallback_hint}")
        tables.add_without_labels(located)


def _check_table_not_required(tables: AnnotationTables, data: DataConfig) -> None:
    """Raise if `data` requires a label table. The caller has found none."""
    if not (data.layout == "table" or data.label_column or data.path_column):
        return
    if tables.split_tables:
        raise make_missing_labels_error(tables.split_tables[0].table, data)
    if tables.deferred_errors:
        raise tables.deferred_errors[0]
    requirement = "data.layout is 'table'" if data.layout == "table" else "A column is named in the settings"
    raise UserError(f"{requirement}, but no table in the data has such labels.")


def _compare_with_paths(root: Path, tables: AnnotationTables, annotations: PathAnnotations) -> None:
    """Raise if the paths contradict the label tables, or are as likely to provide the classes."""
    path_classes = annotations.get_class_names()
    if annotations.ambiguity_error or len(path_classes) < 2:
        return
    label_by_path = tables.merge_labels()
    shared_paths = [path for path in label_by_path if path in annotations.labels]
    table_labels = [label_by_path[path] for path in shared_paths]
    path_labels = [annotations.labels[path] for path in shared_paths]
    if table_labels == path_labels:
        return
    is_same_partition = is_one_to_one(table_labels, path_labels)
    table_classes = set(table_labels)
    has_csv_header = any(
        located.table.sheet.has_header and located.table.file.suffix.lower() in CSV_SUFFIXES
        for located in tables.label_tables
    )
    are_class_indices = are_integers(table_classes) and table_classes == set(label_by_path.values())
    if is_same_partition and are_class_indices and not has_csv_header:
        _rename_labels(tables, dict(zip(table_labels, path_labels)))
        return
    path_setting = annotations.get_layout_setting()
    hint = t"Choose with {TABLE_LAYOUT} or {path_setting}."
    if annotations.source == "directories":
        for path, label, directory in zip(shared_paths, table_labels, path_labels):
            if directory in table_classes and directory != label and directory not in re.split(r"[|;,+ ]+", label):
                name = next(located.name for located in tables.label_tables if path in located.labels)
                raise UserError(t"{path} is in the directory {directory!r}, but {name} labels it {label!r}. {hint}")
    if is_same_partition or not annotations.has_clear_classes():
        return
    located = next(located for located in tables.label_tables if not located.labels.keys().isdisjoint(shared_paths))
    table = located.table
    stem = table.file.stem
    description = f"the {annotations.source} ({format_list(path_classes)})"
    if not (table.has_explicit_labels or table.split_column or has_label_word(stem) or is_split_name(stem)):
        columns = format_list(map(repr, table.label_columns))
        raise UserError(
            t"In {root}, the classes could be {description} or the column {columns} of {located.name} "
            t"({format_list(sorted(table_classes))}). {hint}"
        )
    tables.unused.append(f"{description}, which {path_setting} selects as the classes")


def _rename_labels(tables: AnnotationTables, name_by_label: dict[str, str]) -> None:
    for located in tables.label_tables:
        located.table.rows = [
            row._replace(label=row.label and name_by_label.get(row.label, row.label)) for row in located.table.rows
        ]
        del located.labels  # invalidates the cached property


def merge_table_splits(tables: AnnotationTables) -> tuple[dict[str, str], list[str]]:
    """Return the split that the tables give each path, and notes. An image in two splits gets the held-out one."""
    has_several_splits = len({located.split for located in tables.used_tables} - {""}) > 1
    assignments = []
    for located in tables.used_tables:
        default_split = located.split if has_several_splits or located.split != "train" else ""
        for row, path in zip(located.table.rows, located.paths):
            if path and (split := row.split or default_split):
                assignments.append((split, path, located))
    assignments.sort(key=lambda assignment: -SPLIT_NAMES.index(assignment[0]))
    split_by_path: dict[str, str] = {}
    conflict_counts = Counter[LocatedTable]()
    for split, path, located in assignments:
        final_split = split_by_path.setdefault(path, split)
        if final_split != split and not (final_split == "val" and is_trainval_name(located.name)):
            conflict_counts[located] += 1
    for located, count in conflict_counts.items():
        if located.table.split and count > len(located.paths) / 2:
            names = format_list((table.name for table in tables.used_tables), 6)
            raise UserError(
                f"Most images of {located.table.title} are also listed for another split, as if the lists were "
                f"several folds: {names}. Keep one list for each split in the data directory."
            )
    note = f"{conflict_counts.total():,} images are listed for two splits, and are used only in the held-out one."
    return split_by_path, [note] if conflict_counts else []
