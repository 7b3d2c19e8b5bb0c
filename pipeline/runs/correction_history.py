"""A run's own copies of its correction tables, so that rounds accumulate although a download is deleted or replaced."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.common.atomic import PARTIAL_SUFFIX, write_atomic
from pipeline.config import Config
from pipeline.data.corrections import DATA_ROOTS_FILE, read_table_data_root
from pipeline.data.readers.layouts import get_data_root

CORRECTIONS_DIRECTORY = "corrections"
_STORED_NAME_PATTERN = "[0-9][0-9][0-9]-*"


def list_correction_tables(run_path: Path, config: Config, requested_tables: Sequence[str] = ()) -> list[Path]:
    """Return the tables that the run stores, then those of `data.corrections` that it has yet to apply.

    A stored table is read again from its original file only if it is among `requested_tables`, which the current
    command names. Those are new rounds, even if equal to earlier ones, unless they repeat the latest rounds.
    """
    if not config.data.corrections:
        return []
    stored_paths = _list_stored_tables(run_path)
    stored_contents = [path.read_bytes() for path in stored_paths]
    unmatched_names = Counter(_get_original_name(path) for path in stored_paths)
    unstored_paths = []
    for table in config.data.corrections:
        path = Path(table)
        has_stored_copy = unmatched_names[path.name] > 0 or (path.is_file() and path.read_bytes() in stored_contents)
        unmatched_names[path.name] -= 1
        is_requested = table in requested_tables and path.is_file()
        if not has_stored_copy and not is_requested:
            unstored_paths.append(path)
    requested_paths = [path for path in map(Path, requested_tables) if path.is_file()]
    requested_contents = [path.read_bytes() for path in requested_paths]
    repeated_count = next(
        (
            count
            for count in range(len(requested_paths), 0, -1)
            if requested_contents[:count] == stored_contents[-count:]
        ),
        0,
    )
    return stored_paths + unstored_paths + requested_paths[repeated_count:]


def replace_correction_tables[C: Config](config: C, table_paths: Sequence[Path]) -> C:
    return config.replace_settings({"data.corrections": [str(path) for path in table_paths]})


def store_correction_tables(run_path: Path, table_paths: Sequence[Path], source: Path) -> None:
    """Make copies of `table_paths` the only tables that the run stores. `source` is the data that they apply to."""
    directory = run_path / CORRECTIONS_DIRECTORY
    content_by_path = {}
    root_by_name = {}
    for round_number, path in enumerate(table_paths, 1):
        is_stored = path.parent.name == CORRECTIONS_DIRECTORY
        name = f"{round_number:03}-{_get_original_name(path) if is_stored else path.name}"
        content_by_path[directory / name] = path.read_bytes()
        root_by_name[name] = str(read_table_data_root(path) or get_data_root(source).resolve())
    if root_by_name:
        content_by_path[directory / DATA_ROOTS_FILE] = json.dumps(root_by_name, indent=2).encode()
    for path, content in content_by_path.items():
        if not path.is_file() or path.read_bytes() != content:
            write_atomic(path, content)
    for stale_path in set(_list_stored_tables(run_path)) - set(content_by_path):
        stale_path.unlink()


def _list_stored_tables(run_path: Path) -> list[Path]:
    paths = (run_path / CORRECTIONS_DIRECTORY).glob(_STORED_NAME_PATTERN)
    return sorted(path for path in paths if path.suffix != PARTIAL_SUFFIX)


def _get_original_name(path: Path) -> str:
    return path.name.partition("-")[2] if path.match(_STORED_NAME_PATTERN) else path.name
