import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from pipeline.cli.formatting import format_cache_clear_result, format_cache_usage
from pipeline.common import file_systems
from pipeline.common.cache import Cache, compute_fingerprint, get_cached_directory, list_cache_entries
from pipeline.services.cache import clear_cache, get_cache_usage


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEFIT_CACHE", str(tmp_path))
    return tmp_path


def generate_value(index, length=3000):
    return np.random.default_rng(index).bytes(length)


def write_rows(name, indices, max_gb=1):
    """Write rows through a new `Cache`, as one command does."""
    with closing(Cache(max_gb)) as cache:
        for index in indices:
            cache.get_bucket(name).put(b"%d" % index, generate_value(index))


def list_cached_indices(name, indices):
    with closing(Cache(1)) as cache:
        values = {index: cache.get_bucket(name).get(b"%d" % index) for index in indices}
    assert all(value in (None, generate_value(index)) for index, value in values.items())
    return [index for index, value in values.items() if value]


def unpack_archive(path):
    path.mkdir()
    (path / "image").write_bytes(bytes(150_000))


def unpack_in_subprocess(name):
    """Lease an archive in a process that runs until its stdin is closed."""
    code = (
        "import sys; from pipeline.common.cache import get_cached_directory\n"
        "def unpack_archive(path): path.mkdir(); (path / 'image').write_bytes(bytes(150_000))\n"
        f"print(get_cached_directory({name!r}, unpack_archive), flush=True)\n"
        "sys.stdin.read()"
    )
    return subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_file_count_does_not_grow_with_commands(cache_directory):
    for index in range(70):
        write_rows("a", [index])
    assert list_cached_indices("a", range(70)) == list(range(70))
    assert len([path for path in cache_directory.rglob("*") if path.is_file()]) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors in /dev/fd")
def test_open_files_do_not_grow_with_buckets():
    initial_count = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with closing(Cache(1)) as cache:
        for name in range(40):
            cache.get_bucket(name).put(b"key", generate_value(name))
        assert len(os.listdir("/dev/fd")) <= initial_count + 24  # noqa: PTH208
        assert [cache.get_bucket(name).get(b"key") for name in range(40)] == [
            generate_value(name) for name in range(40)
        ]


def test_several_writers_share_a_bucket():
    write_rows("a", [0])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda first: write_rows("a", range(first, 90, 3)), range(3)))
    assert list_cached_indices("a", range(90)) == list(range(90))


@pytest.mark.parametrize("seed", range(30))
def test_corruption_is_a_miss_and_is_repaired_by_rewriting(seed, cache_directory):
    write_rows("a", range(20))
    (file,) = cache_directory.rglob("*.sqlite")
    rng = np.random.default_rng(seed)
    content = file.read_bytes()
    offset = int(rng.integers(len(content) if seed % 2 else 3 * 4096))
    file.write_bytes(content[:offset] + (rng.bytes(2000) + content[offset + 2000 :] if seed % 3 else b""))
    for _ in range(2):
        write_rows("a", set(range(20)) - set(list_cached_indices("a", range(20))))
    assert list_cached_indices("a", range(20)) == list(range(20))


def test_least_recently_used_bucket_is_evicted():
    for age, name in enumerate("ab"):
        write_rows(name, range(20))
        os.utime(Cache(1).directory / compute_fingerprint(name).hex(), (age, age))
    list_cached_indices("a", [0])
    write_rows("c", range(20), max_gb=2.2e-4)
    assert [len(list_cached_indices(name, range(20))) for name in "abc"] == [20, 0, 20]


def test_a_bucket_stops_growing_at_the_size_limit():
    write_rows("a", range(100), max_gb=1e-4)
    assert 20 < len(list_cached_indices("a", range(100))) < 34


def test_archive_is_evicted_only_when_not_leased(cache_directory):
    with unpack_in_subprocess("zip") as reader:
        image = cache_directory / reader.stdout.readline().strip() / "image"
        write_rows("a", range(10), max_gb=1e-4)
        assert "0.1 MB stays" in format_cache_clear_result(clear_cache())
        assert image.exists()
    write_rows("a", range(10), max_gb=1e-4)
    assert not image.exists()
    assert len(list_cached_indices("a", range(10))) == 10
    assert get_cached_directory("zip", unpack_archive) / "image" == image
    assert image.exists()


def test_directory_is_populated_once_and_a_failure_leaves_nothing():
    def unpack_and_interrupt(path):
        unpack_archive(path)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_cached_directory("zip", unpack_and_interrupt)
    assert not list(list_cache_entries())
    assert get_cached_directory("zip", unpack_archive) == get_cached_directory("zip", unpack_and_interrupt)


def test_clearing_keeps_unrelated_files(cache_directory):
    write_rows("a", range(100))
    (cache_directory / "archives/holiday").mkdir(parents=True)
    assert "0.4 MB  features" in format_cache_usage(get_cache_usage())
    assert "Freed 0.4 MB" in format_cache_clear_result(clear_cache())
    assert not list_cached_indices("a", range(100))
    assert (cache_directory / "archives/holiday").exists()


@pytest.mark.parametrize(("file_system_type", "expected_mode"), [("ext4", "wal"), ("nfs4", "delete")])
def test_the_write_ahead_log_is_used_only_on_a_local_disk(file_system_type, expected_mode, tmp_path, monkeypatch):
    write_rows("a", [0])
    (tmp_path / "mounts").write_text(f"disk / xfs rw 0 0\nhost:/share {tmp_path} {file_system_type} rw 0 0\n")
    monkeypatch.setattr(file_systems, "_MOUNT_TABLE", tmp_path / "mounts")
    with ThreadPoolExecutor(2) as pool:
        write_rows("a", [1])
        list(pool.map(write_rows, "aa", [range(2, 20), range(20, 40)]))
    with closing(Cache(1)) as cache:
        assert all(cache.get_bucket("a").get(b"%d" % index) == generate_value(index) for index in range(40))
    with closing(sqlite3.connect(next(tmp_path.rglob("*.sqlite")))) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == (expected_mode,)
