"""Reading a data source into a manifest, in which every image has a label or a reason for its exclusion."""

import posixpath
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from string.templatelib import Interpolation, Template
from typing import Any

from pipeline.common.errors import Argument, UserError, format_command, format_list
from pipeline.config import DataConfig
from pipeline.data.manifest import ExcludedSample, Manifest, NoLabelsError, Sample
from pipeline.data.readers.advice import remove_failing_hints
from pipeline.data.readers.annotation_tables import (
    OUTPUT_FILE_PATTERN,
    AnnotationTables,
    discover_tables,
    read_table_source,
)
from pipeline.data.readers.archive import ARCHIVE_SUFFIXES, get_extracted_directory, is_archive
from pipeline.data.readers.auxiliary_images import find_auxiliary_images
from pipeline.data.readers.directories import (
    CLASSES_LAYOUT,
    DIRECTORIES_LAYOUT,
    MAX_UNUSED_FRACTION,
    NAMES_LAYOUT,
    TABLE_LAYOUT,
    PathAnnotations,
    infer_directory_labels,
)
from pipeline.data.readers.file_names import apply_file_name_labels
from pipeline.data.readers.name_patterns import has_unlabelled_word, parse_split, parse_word_set
from pipeline.data.readers.parquet import find_image_parquet_files, get_extracted_images
from pipeline.data.readers.plausibility import check_class_names, check_unread_files, find_image_mentions
from pipeline.data.readers.reconciliation import merge_table_splits, reconcile_tables
from pipeline.data.readers.sheets import TABLE_SUFFIXES, UNSUPPORTED_SUFFIXES, make_unsupported_format_error
from pipeline.data.readers.tree import build_tree, infer_splits
from pipeline.data.readers.walk import (
    Inventory,
    build_inventory,
    get_basename,
    get_parent,
    get_stem,
    list_top_level_images,
)
from pipeline.data.targets import infer_task

_EXPECTED_SOURCE = "Expected a directory with a subdirectory for each class, a label table, or an archive of either."
_MIN_UNUSED_COUNT = 5  # fewer unused images are never an error
_MISSING_FILE_REASON = "a row without a file"
_MISSING_ROW_REASON = "a file without a row"
# Image formats that Pillow does not decode. A class with only such files counts as lost.
_UNSUPPORTED_IMAGE_SUFFIXES = tuple(parse_word_set(".nii .jxl .exr .hdr .raw .dng .cr2 .cr3 .nef .arw .orf .raf"))
_DOCUMENT_SUFFIXES = (".pdf", ".svg", ".eps")  # more often papers and logos than samples
_NON_LABEL_SUFFIXES = (*ARCHIVE_SUFFIXES, *_UNSUPPORTED_IMAGE_SUFFIXES, ".db", ".ini", ".log", ".ipynb", ".mp4", ".mov")
_MAX_SCANNED_FILES = 50


def check_data_source(source: Path) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist. {_EXPECTED_SOURCE}")


def check_outside_data(output_path: Path, source: Path | None, parameter_name: str) -> None:
    """Raise if `output_path`, the value of the service parameter `parameter_name`, is inside `source`."""
    if source and source.is_dir() and output_path.resolve().is_relative_to(source.resolve()):
        raise UserError(
            t"{output_path} is inside the data, which stagefit never writes to. "
            t"Set {Argument(parameter_name)} to a path outside it."
        )


def get_data_root(source: Path) -> Path:
    """Return the directory that the image paths are relative to. Archives and embedded images go into the cache."""
    check_data_source(source)
    path = get_extracted_directory(source) if is_archive(source) else source
    if parquet_files := find_image_parquet_files(path):
        return get_extracted_images(parquet_files)
    return path if path.is_dir() else path.parent


def read_manifest(
    source: Path, data: DataConfig, task: str = "auto", strict: bool = True, corrected_paths: Collection[str] = ()
) -> Manifest:
    """Return the labelled images of a directory, a label table or an archive, with any splits that it defines.

    Unless `strict`, `data` may name classes that are absent. `corrected_paths` get their labels from corrections, so
    they do not count as unused. The settings that an error suggests have been tried.
    """
    root = get_data_root(source)

    def read_with_settings(settings: dict[str, Any]) -> Manifest:
        updates = {key.removeprefix("data."): value for key, value in settings.items() if key != "task"}
        updated_data = data.model_copy(update=updates)
        return _read_source(source, root, updated_data, settings.get("task", task), strict, corrected_paths)

    try:
        return read_with_settings({})
    except UserError as error:
        raise remove_failing_hints(error, read_with_settings) from None


