"""Resolution of the file names in a label table to image files."""

import functools
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pipeline.common.errors import Setting, UserError
from pipeline.data.readers.auxiliary_images import have_same_content
from pipeline.data.readers.name_patterns import is_split_name, parse_split
from pipeline.data.readers.table import Table, TableRow
from pipeline.data.readers.tree import infer_splits
from pipeline.data.readers.walk import get_basename, get_parent, get_stem

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")  # annotation tools prepend this to an uploaded file's name


@dataclass(eq=False)
class LocatedTable:
    """A table whose rows have been resolved to image files."""

    table: Table
    name: str  # relative to the data root
    split: str  # from the name of the table or of its directory
    paths: list[str | None]  # for each row, relative to the data root; None if the row is unresolved
    ambiguity_error: UserError | None = None  # for the first row that matches two different files
    uses_training_images: bool = False  # its split has no images, so rows were resolved in the training directory

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """The non-empty labels, by resolved path."""
        return {path: row.label for row, path in zip(self.table.rows, self.paths) if path and row.label}


def _normalize_component(name: str) -> str:
    name = name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
    digits = name.removesuffix(".0")
    if digits.isdecimal():  # spreadsheets drop the leading zeros of an id
        return digits.lstrip("0") or "0"
    return name


def _parse_components(name: str) -> list[str]:
    """Return the normalized components of a POSIX path, a Windows path or a URL."""
    if "://" in name or "?" in name:
        address, _, query = name.partition("?")
        has_suffix = get_stem(address) != get_basename(address)
        name = unquote(address if has_suffix else query.partition("=")[2] or name)
    components = name.replace("\\", "/").split("/")
    return [_normalize_component(component) for component in components if component not in ("", ".", "..")] or [""]


