"""Directory traversal that skips hidden files, system files and earlier run directories."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.common.errors import UserError
from pipeline.data.decode import is_image_file

RUN_MARKER = "run.json"
MAX_DEPTH = 64
_MAX_VISIT_COUNT = 100  # of one directory, through symbolic links
_MAX_MARKER_BYTES = 2**16
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "folder.ico", "favicon.ico", "@eadir", "__pycache__"}
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml", ".csv")  # there may be one for each image, so they are not opened


@dataclass
class Inventory:
    """The contents of a directory tree, as POSIX paths relative to its root."""

    images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)


class _DirectoryListing(NamedTuple):
    directory: str
    images: list[str]
    other_files: list[str]


def build_inventory(root: Path) -> Inventory:
    inventory = Inventory()
    for listing in _walk_directories(root):
        inventory.directories.append(listing.directory)
        inventory.images += listing.images
        inventory.other_files += listing.other_files
    return inventory


def list_images(directory: Path) -> Iterator[str]:
    """Yield the POSIX path, relative to `directory`, of every image at any depth, in a reproducible order."""
    return (path for listing in _walk_directories(directory) for path in listing.images)


def list_top_level_images(directory: Path) -> list[str]:
    return next(_walk_directories(directory)).images


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def get_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def _walk_directories(root: Path) -> Iterator[_DirectoryListing]:
    """Yield each directory, depth first. Symbolic links are followed unless they form a cycle."""
    visit_counts = Counter[str]()
    # Each entry is a directory with the resolved paths of its ancestors and of itself.
    stack: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(root),))]
    while stack:
        directory, real_paths = stack.pop()
        if len(real_paths) > MAX_DEPTH:
            top_directory = root / directory.partition("/")[0]
            raise UserError(
                f"{top_directory} has directories nested past the limit of {MAX_DEPTH} deep. Move its images higher up."
            )
        real_path = real_paths[-1]
        visit_counts[real_path] += 1
        if visit_counts[real_path] > _MAX_VISIT_COUNT:
            raise UserError(
                f"Symbolic links in {root} reach {real_path} more than the limit of {_MAX_VISIT_COUNT} times. "
                "Remove them."
            )
        subdirectories, file_names = _scan_directory(root / directory)
        if directory and RUN_MARKER in file_names and _is_run_directory(root / directory):
            continue
        relative_prefix = f"{directory}/" if directory else ""
        full_prefix = f"{root / directory}/"
        listing = _DirectoryListing(directory, [], [])
        for name in file_names:
            if not name.endswith(_SIDECAR_SUFFIXES) and is_image_file(full_prefix + name):
                listing.images.append(relative_prefix + name)
            else:
                listing.other_files.append(relative_prefix + name)
        yield listing
        for name, is_symlink in reversed(subdirectories):
            target = os.path.realpath(full_prefix + name) if is_symlink else f"{real_path}{os.sep}{name}"
            if target not in real_paths:
                stack.append((posixpath.join(directory, name), (*real_paths, target)))


def _scan_directory(directory: Path) -> tuple[list[tuple[str, bool]], list[str]]:
    """Return the sorted (name, is_symlink) pairs of the subdirectories, and the sorted file names."""
    subdirectories = []
    file_names = []
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                    continue
                if entry.is_symlink():  # unlike DirEntry, Path treats a link to itself as a broken link
                    is_directory = Path(entry).is_dir()
                    is_file = Path(entry).is_file() or not Path(entry).exists()
                else:
                    is_directory = entry.is_dir()
                    is_file = entry.is_file()
                if is_directory:
                    subdirectories.append((entry.name, entry.is_symlink()))
                elif is_file:  # reading a pipe or a device would block
                    file_names.append(entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {directory}: {error.strerror}. Fix that, or move it out of the data.") from None
    return sorted(subdirectories), sorted(file_names)


def _is_run_directory(directory: Path) -> bool:
    try:
        with (directory / RUN_MARKER).open("rb") as file:
            marker = json.loads(file.read(_MAX_MARKER_BYTES))
    except OSError, ValueError, RecursionError:
        return False
    return isinstance(marker, dict) and {"format", "data"} <= marker.keys()
