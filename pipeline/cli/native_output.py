"""Hiding what native libraries write to standard error, unless the process crashes.

A crashed process can print nothing more, so the output goes to a temporary file and a small watchdog process prints
its end. This file is also that watchdog's script, and therefore imports only the standard library.
"""

import os
import sys

_MAX_TAIL_BYTES = 2000


def hide_native_output() -> int | None:
    """Redirect descriptor 2. Return the descriptor to pass to `report_normal_exit`, or None if there is no watchdog."""
    import subprocess
    import tempfile

    read_descriptor, write_descriptor = os.pipe()
    try:
        with tempfile.TemporaryFile() as log_file:
            command = [sys.executable, "-I", "-S", __file__]
            subprocess.Popen(command, stdin=read_descriptor, stdout=log_file, start_new_session=True)
            os.dup2(log_file.fileno(), 2)
    except OSError:  # no writable temporary directory, or no more processes: the output stays visible
        os.close(write_descriptor)
        return None
    finally:
        os.close(read_descriptor)
    return write_descriptor


def report_normal_exit(watchdog_descriptor: int) -> None:
    os.write(watchdog_descriptor, b"\0")


def _run_watchdog() -> None:
    """Wait on descriptor 0. If it closes without a byte, copy the end of the file on descriptor 1 to descriptor 2."""
    if os.read(0, 1):
        return
    os.lseek(1, max(0, os.fstat(1).st_size - _MAX_TAIL_BYTES), os.SEEK_SET)
    message = b"Error: stagefit crashed or was killed. A kill without a reason usually means too little memory.\n"
    if tail := os.read(1, _MAX_TAIL_BYTES).strip():
        message += b"The last output of its native libraries:\n" + tail + b"\n"
    os.write(2, message)


if __name__ == "__main__":
    _run_watchdog()