class ImageIndex:
    """Finds images by inexact file name.

    `list_paths` returns the image paths relative to `root`. It is called only when an inexact lookup is needed.
    """

    def __init__(self, root: Path, list_paths: Callable[[], list[str]]) -> None:
        self._root = root
        self._list_paths = functools.cache(list_paths)
        self._get_directory_index = functools.cache(self._build_directory_index)

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        paths_by_name = defaultdict(list)
        for path in self._list_paths():
            name = _normalize_component(get_basename(path))
            paths_by_name[name].append(path)
            if (stem := _normalize_component(get_stem(name))) != name:
                paths_by_name[stem].append(path)
        return paths_by_name

    @functools.cached_property
    def _components_by_directory(self) -> dict[str, list[str]]:
        directories = set(map(get_parent, self._list_paths()))
        return {directory: _parse_components(directory) if directory else [] for directory in directories}

    @functools.cached_property
    def _directory_names(self) -> set[str]:
        return {name for components in self._components_by_directory.values() for name in components}

    @functools.cached_property
    def _split_by_path(self) -> dict[str, str]:
        return infer_splits(self._list_paths())

    def _build_directory_index(self, file_name: str) -> dict[str, list[str]]:
        """Group the images named `file_name` by directory name, so the search stays linear if there are many."""
        paths_by_directory_name = defaultdict(list)
        for path in self._paths_by_name[file_name]:
            for name in set(self._components_by_directory[get_parent(path)]):
                paths_by_directory_name[name].append(path)
        return paths_by_directory_name

    def has_image(self, cell: str) -> bool:
        return self._get_lookup_key(_parse_components(cell)[-1]) in self._paths_by_name

    def _get_lookup_key(self, name: str) -> str:
        return name if name in self._paths_by_name else _UPLOAD_PREFIX_PATTERN.sub("", name)

    def locate_table(self, table: Table, name: str, split: str, base_directory: str) -> LocatedTable:
        """Resolve the rows of `table`, whose paths start at `base_directory`, which is relative to the root."""
        exact_paths = [self._find_exact_path(row.name, base_directory) for row in table.rows]
        located = LocatedTable(table, name, split, exact_paths)
        unresolved_rows = {index: row for index, row in enumerate(table.rows) if row.name and not exact_paths[index]}
        if unresolved_rows:
            self._resolve_rows(located, unresolved_rows, self._find_search_directory(base_directory))
        return located

    def _find_exact_path(self, name: str, base_directory: str) -> str | None:
        name = name.replace("\\", "/")
        directories = (base_directory, get_parent(base_directory), "") if "/" in name else (base_directory,)
        for directory in dict.fromkeys(directories):
            path = posixpath.normpath(posixpath.join(directory, name))
            if name and os.path.isfile(os.path.join(self._root, path)):  # noqa: PTH113, PTH118  (3x faster)
                return path
        return None

    def _find_search_directory(self, directory: str) -> str:
        """Return `directory`, or else its nearest ancestor that contains images."""
        while directory and not any(f"{path}/".startswith(f"{directory}/") for path in self._components_by_directory):
            directory = get_parent(directory)
        return directory

    def _resolve_rows(self, located: LocatedTable, rows: dict[int, TableRow], search_directory: str) -> None:
        """Fill in `located.paths` for `rows`, which are keyed by row index."""
        name_counts = Counter(_parse_components(name)[-1] for name in {row.name for row in located.table.rows})
        candidates = {index: self._find_candidates(row, search_directory, name_counts) for index, row in rows.items()}
        row_splits = {index: located.split or row.split or _parse_path_split(row.name) for index, row in rows.items()}
        candidate_splits = {
            index: {self._split_by_path.get(path, "") for path in paths} for index, paths in candidates.items()
        }
        splits_share_names = sum(len(splits) > 1 for splits in candidate_splits.values()) > len(rows) / 10
        splits_with_images = {split for index, split in row_splits.items() if split in candidate_splits[index]}
        for index, paths in candidates.items():
            split = row_splits[index]
            # If several splits use the same file names, a row without a split refers to a training image.
            if not split and (splits_share_names or len(candidate_splits[index]) > 1):
                split = "train"
            if split and split != "train" and split not in splits_with_images:
                paths = self._filter_by_split(paths, "train", "")
                located.uses_training_images |= any(path in self._split_by_path for path in paths)
            elif splits_share_names and split in splits_with_images:
                paths = self._filter_by_split(paths, split)
            elif split:
                paths = self._filter_by_split(paths, split) or self._filter_by_split(paths, "")
            located.paths[index] = self._select_unique_path(located, rows[index], paths)

    def _filter_by_split(self, paths: list[str], *splits: str) -> list[str]:
        return [path for path in paths if self._split_by_path.get(path, "") in splits]

    def _find_candidates(self, row: TableRow, search_directory: str, name_counts: Counter[str]) -> list[str]:
        """Return the images with the row's file name whose directories best match the row's."""
        *row_directories, file_name = _parse_components(row.name)
        key = self._get_lookup_key(file_name)
        paths = self._paths_by_name.get(key, [])
        if len(paths) > 8:
            if row_directories:
                paths = self._get_directory_index(key).get(row_directories[-1], [])
            else:
                paths = self._get_directory_index(key).get(_normalize_component(row.label or ""), paths[:50])
        match_depths = {}
        for path in paths:
            if search_directory and not path.startswith(f"{search_directory}/"):
                continue
            directories = self._components_by_directory[get_parent(path)]
            pairs = enumerate(zip(reversed(directories), reversed(row_directories)))
            mismatch_depth = next((depth for depth, (actual, expected) in pairs if actual != expected), None)
            if mismatch_depth is None and (directories or not row_directories):  # one is a suffix of the other
                match_depths[path] = len(row_directories)
                continue
            # The rest of the row's path must come from another machine, not name another directory of this data.
            depth = mismatch_depth or 0
            mismatched_name = row_directories[-1 - depth]
            is_external = mismatched_name not in self._directory_names or mismatched_name in directories
            if is_external and (depth or name_counts[file_name] == 1):
                match_depths[path] = depth
        max_depth = max(match_depths.values(), default=0)
        return [path for path, depth in match_depths.items() if depth == max_depth]

    def _select_unique_path(self, located: LocatedTable, row: TableRow, paths: list[str]) -> str | None:
        """Return the image that `row` refers to, or None. The first ambiguity is recorded in `located`."""
        if len(paths) > 1:
            for name in map(_normalize_component, (row.label or "", located.table.file.stem)):
                paths = [path for path in paths if name in self._components_by_directory[get_parent(path)]] or paths
        if not paths or (len(paths) > 1 and located.ambiguity_error):
            return None
        if all(have_same_content(self._root / paths[0], self._root / path) for path in paths[1:]):
            return paths[0]
        located.ambiguity_error = _make_ambiguity_error(located.table, row, paths[0], paths[1])
        return None


def _make_ambiguity_error(table: Table, row: TableRow, *paths: str) -> UserError:
    location = table.format_location(row.line_number)
    message = t"{location}: {row.name!r} could be {' or '.join(paths)}. Write full paths in the table"
    directories = set(map(get_parent, paths))
    if len(directories) > 1:
        message += t", or choose a directory, such as {Setting('data.image_folder', max(directories))}"
    return UserError(t"{message}.")


def _parse_path_split(name: str) -> str:
    directories = name.replace("\\", "/").split("/")[:-1]
    return next((parse_split(directory) for directory in reversed(directories[-3:]) if is_split_name(directory)), "")
