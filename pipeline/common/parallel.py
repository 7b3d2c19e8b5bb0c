"""One thread pool for the work that releases the GIL: decoding, warping and LiteRT."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path, PurePosixPath


def read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the lowest CPU limit, in whole cores, of this process's cgroup (v1 or v2) and its ancestors."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, group_name = line.split(":", 2)
            mount_point = root / "sys/fs/cgroup" / controllers
            group = PurePosixPath(group_name.lstrip("/"))
            file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
                    text = " ".join((mount_point / directory / name).read_text() for name in file_names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        limits.append(math.ceil(quota / period))
    return min(limits, default=None)


_VISIBLE_CPU_COUNT = os.process_cpu_count() or 1
CPU_COUNT = min(_VISIBLE_CPU_COUNT, read_cpu_quota() or _VISIBLE_CPU_COUNT)
_pool = ThreadPoolExecutor(CPU_COUNT, "stagefit")


def call_after_fork(function: Callable[[], object]) -> None:
    """Call `function` in every forked child, which inherits locks and pools but none of their threads."""
    if hasattr(os, "register_at_fork"):  # not on Windows
        os.register_at_fork(after_in_child=function)


def _replace_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(CPU_COUNT, "stagefit")


call_after_fork(_replace_pool)


def split_into_batches[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    return map(list, batched(items, size, strict=False))


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, computed on every core. Calls must not be nested.

    The number of pending results is bounded, so memory use does not grow with `items`.
    """
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(_pool.submit(function, item))
            if len(pending) > 2 * CPU_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            if not future.cancel():
                future.exception()  # blocks, so that no work outlives its caller
