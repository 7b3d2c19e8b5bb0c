"""The file of `predict --csv`. Like every CSV file of stagefit, it has a byte order mark unless it is all ASCII."""

import codecs
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.common.atomic import open_atomic
from pipeline.common.errors import Argument, UserError
from pipeline.data.spreadsheet import format_csv_row

type Row = dict[str, Any]
"""The cells of one prediction, by column name."""

_HEADER_PREFIXES = (b"path,label,probability", b"path,value,typical_error", b"path,label,score")
_MAX_HEADER_BYTES = 2**20


def check_csv_replaceable(csv_path: Path) -> None:
    """Refuse to overwrite a file other than earlier predictions, such as a table of labels."""
    if csv_path.is_file() and not _read_header(csv_path).removeprefix(codecs.BOM_UTF8).startswith(_HEADER_PREFIXES):
        raise UserError(t"{csv_path} exists and does not hold predictions. Give {Argument('csv')} another path.")


@contextmanager
def replace_csv(csv_path: Path) -> Iterator[Callable[[Row], None]]:
    """Yield a function that adds a row. `csv_path` is replaced only if the block succeeds."""
    # Only the last row settles whether the file needs the mark, so the rows go to a temporary file first.
    with open_atomic(csv_path) as csv_file, tempfile.TemporaryFile(dir=csv_path.parent) as rows_file:

        def write_row(row: Row) -> None:
            header = b"" if rows_file.tell() else _encode_line(row)
            lines = header + _encode_line(row.values())
            if not lines.isascii() and not csv_file.tell():
                csv_file.write(codecs.BOM_UTF8)
            rows_file.write(lines)

        yield write_row
        rows_file.seek(0)
        shutil.copyfileobj(rows_file, csv_file)


def append_csv_row(csv_path: Path, row: Row) -> None:
    """Add a row durably, creating the file if needed. Raise `UserError` if the file has other columns."""
    if not csv_path.exists():
        with replace_csv(csv_path) as write_row:
            write_row(row)
        return
    header = _read_header(csv_path)
    if header.removeprefix(codecs.BOM_UTF8).rstrip() != _encode_line(row).rstrip():
        raise UserError(
            t"{csv_path} has other columns than {', '.join(row)}, so no row can be added. "
            t"Give {Argument('csv')} another path."
        )
    line = _encode_line(row.values())
    if not line.isascii() and not header.startswith(codecs.BOM_UTF8):
        with open_atomic(csv_path) as marked_file, csv_path.open("rb") as unmarked_file:
            marked_file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(unmarked_file, marked_file)
    with csv_path.open("ab", buffering=0) as csv_file:
        csv_file.write(line)
        os.fsync(csv_file.fileno())


def _read_header(csv_path: Path) -> bytes:
    with csv_path.open("rb") as csv_file:
        return csv_file.readline(_MAX_HEADER_BYTES)


def _encode_line(cells: Any) -> bytes:
    return format_csv_row(cells).encode(errors="backslashreplace")
