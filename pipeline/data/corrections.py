"""Tables of `path,label` that override the labels of a data source, which is never modified."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pipeline.common.errors import UserError
from pipeline.config import DataConfig
from pipeline.data.labels import fold_class_name, normalize_unicode
from pipeline.data.manifest import ExcludedSample, Manifest, Sample
from pipeline.data.readers.name_patterns import normalize_name
from pipeline.data.readers.sheets import read_sheets
from pipeline.data.readers.table import normalize_label_cell
from pipeline.data.readers.walk import RUN_MARKER
from pipeline.data.spreadsheet import unescape_cell
from pipeline.data.targets import parse_number
from pipeline.tasks import LABEL_SEPARATOR

EXCLUDE_LABEL = "(exclude)"
DATA_ROOTS_FILE = "data_roots.json"
"""Beside a run's stored tables: by table name, the data root at the time when the table was first applied."""
_COLUMNS = ("path", "label")


class CorrectionRow(NamedTuple):
    label: str
    location: str  # the file and the line, for error messages
    data_root: Path | None = None  # where the data was when a run first applied the row


class LabelChange(NamedTuple):
    path: str
    old: str | None  # None for an added image
    new: str | None  # None for an excluded image
    split: str = ""


def read_corrections(files: Iterable[str]) -> dict[str, CorrectionRow]:
    """Return the rows by image path as written, in order of application. A later row or file takes precedence."""
    rows: dict[str, CorrectionRow] = {}
    for file in map(Path, files):
        if not file.is_file():
            raise UserError(f"data.corrections names {file}, which is not a file. Restore it, or change the setting.")
        data_root = read_table_data_root(file)
        for sheet in read_sheets(file, _COLUMNS, lambda _: False):
            header = [normalize_name(name) for name in sheet.header]
            if not set(_COLUMNS) <= set(header):
                raise UserError(f"Invalid corrections table {file}: expected the header path,label.")
            for line_number, cells in sheet.lines:
                location = f"{file}, {sheet.unit} {line_number}"
                if any("\n" in cell and sheet.delimiter in cell for cell in cells):
                    raise UserError(f"{location} has an unclosed quote that spans the following rows. Remove it.")
                path = unescape_cell(cells[header.index("path")])
                rows.pop(path, None)  # moves a repeated path to the end
                rows[path] = CorrectionRow(normalize_label_cell(cells[header.index("label")]), location, data_root)
    return rows


def read_table_data_root(table_path: Path) -> Path | None:
    """Return the data root at the time when a run first applied the table, or None if no run stores it."""
    roots_path = table_path.with_name(DATA_ROOTS_FILE)
    marker_path = table_path.parent.parent / RUN_MARKER
    try:
        if roots_path.is_file():
            root = json.loads(roots_path.read_bytes()).get(table_path.name)
            return Path(root) if root else None
        if marker_path.is_file():  # format 2 records only where the data source was last seen
            source = Path(json.loads(marker_path.read_bytes())["data"])
            return source.parent if source.suffix and not source.is_dir() else source
    except ValueError, KeyError, AttributeError:
        raise UserError(f"{roots_path} or {marker_path} is damaged: expected a JSON object. Restore it.") from None
    return None


def relocate_path(path: str, old_anchor: Path | None, new_anchor: Path) -> str:
    """Return an absolute `path` that no longer exists as it is now, if it has moved together with the anchor."""
    if old_anchor is None or not os.path.isabs(path) or os.path.isfile(path):  # noqa: PTH113, PTH117
        return path
    try:
        relative_path = os.path.relpath(os.path.realpath(path), old_anchor.resolve())
    except ValueError:  # on another drive
        return path
    moved_path = os.path.normpath(new_anchor.resolve() / relative_path)
    return Path(moved_path).as_posix() if os.path.isfile(moved_path) else path  # noqa: PTH113