def _read_source(
    source: Path, root: Path, data: DataConfig, task: str, strict: bool, corrected_paths: Collection[str]
) -> Manifest:
    suffix = source.suffix.lower()
    if root == source:
        manifest, tables = _read_directory(root, data, task, strict, corrected_paths)
    elif root != source.parent:
        try:
            manifest, tables = _read_directory(root, data, task, strict, corrected_paths)
        except UserError as error:  # the user knows the archive, not its directory in the cache
            raise _replace_in_message(error, str(root), str(source)) from None
    elif suffix in TABLE_SUFFIXES:
        manifest, tables = _read_table_file(source, data, task)
    elif suffix in UNSUPPORTED_SUFFIXES:
        raise make_unsupported_format_error(source)
    else:
        raise UserError(f"{source} is not a directory, a table or an archive. {_EXPECTED_SOURCE}")
    if not manifest.samples:
        raise UserError(f"Found no labelled images in {source}. {_EXPECTED_SOURCE}")
    if data.group_column:
        _check_group_column(source, tables, data.group_column)
    infer_task(manifest, tables.label_tables, data, task, strict)
    return manifest


def _replace_in_message(error: UserError, old: str, new: str) -> UserError:
    """Return `error` with `old` replaced by `new` in its text, and with the same hints."""
    parts = (part.replace(old, new) if isinstance(part, str) else Interpolation(part, "hint") for part in error.parts)
    return type(error)(Template(*parts))


def _check_group_column(source: Path, tables: AnnotationTables, group_column: str) -> None:
    if not tables.label_tables:
        raise UserError(f"data.group_column is {group_column!r}, but {source} has no such values.")
    for located in tables.label_tables:
        if not any(row.group for row in located.table.rows):
            raise UserError(f"data.group_column is {group_column!r}, but {located.table.title} has no such values.")


def _read_table_file(file: Path, data: DataConfig, task: str) -> tuple[Manifest, AnnotationTables]:
    root = file.parent
    tables = read_table_source(file, data, task)
    listed_paths = _collect_listed_paths(tables)
    annotations = PathAnnotations(splits=infer_splits(sorted(listed_paths)))
    reconcile_tables(root, tables, annotations, data.model_copy(update={"layout": "table", "label_pattern": None}))
    manifest = _build_manifest(root, tables, annotations)
    for directory in sorted({posixpath.dirname(sample.path) for sample in manifest.samples}):
        for name in list_top_level_images(root / directory):
            if (path := posixpath.join(directory, name)) not in listed_paths:
                manifest.excluded.append(ExcludedSample(path, _MISSING_ROW_REASON, labelled=False))
    path_by_name = {get_basename(path): path for path in listed_paths}
    split_lists = [path for path in sorted(root.glob("*.txt")) if path != file and parse_split(path.stem)]
    tables.unused += [path.name for path in split_lists if find_image_mentions(path, path_by_name, min_count=1)]
    _add_unused_note(manifest, tables.unused)
    return manifest, tables


