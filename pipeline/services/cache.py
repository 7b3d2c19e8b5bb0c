"""Measuring and clearing the cache."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pipeline.common.cache import delete_cache_entry, get_cache_directory, list_cache_entries


@dataclass(frozen=True)
class CacheUsage:
    directory: Path
    size_bytes_by_kind: dict[str, int]
    """For each key of `CACHE_ENTRY_KINDS` that has entries."""


@dataclass(frozen=True)
class CacheClearResult:
    directory: Path
    freed_bytes: int
    retained_bytes: int
    """The size of the entries that are in use or cannot be deleted."""


def get_cache_usage() -> CacheUsage:
    size_bytes_by_kind: Counter[str] = Counter()
    for entry in list_cache_entries():
        size_bytes_by_kind[entry.directory.parent.name] += entry.size_bytes
    return CacheUsage(get_cache_directory(), dict(size_bytes_by_kind))


def clear_cache() -> CacheClearResult:
    """Delete every cache entry that no process is using."""
    freed_bytes = retained_bytes = 0
    for entry in list(list_cache_entries()):
        if delete_cache_entry(entry.directory):
            freed_bytes += entry.size_bytes
        else:
            retained_bytes += entry.size_bytes
    return CacheClearResult(get_cache_directory(), freed_bytes, retained_bytes)
