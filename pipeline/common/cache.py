"""Recomputable results, stored in the user's cache directory under one size limit.

A bucket is an SQLite table in a directory named by the fingerprint of everything that determines its values. Any number
of processes may share it. Writes are not synced to disk, so each row has a checksum and a corrupt row is a cache miss.
"""

import functools
import hashlib
import json
import os
import shutil
import sqlite3
import threading
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import platformdirs
from filelock import BaseFileLock, FileLock, Timeout

from pipeline.common.file_systems import is_known_local
from pipeline.common.logging import logger

CACHE_ENTRY_KINDS = {
    "buckets": "features and decoded images",
    "archives": "unpacked archives",
    "shelves": "from older versions",
}
_MIN_FREE_BYTES = 2**30  # reserved for checkpoints, which cannot be recomputed
_EMPTY_BUCKET_BYTES = 3 * 4096
_ROW_OVERHEAD_BYTES = 64
_MAX_CONNECTIONS = 8  # each holds three files open
_MAX_LEASES = 4
_FINGERPRINT_GLOB = "[0-9a-f]" * 32
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SETUP_SCRIPT = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = {journal_mode};
CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, checksum INTEGER, row BLOB);
"""
_leases: dict[Path, BaseFileLock] = {}
"""Locks on the archives that this process used most recently, so that no process evicts them."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("STAGEFIT_CACHE") or platformdirs.user_cache_dir("stagefit"))


