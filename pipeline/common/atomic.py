"""Atomic file writes: a file is either complete or unchanged, whenever the process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pipeline.common.errors import UserError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced and renamed to `path` on success. Parent directories are created."""
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        is_locked = os.name == "nt" and isinstance(error, PermissionError)
        advice = "Close the program that has it open" if is_locked else "Free some space or fix the path"
        status = "The earlier file is intact. " if os.path.isfile(path) else ""  # noqa: PTH113
        raise UserError(
            f"Could not write {path}: {error.strerror}.\n{status}{advice}, then repeat the command."
        ) from error


def write_atomic(path: Path, content: bytes | memoryview | str) -> None:
    """Replace `path` with `content`. Text is encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
