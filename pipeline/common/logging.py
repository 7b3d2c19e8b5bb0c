"""The package's logger, its standard-error handler and progress bars.

Users' text is never interpreted as markup or as terminal control codes.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

logger = logging.getLogger("pipeline")

_PROGRESS_LOG_INTERVAL_SECONDS = 30
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _console.print(sanitize_terminal_text(record.getMessage()))


_console_handler = _ConsoleHandler()


def sanitize_terminal_text(text: str) -> str:
    """Replace control characters other than newline, and lone surrogates."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


@contextmanager
def log_to_stderr(force: bool = False) -> Iterator[None]:
    """Print progress on standard error inside the block.

    Unless `force` is true, this does nothing if the host process has configured a handler of its own.
    """
    if _console_handler in logger.handlers or (logger.hasHandlers() and not force):
        yield
        return
    previous_level = logger.level
    logger.setLevel(previous_level or logging.INFO)
    logger.addHandler(_console_handler)
    try:
        yield
    finally:
        logger.removeHandler(_console_handler)
        logger.setLevel(previous_level)


@contextmanager
def track_progress(title: str, total: int, initial_count: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. A terminal shows a bar with the time left; other handlers get a periodic record."""
    shows_bar = _console.is_terminal and _console_handler in logger.handlers and logger.isEnabledFor(logging.INFO)
    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=_console,
        transient=True,
        disable=not shows_bar,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    task_id = progress_bar.add_task(title, total=total, completed=initial_count)
    start_time = last_log_time = time.monotonic()
    completed_count = initial_count

    def advance(count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += count
        progress_bar.advance(task_id, count)
        now = time.monotonic()
        is_log_due = now - last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS
        if is_log_due and not shows_bar and initial_count < completed_count < total:
            last_log_time = now
            seconds_left = (now - start_time) * (total - completed_count) / (completed_count - initial_count)
            logger.info(f"{title}: {completed_count / total:.0%}, about {seconds_left:,.0f} s left")

    with progress_bar:
        yield advance