def compute_fingerprint(*parts: Any) -> bytes:
    """Return a 16-byte digest of the JSON-like `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()[:16]


def get_cached_directory(identity: Any, populate: Callable[[Path], None]) -> Path:
    """Return the directory for `identity`. On a miss, `populate(path)` must create it.

    The directory is leased while this process uses it, and may be evicted afterwards.
    """
    entry_directory = get_cache_directory() / "archives" / compute_fingerprint(identity).hex()
    entry_directory.parent.mkdir(parents=True, exist_ok=True)
    size_file = entry_directory / "size"  # written last, so it marks a complete entry
    with FileLock(entry_directory.with_suffix(".lock")):
        if not size_file.exists():
            shutil.rmtree(entry_directory, ignore_errors=True)
            entry_directory.mkdir(exist_ok=True)
            try:
                populate(entry_directory / "files")
                size_file.write_text(str(_measure_directory_bytes(entry_directory)))
            except BaseException:
                shutil.rmtree(entry_directory, ignore_errors=True)
                raise
        _acquire_lease(entry_directory)
        os.utime(entry_directory)
    return entry_directory / "files"


def _acquire_lease(directory: Path) -> None:
    _delete_expired_leases(directory)
    lease = _leases.pop(directory, None) or FileLock(directory / f"{uuid.uuid4().hex}.claim", thread_local=False)
    _leases[directory] = lease
    lease.acquire()
    if len(_leases) > _MAX_LEASES:
        _leases.pop(next(iter(_leases))).release(force=True)


def _delete_expired_leases(directory: Path) -> None:
    """Delete the lease files that no process has locked."""
    for lease_file in directory.glob("*.claim"):
        with suppress(Timeout):
            with FileLock(lease_file, timeout=0):
                pass
            lease_file.unlink(missing_ok=True)


def _measure_directory_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


class CacheEntry(NamedTuple):
    """The unit of eviction: a bucket or an unpacked archive."""

    last_used: float
    directory: Path
    size_bytes: int


def list_cache_entries() -> Iterator[CacheEntry]:
    """Yield only the entries that stagefit created, since the cache directory may hold other files too."""
    for kind in CACHE_ENTRY_KINDS:
        for directory in get_cache_directory().glob(f"{kind}/{_FINGERPRINT_GLOB}/"):
            with suppress(OSError):  # another process may be evicting it
                try:
                    size_bytes = int((directory / "size").read_text())
                except FileNotFoundError, ValueError:
                    size_bytes = _measure_directory_bytes(directory)
                yield CacheEntry(directory.stat().st_mtime, directory, size_bytes)


def delete_cache_entry(directory: Path) -> bool:
    """Return whether the entry was deleted. A leased archive is not, and on Windows neither is an open bucket."""
    if directory.parent.name == "archives":
        with suppress(OSError), FileLock(directory.with_suffix(".lock"), timeout=0):
            _delete_expired_leases(directory)
            if not any(directory.glob("*.claim")):
                (directory / "size").unlink(missing_ok=True)
                shutil.rmtree(directory)
    else:
        shutil.rmtree(directory, ignore_errors=True)
    return not directory.exists()


class Cache:
    """A thread-safe store of buckets. It evicts the least recently used entries to stay under `max_gb`."""

    def __init__(self, max_gb: float) -> None:
        self.directory = get_cache_directory() / "buckets"
        self._max_gb = max_gb
        self._lock = threading.RLock()
        self._connections: dict[Path, sqlite3.Connection] = {}  # oldest first
        self._pinned: set[Path] = set()
        self._write_failed = False

    @functools.cached_property
    def _entry_sizes(self) -> dict[Path, int]:
        """Bytes by entry, oldest first. Only a write needs them. Leased archives are exempt from the limit."""
        entries = sorted(list_cache_entries())
        return {entry.directory: entry.size_bytes for entry in entries if entry.directory not in _leases}

    @functools.cached_property
    def _journal_mode(self) -> str:
        """WAL is faster, but it needs shared memory, which machines that mount one network disk do not have."""
        return "WAL" if is_known_local(self.directory) else "TRUNCATE"

    @functools.cached_property
    def _used_bytes(self) -> int:
        return sum(self._entry_sizes.values())

    @functools.cached_property
    def max_bytes(self) -> int:
        """The configured limit, or less on a disk that is nearly full."""
        existing_parent = next(filter(os.path.exists, self.directory.absolute().parents))
        free_bytes = shutil.disk_usage(existing_parent).free - _MIN_FREE_BYTES
        return max(0, min(int(self._max_gb * 1e9), self._used_bytes + free_bytes))

    def get_bucket(self, *identity: Any) -> Bucket:
        """Return the bucket for the JSON-like `identity`. Nothing is created on disk before the first write."""
        return Bucket(self.directory / compute_fingerprint(*identity).hex(), self)

    def read_value(self, bucket_directory: Path, key: bytes) -> bytes | None:
        """Return the value under `key`, or None if it is missing or corrupt."""
        row = self._execute(bucket_directory, "SELECT checksum, row FROM rows WHERE key = ?", (key,), is_write=False)
        if row is None:
            return None
        checksum, value = row
        return value if isinstance(value, bytes) and checksum == _compute_checksum(key, value) else None

    def write_value(self, bucket_directory: Path, key: bytes, value: bytes) -> None:
        """Store `value` under `key`, unless it does not fit under the limit."""
        row = (key, _compute_checksum(key, value), value)
        with self._lock:
            if self._reserve_space(bucket_directory, len(value)):
                self._execute(bucket_directory, "REPLACE INTO rows VALUES (?, ?, ?)", row, is_write=True)

    def close(self) -> None:
        """Close and unpin every bucket, so that it may be evicted. The cache and its buckets stay usable."""
        with self._lock:
            self._pinned.clear()
            while self._connections:
                _, connection = self._connections.popitem()
                connection.close()

    def _execute(self, directory: Path, statement: str, parameters: tuple[Any, ...], is_write: bool) -> Any:
        """Return the first row of the result, or None if there is none or the bucket is unusable."""
        with self._lock:
            try:
                if is_write or directory in self._connections or directory.exists():
                    return self._connect(directory).execute(statement, parameters).fetchone()
            except (OSError, sqlite3.DatabaseError, UnicodeDecodeError) as error:
                primary_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                if primary_code in _CORRUPTION_CODES and not isinstance(error, OSError):
                    self._disconnect(directory)
                    delete_cache_entry(directory)
                elif is_write and primary_code != sqlite3.SQLITE_BUSY:
                    self._write_failed = True
                    reason = getattr(error, "strerror", error)
                    logger.info(
                        f"Cannot write to the cache in {get_cache_directory()} ({reason}). "
                        "Going on without it, more slowly."
                    )
            return None

    def _connect(self, directory: Path) -> sqlite3.Connection:
        if directory not in self._connections:
            if len(self._connections) >= _MAX_CONNECTIONS:
                self._disconnect(next(iter(self._connections)))
            directory.mkdir(parents=True, exist_ok=True)
            os.utime(directory)
            connection = sqlite3.connect(directory / "rows.sqlite", isolation_level=None, check_same_thread=False)
            try:
                connection.executescript(_SETUP_SCRIPT.format(journal_mode=self._journal_mode))
            except BaseException:
                connection.close()
                raise
            self._connections[directory] = connection
            self._pinned.add(directory)
        return self._connections[directory]

    def _disconnect(self, directory: Path) -> None:
        if connection := self._connections.pop(directory, None):
            connection.close()

    def _reserve_space(self, directory: Path, value_bytes: int) -> bool:
        """Evict other entries until a value of `value_bytes` fits, and return whether it does."""
        if self._write_failed:
            return False
        required_bytes = value_bytes + _ROW_OVERHEAD_BYTES
        if directory not in self._entry_sizes:
            required_bytes += _EMPTY_BUCKET_BYTES
        if required_bytes > self.max_bytes:
            return False
        while self._used_bytes + required_bytes > self.max_bytes:
            evictable = (entry for entry in self._entry_sizes if entry != directory and entry not in self._pinned)
            oldest = next(evictable, None)
            if oldest is None:
                return False
            if delete_cache_entry(oldest):
                self._used_bytes -= self._entry_sizes.pop(oldest)
            else:
                self._pinned.add(oldest)
        self._used_bytes += required_bytes
        self._entry_sizes[directory] = self._entry_sizes.get(directory, 0) + required_bytes
        return True


@dataclass(frozen=True)
class Bucket:
    """One namespace of a cache, mapping bytes to bytes. Any thread may use it."""

    directory: Path
    cache: Cache

    def get(self, key: bytes) -> bytes | None:
        return self.cache.read_value(self.directory, key)

    def put(self, key: bytes, value: bytes) -> None:
        self.cache.write_value(self.directory, key, value)


class _SpeedSettings(Protocol):
    @property
    def store_gb(self) -> float: ...


class CacheSettings(Protocol):
    """The part of a config that the cache reads."""

    @property
    def speed(self) -> _SpeedSettings: ...


@contextmanager
def open_cache(config: CacheSettings) -> Iterator[Cache]:
    """Yield a cache limited to `speed.store_gb`, and close it on exit."""
    with closing(Cache(config.speed.store_gb)) as cache:
        yield cache


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
