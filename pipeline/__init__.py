"""stagefit: a directory of labelled images in, a fine-tuned and evaluated Keras classifier out.

    result = pipeline.train("images", "runs/first", config="fast")
    pipeline.load("runs/first").predict(["new.jpg"])

Importing this package is quick and has no side effects: TensorFlow loads when it is first needed. Progress goes to the
`pipeline` logger, and is printed on standard error unless the host process has configured logging.
"""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.common.errors import UserError

if TYPE_CHECKING:
    from pipeline.inference.predictor import Predictor
    from pipeline.services.train import TrainingResult

__all__ = ["UserError", "evaluate", "load", "train"]
__version__ = "0.4.2"


def train(
    data: Any,
    run: str | Path,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | Iterable[str] | None = None,
    *,
    stage: int | None = None,
    resume: str | Path | None = None,
    weights: str | Path | None = None,
    redo: int | None = None,
    from_run: str | Path | None = None,
    callbacks: Sequence[Any] = (),
) -> "TrainingResult":  # noqa: UP037 (unquoted, it makes inspect.signature raise)
    """Train or resume the run in the directory `run`, evaluate it and write its report, as `stagefit train` does.

    `data` is a path, a DataFrame, a list of (path, label) or (path, label, split), or None for the run's own data.
    `overrides` is a mapping by dotted key, or KEY=VALUE strings.
    `callbacks` are Keras callbacks, to which each stage is one call of `fit`.
    """
    with _enter_library_call():
        from pipeline.common.environment import warn_if_onednn_is_disabled
        from pipeline.common.interrupts import Interrupted
        from pipeline.models.keras.global_state import isolate_keras_state
        from pipeline.runs.request import create_request
        from pipeline.services.train import train_run

        request = create_request(data, run, config, overrides, stage, resume, weights, redo, from_run)
        warn_if_onednn_is_disabled()
        try:
            with isolate_keras_state():
                return train_run(request, callbacks)
        except Interrupted as interrupt:
            exception_type = KeyboardInterrupt if interrupt.signal_number == signal.SIGINT else SystemExit
            raise exception_type(str(interrupt)) from None


def load(model: str | Path, overrides: Mapping[str, Any] | Iterable[str] | None = None) -> "Predictor":  # noqa: UP037
    """Load a run directory's best model, or one checkpoint.

    `overrides` can change predict.flip, predict.recall and predict.false_alarm_rate.
    """
    with _enter_library_call():
        from pipeline.config.loading import parse_overrides
        from pipeline.inference.predictor import Predictor

        return Predictor(Path(model), parse_overrides(None, overrides))


def evaluate(
    model: str | Path,
    data: Any = None,
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | Iterable[str] | None = None,
    *,
    split: str | None = None,
) -> Mapping[str, Any]:
    """Return the scores that `stagefit evaluate --json` prints. Without `data`, score the run's own test images."""
    with _enter_library_call():
        from pipeline.config.loading import build_config, parse_overrides
        from pipeline.data.readers.dataframe import convert_rows_to_csv
        from pipeline.services.evaluate import evaluate_model

        config_overrides = parse_overrides(config, overrides)
        if data is None or isinstance(data, str | os.PathLike):
            return evaluate_model(Path(model), None if data is None else Path(data), config_overrides, split)
        with tempfile.TemporaryDirectory() as temporary_directory:
            table_path = Path(temporary_directory, "labels.csv")
            table_path.write_text(convert_rows_to_csv(data, build_config(config_overrides).data), "utf-8")
            return evaluate_model(Path(model), table_path, config_overrides, split)


@contextmanager
def _enter_library_call() -> Iterator[None]:
    """Configure the environment and logging for one call. Imports belong inside, since they read the environment."""
    from pipeline.common.environment import use_default_environment
    from pipeline.common.installation import report_missing_packages
    from pipeline.common.logging import log_to_stderr

    with use_default_environment(), log_to_stderr(), report_missing_packages():
        yield
