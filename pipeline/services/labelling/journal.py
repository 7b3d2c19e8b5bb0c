"""The decisions of a labelling session, as an append-only JSON Lines file. Each line is synced before it counts."""

import os
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from pipeline.common.atomic import write_atomic
from pipeline.common.errors import UserError


class JournalRow(BaseModel):
    path: str
    size: int
    """Of the file, in bytes. Cameras reuse names, so a label applies only to a file of this size."""
    label: str
    is_check: bool = False
    """Whether the image is of the random sample, and was labelled without a suggestion."""


class _JournalLine(BaseModel):
    rows: list[JournalRow] = []
    undo: bool = False


class JournalEntry(NamedTuple):
    revision: int
    """Its line number."""
    rows: list[JournalRow]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.revision = 0
        self.entries: list[JournalEntry] = []
        """Those that were not undone, oldest first."""
        if not path.exists():
            write_atomic(path, "")
        content = path.read_bytes()
        self._size = content.rfind(b"\n") + 1  # a line without its end was never acknowledged
        for text in content[: self._size].splitlines():
            try:
                self._apply_line(_JournalLine.model_validate_json(text))
            except ValidationError:
                raise UserError(
                    f"{path}, line {self.revision + 1} is damaged: expected a JSON object. Repair or delete that line."
                ) from None

    def append_rows(self, rows: list[JournalRow]) -> None:
        self._append_line(_JournalLine(rows=rows))

    def undo_last_entry(self) -> JournalEntry:
        entry = self.entries[-1]
        self._append_line(_JournalLine(undo=True))
        return entry

    def _append_line(self, line: _JournalLine) -> None:
        content = line.model_dump_json(exclude_defaults=True).encode() + b"\n"
        try:
            with self._path.open("r+b") as file:
                file.truncate(self._size)
                file.seek(self._size)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise UserError(f"Could not write {self._path}: {error.strerror}.") from None
        self._size += len(content)
        self._apply_line(line)

    def _apply_line(self, line: _JournalLine) -> None:
        self.revision += 1
        if line.undo:
            del self.entries[-1:]
        else:
            self.entries.append(JournalEntry(self.revision, line.rows))