def _read_directory(
    root: Path, data: DataConfig, task: str, strict: bool, corrected_paths: Collection[str]
) -> tuple[Manifest, AnnotationTables]:
    inventory = build_inventory(root)
    auxiliary = find_auxiliary_images(root, inventory.images)
    images = [path for path in inventory.images if path not in auxiliary.reason_by_path]
    copy_prefixes = tuple(f"{directory}/" for directory in auxiliary.copied_directories)
    other_files = [path for path in inventory.other_files if not path.startswith(copy_prefixes)]
    archives = [path for path in other_files if path.lower().endswith(ARCHIVE_SUFFIXES)]
    annotations = apply_file_name_labels(root, images, infer_directory_labels(root, images, data.layout), data)
    if data.layout == "splits" and not annotations.splits:
        raise UserError(f"data.layout is 'splits', but {root} has no directory such as train or test.")
    if data.layout in ("classes", "splits"):
        tables = AnnotationTables()
    else:
        tables = discover_tables(root, other_files, images, data, task)
    reconcile_tables(root, tables, annotations, data)
    if task == "anomaly" and not (annotations.labels or annotations.ambiguity_error or tables.label_tables):
        normal_images = [path for path in images if annotations.splits.get(path, "train") == "train"]
        if not tables.deferred_errors:
            annotations.labels = dict.fromkeys(normal_images, data.normal_class or "good")
            annotations.notes.append("The images have no labels, so all count as normal.")
    if not tables.label_tables:
        _check_path_labels(root, annotations, tables, images, data)
        if strict and data.layout == "auto" and not data.label_pattern:
            check_unread_files(root, _select_unread_files(other_files, tables, data), annotations)
            check_class_names(root, annotations)
        if archives and not images:
            raise UserError(f"{root} has no images. Pass {root / archives[0]} as the data, or unpack the archives.")
    manifest = _build_manifest(root, tables, annotations)
    manifest.mask_paths = auxiliary.mask_paths
    used_paths = {sample.path for sample in manifest.samples} | manifest.unlabelled.keys()
    unused_paths = _exclude_unlabelled_images(manifest, tables, annotations, images, used_paths, corrected_paths)
    max_unused_count = MAX_UNUSED_FRACTION * (len(unused_paths) + len(used_paths))
    if data.layout == "auto" and len(unused_paths) >= _MIN_UNUSED_COUNT and len(unused_paths) > max_unused_count:
        raise _make_unused_images_error(manifest, tables, annotations, unused_paths, len(images))
    for path, reason in auxiliary.reason_by_path.items():
        if path not in used_paths:
            manifest.excluded.append(ExcludedSample(path, reason, labelled=False))
    if not tables.label_tables:
        _report_empty_classes(manifest, annotations, inventory)
    _add_unused_note(manifest, tables.unused + archives)
    return manifest, tables


def _select_unread_files(files: list[str], tables: AnnotationTables, data: DataConfig) -> list[str]:
    """Return the `files` that could hold labels and were not parsed, outermost first."""
    correction_names = {Path(path).name for path in data.corrections}
    unread_files = [
        path
        for path in files
        if path not in tables.parsed_files
        and get_basename(path) not in correction_names
        and not OUTPUT_FILE_PATTERN.search(get_stem(path))
        and not path.lower().endswith(_NON_LABEL_SUFFIXES)
    ]
    return sorted(unread_files, key=lambda path: path.count("/"))[:_MAX_SCANNED_FILES]


def _check_path_labels(
    root: Path, annotations: PathAnnotations, tables: AnnotationTables, images: list[str], data: DataConfig
) -> None:
    """Raise unless the paths provide reliable labels for `images`."""
    if annotations.ambiguity_error:
        raise annotations.ambiguity_error
    is_layout_explicit = data.layout != "auto" or data.label_pattern
    if tables.deferred_errors and not (annotations.has_clear_classes() or is_layout_explicit):
        message = t"{tables.deferred_errors[0]}"
        if annotations.labels:
            message += t" To use the {annotations.source}, add {annotations.get_layout_setting()}."
        raise UserError(message)
    if images and not annotations.labels:
        raise NoLabelsError(
            t"{root} has {len(images):,} images, such as {images[0]}, but no class directories and no label table. "
            t"{_EXPECTED_SOURCE} If the labels are a part of the file names, set data.label_pattern. "
            t"If they are the file names without their numbers, use {NAMES_LAYOUT}. "
            t"If its subdirectories are the classes, use {CLASSES_LAYOUT}. "
            t"To label the images, run: {format_command('label', root, '--run', 'DIR')}"
        )


def _collect_listed_paths(tables: AnnotationTables) -> set[str]:
    return {path for located in tables.used_tables for path in located.paths if path}


def _collect_attributes(tables: AnnotationTables) -> dict[str, dict[str, str]]:
    attributes: dict[str, dict[str, str]] = {}
    for located in tables.used_tables:
        for name, cells in located.table.attributes.items():
            attributes.setdefault(name, {}).update((path, cell) for path, cell in zip(located.paths, cells) if path)
    return attributes