def apply_corrections(
    manifest: Manifest, rows: Mapping[str, CorrectionRow], config: DataConfig
) -> tuple[list[LabelChange], dict[str, str]]:
    """Relabel, add and exclude samples of `manifest` in place.

    Returns the changes, and by path every label that `rows` set or confirm.
    """
    if not rows:
        return [], {}
    get_key = functools.partial(_get_path_key, manifest.root, functools.cache(os.path.realpath))
    labelled_by_key = {get_key(sample.path): sample for sample in manifest.samples}
    unlabelled_by_key = {get_key(path): sample for path, sample in manifest.unlabelled.items()}
    existing_splits = {sample.split for sample in manifest.samples}
    normalizer = _LabelNormalizer(manifest, config)
    changes: list[LabelChange] = []
    corrected_samples: dict[str, Sample] = {}
    matched_path_by_key: dict[str, str] = {}
    relocated_rows = [(relocate_path(path, row.data_root, manifest.root), row) for path, row in rows.items()]
    for key, (path, row) in {get_key(path): (path, row) for path, row in relocated_rows}.items():
        new_label = normalizer.normalize_label(row)
        old_sample = labelled_by_key.get(key)
        sample = old_sample or unlabelled_by_key.get(key) or _create_sample(manifest.root, path)
        if sample is None:
            # An image that an earlier round added from outside the data counts towards data.max_lost_fraction.
            is_lost = row.data_root is not None and new_label is not None and Path(path).is_absolute()
            manifest.excluded.append(ExcludedSample(path, "a correction that matches no image", labelled=is_lost))
            continue
        matched_path_by_key[key] = sample.path
        if new_label is not None:
            split = sample.split if sample.split in existing_splits else ""
            corrected_samples[sample.path] = sample._replace(label=new_label, split=split)
        old_label = old_sample.label if old_sample else None
        if new_label != old_label:
            changes.append(LabelChange(sample.path, old_label, new_label, sample.split))
    manifest.samples = [sample for sample in manifest.samples if get_key(sample.path) not in matched_path_by_key]
    manifest.samples += corrected_samples.values()
    matched_paths = set(matched_path_by_key.values())
    manifest.excluded = [entry for entry in manifest.excluded if entry.path not in matched_paths]
    for path in sorted(matched_paths - corrected_samples.keys()):
        manifest.excluded.append(ExcludedSample(path, "excluded by a correction", labelled=False))
    return changes, {path: sample.label for path, sample in corrected_samples.items()}


def _get_path_key(root: Path, resolve_directory: Callable[[str], str], path: str) -> str:
    """Return a key that is equal for all spellings of one path. A symlink to a file has its own key."""
    directory, name = os.path.split(os.path.join(root, path.strip().replace("\\", "/")))  # noqa: PTH118
    return normalize_unicode(f"{resolve_directory(directory)}{os.sep}{name}")


def _create_sample(root: Path, path: str) -> Sample | None:
    """Return an unlabelled sample for a file that the manifest does not list, or None if the file does not exist."""
    file = root / path.replace("\\", "/")
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        return None
    file = file.parent.resolve() / file.name
    if file.is_relative_to(root.resolve()):
        file = file.relative_to(root.resolve())
    return Sample(file.as_posix(), "")


class _LabelNormalizer:
    """Converts corrected labels to the format and the spelling of the manifest's labels."""

    def __init__(self, manifest: Manifest, config: DataConfig) -> None:
        self._config = config
        self._is_multi_label = manifest.choices["task"] == "multi"
        self._is_numeric = bool(manifest.target_name)
        labels = {sample.label for sample in manifest.samples}
        self._classes = {name for label in labels for name in self._split_label(label)}
        self._class_by_folded_name = {fold_class_name(name): name for name in self._classes if len(name) > 1}

    def normalize_label(self, row: CorrectionRow) -> str | None:
        """Return the label of `row`, or None if the row excludes its image."""
        if row.label.casefold() == EXCLUDE_LABEL:
            return None
        if not row.label and not self._is_multi_label:
            raise UserError(f"{row.location} has no label: expected a label, or {EXCLUDE_LABEL} to exclude the image.")
        if self._is_numeric:
            value = parse_number(row.label)
            if value is None:
                raise UserError(
                    f"{row.location}: {row.label!r} is not a number. Expected a value such as 1.5, or {EXCLUDE_LABEL}."
                )
            return str(value)
        resolved_names = (self._resolve_class(normalize_unicode(name)) for name in self._split_label(row.label))
        classes = {name for name in resolved_names if name}
        return LABEL_SEPARATOR.join(sorted(classes)) if classes or self._is_multi_label else None

    def _split_label(self, label: str) -> list[str]:
        if self._is_multi_label:
            return [name for name in label.split(LABEL_SEPARATOR) if name.strip()]
        return [label]

    def _resolve_class(self, name: str) -> str | None:
        if name in self._classes:
            return name
        if name in self._config.exclude:
            return None
        name = self._config.rename.get(name, name).strip()
        return self._class_by_folded_name.setdefault(fold_class_name(name), name) if len(name) > 1 else name
