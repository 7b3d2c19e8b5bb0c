"""Running a command as a process: its environment, output streams, error messages and exit status."""

import faulthandler
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

from pipeline.cli.native_output import hide_native_output, report_normal_exit
from pipeline.common.environment import apply_default_environment
from pipeline.common.errors import Hint, Setting, UserError, join_shell_words
from pipeline.common.installation import report_missing_packages
from pipeline.common.interrupts import Interrupted
from pipeline.common.logging import log_to_stderr, logger, sanitize_terminal_text

_USER_ERROR_STATUS = 2
_SIGNAL_STATUS_OFFSET = 128
_BROKEN_PIPE_STATUS = 141


def run_process(command: Callable[[], object]) -> NoReturn:
    """Configure this process, call `command` and exit with its status."""
    from pipeline.data.pillow_settings import configure_pillow

    apply_default_environment()
    configure_pillow()
    os.environ.update(KERAS_BACKEND="tensorflow", KERAS_HOME=os.devnull)  # so that no keras.json is read
    watchdog_descriptor = None if os.environ.get("STAGEFIT_DEBUG") else _silence_libraries()
    faulthandler.enable(sys.stderr, all_threads=False)  # prints a fatal signal's name and the Python stack
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGINT, _raise_interrupted)
    signal.signal(signal.SIGTERM, _raise_interrupted)
    with log_to_stderr(force=True):
        exit_status = _run_command(command)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if watchdog_descriptor is not None:
        with suppress(OSError):
            report_normal_exit(watchdog_descriptor)
    os._exit(exit_status)  # every file is closed by now, and TensorFlow takes a second or more to unload


def print_result(result: object) -> None:
    """Print `result` on standard output, without terminal control codes."""
    print(sanitize_terminal_text(str(result)))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def format_hint(hint: Hint) -> str:
    """Return a hint as command-line options."""
    if isinstance(hint, Setting):
        return join_shell_words("--set", hint)
    option = "--" + hint.name.removesuffix("_run").replace("_", "-")
    return option if hint.value is None or hint.value is True else join_shell_words(option, hint.value)


def _raise_interrupted(signal_number: int, frame: FrameType | None) -> None:
    raise Interrupted(signal_number)


def _run_command(command: Callable[[], object]) -> int:
    """Call `command`, log its failure if any, and return the exit status."""
    try:
        with report_missing_packages():
            command()
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except Interrupted as interrupt:
        logger.warning(f"{str(interrupt) or 'Stopped.'} Repeat the command to resume.")
        return _SIGNAL_STATUS_OFFSET + interrupt.signal_number
    except UserError as error:
        logger.error(f"Error: {error.format_message(format_hint)}")
        return _USER_ERROR_STATUS
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        cause = f"{error.filename or 'a file'}: {error.strerror or error}"
        logger.error(f"Error: {cause}. Fix that, then repeat the command.")
        return _USER_ERROR_STATUS
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _silence_libraries() -> int | None:
    """Hide the native output, log records and warnings of other libraries. Return `hide_native_output`'s result."""
    # TensorFlow and LiteRT write to descriptor 2 at any log level, so sys.stderr moves to a duplicate of it.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace")
    logging.setLogRecordFactory(_create_log_record)
    logging.getLogger().addHandler(logging.NullHandler())  # or absl installs one, which would repeat our records
    warnings.simplefilter("ignore")
    return hide_native_output()


def _create_log_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    """Give other libraries' records a level that no handler accepts.

    Some libraries install handlers of their own, and `logging.disable` would mute this package's logger too.
    """
    record = logging.LogRecord(*arguments, **options)
    if record.name != logger.name:
        record.levelno = logging.NOTSET - 1
    return record