def _build_manifest(root: Path, tables: AnnotationTables, annotations: PathAnnotations) -> Manifest:
    """Combine the tables' labels with the paths' labels for the splits that no table covers."""
    manifest = Manifest(root, "", [])
    table_splits, split_notes = merge_table_splits(tables)
    table_samples = []
    for located in tables.label_tables:
        for row, path in zip(located.table.rows, located.paths):
            if path is None:
                manifest.excluded.append(ExcludedSample(row.name, _MISSING_FILE_REASON, labelled=bool(row.label)))
                continue
            # A directory such as `train` is a class, not a split, if the row has that label.
            is_class_directory = row.label and parse_split(row.label) and row.label in path.split("/")
            path_split = "" if is_class_directory else annotations.splits.get(path, "")
            sample = Sample(path, row.label or "", table_splits.get(path) or path_split, row.group)
            if row.label is None:
                manifest.unlabelled[path] = sample
            else:
                table_samples.append(sample)
    path_samples = [
        Sample(path, annotations.labels[path], table_splits.get(path) or annotations.splits.get(path, ""))
        for path in _select_path_labelled_images(tables, annotations, table_samples)
    ]
    manifest.samples = [*dict.fromkeys(table_samples), *path_samples]
    has_split_column = any(located.table.split_column for located in tables.used_tables)
    if len({sample.split for sample in manifest.samples}) == 1 and not has_split_column:
        manifest.samples = [sample._replace(split="") for sample in manifest.samples]
    _describe_sources(manifest, tables, annotations, table_splits, uses_path_labels=bool(path_samples))
    manifest.notes += split_notes
    manifest.attributes = _collect_attributes(tables)
    if path_samples:
        manifest.notes += annotations.notes
        for located in tables.split_tables:
            missing_names = (row.name for row, path in zip(located.table.rows, located.paths) if not path)
            manifest.excluded += [ExcludedSample(name, _MISSING_FILE_REASON) for name in missing_names]
    return manifest


def _select_path_labelled_images(
    tables: AnnotationTables, annotations: PathAnnotations, table_samples: list[Sample]
) -> list[str]:
    """Return the images whose labels come from their paths."""

    def get_split(path: str) -> str:
        return annotations.splits.get(path, "")

    if not tables.label_tables:
        listed_paths = _collect_listed_paths(tables)
        is_exhaustive = any(located.split == "train" or located.table.split_column for located in tables.split_tables)
        covered_splits = set(map(get_split, listed_paths)) if is_exhaustive else set()
        return [path for path in annotations.labels if path in listed_paths or get_split(path) not in covered_splits]
    table_paths = {sample.path for sample in table_samples}
    is_exhaustive = any(located.split not in ("val", "test") for located in tables.label_tables)
    covered_splits = set(map(get_split, table_paths)) if is_exhaustive else set()
    paths = [path for path in annotations.labels if path not in table_paths and get_split(path) not in covered_splits]
    shares_classes = not {annotations.labels[path] for path in paths}.isdisjoint(
        sample.label for sample in table_samples
    )
    return paths if shares_classes and not annotations.ambiguity_error else []


def _describe_sources(
    manifest: Manifest,
    tables: AnnotationTables,
    annotations: PathAnnotations,
    table_splits: dict[str, str],
    uses_path_labels: bool,
) -> None:
    """Set `manifest.layout`, and add a note on where the labels and the splits come from."""
    label_sources = []
    if tables.label_tables:
        table_names = format_list((located.name for located in tables.label_tables), 4)
        columns = tables.label_tables[0].table.label_columns
        noun = "columns" if len(columns) > 1 else "column"
        label_sources.append(f"the {noun} {format_list(map(repr, columns), 5)} of {table_names}")
        manifest.layout = f"the table {table_names}"
    if uses_path_labels:
        if annotations.source == "file names":
            label_sources.append("the file names")
            path_layout = "file names"
        else:
            parents = format_list(sorted(filter(None, annotations.class_parents)))
            label_sources.append(f"the directory names in {parents}" if parents else "the directory names")
            has_split_directories = annotations.splits and any(sample.split for sample in manifest.samples)
            path_layout = "split folders" if has_split_directories else "class folders"  # stored values
        manifest.layout = manifest.layout or path_layout
    split_description = _describe_splits(manifest.samples, tables, table_splits)
    manifest.notes.append(f"Labels come from {' and '.join(label_sources)}. {split_description}")


def _describe_splits(samples: list[Sample], tables: AnnotationTables, table_splits: dict[str, str]) -> str:
    splits = {sample.split for sample in samples} - {""}
    if not splits:
        return "The data names no splits."
    sources = []
    for located in tables.used_tables:
        if located.table.split_column:
            sources.append(f"the column {located.table.split_column!r} of {located.name}")
        elif located.split and any(path in table_splits for path in located.paths):
            sources.append(located.name)
    if any(sample.split and sample.path not in table_splits for sample in samples):
        sources.append("the words in the paths")
    missing_splits = [split for split in ("val", "test") if split not in splits]
    missing_note = f"; the data names no {' or '.join(missing_splits)} split" if missing_splits else ""
    return f"Splits come from {format_list(sources, 4)}{missing_note}."


