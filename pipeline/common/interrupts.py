"""Deferring SIGINT and SIGTERM until the current step is complete and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(BaseException):
    """A signal stopped the work. It is not a KeyboardInterrupt, which Typer would turn into a silent exit."""

    def __init__(self, signal_number: int, message: str = "") -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def defer_interrupts() -> Iterator[list[int]]:
    """Yield the list of signals received. A second signal raises `Interrupted` at once, which is as safe as a kill."""
    received_signals: list[int] = []

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        if received_signals:
            raise Interrupted(signal_number)
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may install a handler
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
