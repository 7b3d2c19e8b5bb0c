"""Watching directories for image files that are completely written and not yet answered.

It polls, because file system events do not arrive from network shares or through every container mount.
"""

import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock, Timeout

from pipeline.common.atomic import write_atomic
from pipeline.common.errors import Argument, UserError
from pipeline.common.logging import logger

_MIN_UNCHANGED_SECONDS = 1.0
_MIN_POLL_INTERVAL_SECONDS = 0.2
_IDLE_TO_SCAN_RATIO = 4  # so that scanning a large directory takes at most a fifth of a core
_TEMPORARY_SUFFIXES = {".part", ".partial", ".filepart", ".tmp", ".temp", ".crdownload", ".download"}
_MAX_STALE_ENTRY_COUNT = 100_000
_JOURNAL_HEADER = "stagefit watch journal 1"


class FileVersion(NamedTuple):
    """A file that is written again under the same name is a new version, and gets a new answer."""

    size: int
    modified_time_ns: int


class Journal:
    """The version of each file that has been answered: a header, then one JSON array for each answer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._versions: dict[str, FileVersion] = {}
        header, *lines = path.read_text("utf-8", "replace").split("\n") if path.exists() else [_JOURNAL_HEADER]
        if header != _JOURNAL_HEADER:
            raise UserError(t"{path} exists and is not a journal. Give {Argument('journal')} another path.")
        for line in lines[:-1]:  # the last is empty, or was cut off by a crash
            with suppress(ValueError, TypeError):
                key, size, modified_time_ns = json.loads(line)
                self._versions[key] = FileVersion(size, modified_time_ns)
        self._rewrite_file()

    def has_answer(self, image_path: Path, version: FileVersion) -> bool:
        return self._versions.get(_get_journal_key(image_path)) == version

    def record_answer(self, image_path: Path, version: FileVersion) -> None:
        key = _get_journal_key(image_path)
        self._versions[key] = version
        with self._path.open("ab", buffering=0) as file:
            file.write(self._format_line(key).encode())
            os.fsync(file.fileno())

    def prune_entries(self, existing_paths: list[Path]) -> None:
        """Drop the entries of removed files once there are many, so that a watcher's memory stays bounded."""
        if len(self._versions) > len(existing_paths) + _MAX_STALE_ENTRY_COUNT:
            existing_keys = set(map(_get_journal_key, existing_paths))
            self._versions = {key: version for key, version in self._versions.items() if key in existing_keys}
            self._rewrite_file()

    def _rewrite_file(self) -> None:
        write_atomic(self._path, _JOURNAL_HEADER + "\n" + "".join(map(self._format_line, self._versions)))

    def _format_line(self, key: str) -> str:
        return json.dumps([key, *self._versions[key]]) + "\n"


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Hold the journal exclusively, since two watchers would each answer every file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(path.name + ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is watching with the journal {path}. Stop it first.") from None
    try:
        yield Journal(path)
    finally:
        lock.release()


def get_default_journal_path(job_paths: Iterable[Path | None]) -> Path:
    """Return a path in the user's state directory that depends on the job's model, inputs and outputs."""
    job_key = json.dumps([str(path.resolve()) if path else None for path in job_paths])
    digest = hashlib.sha256(job_key.encode()).hexdigest()[:16]
    return platformdirs.user_state_path("stagefit") / "watch" / f"{digest}.jsonl"


def watch_files(list_paths: Callable[[], Iterable[Path]], journal: Journal) -> Iterator[dict[Path, FileVersion]]:
    """Yield the complete files that `journal` lacks, oldest first, without end. No version is yielded twice."""
    first_seen_times: dict[tuple[Path, FileVersion], float] = {}
    yielded_files: set[tuple[Path, FileVersion]] = set()
    last_error_message = None
    while True:
        scan_time = time.monotonic()
        try:
            paths = list(list_paths())
        except UserError as error:  # a directory was removed during the scan, or a share is disconnected
            if str(error) != last_error_message:
                logger.warning(f"{error} Retrying.")
            last_error_message = str(error)
            time.sleep(_MIN_UNCHANGED_SECONDS)
            continue
        last_error_message = None
        journal.prune_entries(paths)
        unanswered_files = _list_unanswered_files(paths, journal)
        scan_end_time = time.monotonic()
        first_seen_times = {file: first_seen_times.get(file, scan_end_time) for file in unanswered_files}
        yielded_files.intersection_update(unanswered_files)
        complete_files = [
            (path, version)
            for (path, version), first_seen_time in first_seen_times.items()
            if scan_time - first_seen_time >= _MIN_UNCHANGED_SECONDS
            and (path, version) not in yielded_files
            and not _is_open_for_writing(path)
        ]
        if complete_files:
            yielded_files.update(complete_files)
            yield dict(complete_files)
        else:
            time.sleep(max(_MIN_POLL_INTERVAL_SECONDS, _IDLE_TO_SCAN_RATIO * (scan_end_time - scan_time)))


def read_file_version(path: Path) -> FileVersion | None:
    """Return None if the file no longer exists."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(status.st_size, status.st_mtime_ns)


def _list_unanswered_files(paths: Iterable[Path], journal: Journal) -> list[tuple[Path, FileVersion]]:
    files = []
    for path in paths:
        version = None if path.suffix.lower() in _TEMPORARY_SUFFIXES else read_file_version(path)
        if version and version.size and not journal.has_answer(path, version):
            files.append((path, version))
    return sorted(files, key=lambda file: file[1].modified_time_ns)


def _get_journal_key(image_path: Path) -> str:
    return os.path.abspath(image_path)  # noqa: PTH100 (it removes "..", and unlike `resolve` reads no directory)


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Where it cannot tell, as for another user's file, return False."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:  # closing the file ends the lease
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a writer would otherwise end this process with SIGIO
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return not _is_on_network_share(path)
    except OSError:
        pass
    return False


def _is_on_network_share(path: Path) -> bool:
    """NFS and SMB clients refuse a lease with the same error whenever the server has not delegated the file."""
    with suppress(OSError):
        device = path.stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(("nfs", "cifs", "smb"))
    return False