def _get_default_exclusion_reason(tables: AnnotationTables, annotations: PathAnnotations) -> str:
    if not tables.label_tables and annotations.source == "file names":
        return "no label in its name"
    return _MISSING_ROW_REASON if tables.used_tables else "not in a class folder"


def _exclude_unlabelled_images(
    manifest: Manifest,
    tables: AnnotationTables,
    annotations: PathAnnotations,
    images: list[str],
    used_paths: set[str],
    corrected_paths: Collection[str],
) -> list[str]:
    """Add the `images` that are not used to `manifest.excluded`, and return those that have no specific reason."""
    root = manifest.root.absolute()
    absolute_paths = (Path(path) for path in (*used_paths, *corrected_paths) if path[:1] == "/" or path[1:2] == ":")
    relative_paths = {path.relative_to(root).as_posix() for path in absolute_paths if path.is_relative_to(root)}
    reasons: dict[str, str] = {}
    for located in tables.split_tables:
        reasons |= dict.fromkeys(filter(None, located.paths), "listed without a label")
    for located in tables.legend_tables:
        reasons |= dict.fromkeys(filter(None, located.paths), f"one for each class in {located.name}")
    default_reason = _get_default_exclusion_reason(tables, annotations)
    unused_paths = []
    held_out_counts = Counter[str]()
    for path in images:
        if path in used_paths or path in relative_paths:
            continue
        directory = get_parent(path)
        split = annotations.splits.get(path) or parse_split(get_stem(path))
        if path not in annotations.labels and (split in ("val", "test") or has_unlabelled_word(directory)):
            held_out_counts[directory or "."] += 1
            reasons[path] = "set aside, without a label"
        elif path not in reasons and path not in corrected_paths:
            unused_paths.append(path)
        manifest.excluded.append(ExcludedSample(path, reasons.get(path, default_reason), labelled=False))
    if held_out_counts:
        manifest.notes.append(
            f"{held_out_counts.total():,} images in {format_list(held_out_counts)} have no labels and are set aside."
        )
    return unused_paths


def _make_unused_images_error(
    manifest: Manifest,
    tables: AnnotationTables,
    annotations: PathAnnotations,
    unused_paths: list[str],
    image_count: int,
) -> UserError:
    path_setting = annotations.get_layout_setting()
    if tables.label_tables:
        setting = TABLE_LAYOUT
    elif tables.split_tables:
        setting = DIRECTORIES_LAYOUT
    else:
        setting = path_setting
    message = (
        t"{len(unused_paths):,} of the {image_count:,} images in {manifest.root} would be unused "
        t"({_get_default_exclusion_reason(tables, annotations)}), such as {format_list(unused_paths, 2)}. "
        t"{manifest.notes[0]} Continue without them with {setting}."
    )
    if class_names := sorted({annotations.labels[path] for path in unused_paths if path in annotations.labels}):
        message += t" Or take the classes {format_list(class_names)} from the {annotations.source} with {path_setting}."
    if tables.deferred_errors:
        message += t" Note that {tables.deferred_errors[0]}"
    return UserError(message)


def _report_empty_classes(manifest: Manifest, annotations: PathAnnotations, inventory: Inventory) -> None:
    """Add a note on the siblings of class directories that have no images, and exclude their unsupported files."""
    image_directories = {node.path for node in build_tree(inventory.images).iter_nodes()}
    class_names = set(annotations.labels.values())
    empty_directories = [
        directory
        for directory in inventory.directories
        if directory not in image_directories
        and get_parent(directory) in annotations.class_parents
        and get_basename(directory) not in class_names
    ]
    if not empty_directories:
        return
    manifest.notes.append(
        "These directories contain no image in a supported format, so are not classes: "
        f"{format_list(empty_directories, 5)}."
    )
    prefixes = tuple(f"{directory}/" for directory in empty_directories)
    for path in inventory.other_files:
        is_sample = path.lower().endswith(_UNSUPPORTED_IMAGE_SUFFIXES)
        if (is_sample or path.lower().endswith(_DOCUMENT_SUFFIXES)) and path.startswith(prefixes):
            manifest.excluded.append(ExcludedSample(path, "not an image in a supported format", labelled=is_sample))


def _add_unused_note(manifest: Manifest, descriptions: list[str]) -> None:
    if descriptions:
        manifest.notes.append(f"Not used: {format_list(descriptions, 8)}.")
