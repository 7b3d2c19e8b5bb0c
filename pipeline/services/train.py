"""Training, from the request to the evaluated result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.common.atomic import write_atomic
from pipeline.common.cache import compute_fingerprint
from pipeline.common.errors import Argument, UserError
from pipeline.common.logging import logger
from pipeline.config import Config
from pipeline.config.loading import build_config
from pipeline.data.readers.dataframe import convert_rows_to_csv
from pipeline.data.readers.layouts import check_outside_data
from pipeline.graph.hardware import describe_device
from pipeline.graph.runner import share_compiled_graphs
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.dataset_diff import load_unchanged_dataset
from pipeline.runs.directory import LABELS_DIRECTORY, RunDirectory
from pipeline.runs.pending_request import track_pending_request
from pipeline.runs.plan import apply_plan, create_plan, list_stages_to_train
from pipeline.runs.request import TrainingRequest
from pipeline.training.cluster import get_worker_rank
from pipeline.training.methods import get_training_method
from pipeline.training.preparation import ModelFactory, prepare_checkpoint
from pipeline.training.stage_runner import run_stages


@dataclass(frozen=True)
class TrainingResult:
    run: Path
    model: Path
    report: Path
    metrics: dict[str, Any]
    """The content of metrics.json. Empty on workers other than the chief."""


def train_run(request: TrainingRequest, callbacks: Sequence[Any] = (), evaluate: bool = True) -> TrainingResult:
    """Train the requested stages in the run directory and, if `evaluate`, write its metrics and report."""
    run_directory = RunDirectory(request.run_directory)
    metrics = {}
    _, worker_index = get_worker_rank()
    if worker_index:
        _run_worker(request, callbacks)
    else:
        with lock_run(request, run_directory) as request, share_compiled_graphs():
            checkpoint = _run_chief(request, run_directory, callbacks)
            if evaluate:
                from pipeline.services.report import evaluate_and_report

                metrics = dict(evaluate_and_report(run_directory, checkpoint))
    return TrainingResult(run_directory.path, run_directory.best_path, run_directory.path / "report.html", metrics)


@contextmanager
def lock_run(request: TrainingRequest, run_directory: RunDirectory) -> Iterator[TrainingRequest]:
    """Hold the run's lock. Labels in memory become a table in the run directory, which the yielded request names."""
    check_outside_data(run_directory.path, request.data, "run")
    csv_text = None if request.rows is None else convert_rows_to_csv(request.rows, build_config(request.overrides).data)
    with run_directory.lock():
        if csv_text:
            table_path = run_directory.path / LABELS_DIRECTORY / f"given-{compute_fingerprint(csv_text).hex()[:12]}.csv"
            run_directory.update_marker()
            write_atomic(table_path, csv_text)
            request = replace(request, data=table_path, rows=None)
        yield request


def _run_chief(request: TrainingRequest, run_directory: RunDirectory, callbacks: Sequence[Any]) -> Checkpoint:
    worker_count, _ = get_worker_rank()
    is_distributed = worker_count > 1
    model_factory = ModelFactory()
    with _broadcast_errors(is_distributed), track_pending_request(request, run_directory) as request:
        plan = create_plan(request, run_directory)
        state = plan.start.run.state
        stage_indices = list_stages_to_train(state, request)
        _check_callbacks(state.config, stage_indices, callbacks)
        if stage_indices and not is_distributed:
            logger.info(describe_device())
        has_steps = any(get_training_method(state.config, index).has_steps for index in state.remaining_stages)
        needs_keras = is_distributed or (bool(stage_indices) and has_steps)
        checkpoint = apply_plan(plan, prepare_checkpoint(plan.start.run, model_factory, needs_keras), run_directory)
    if is_distributed:
        from pipeline.training.gradient.workers import broadcast_checkpoint

        broadcast_checkpoint(checkpoint)
    if not stage_indices:
        logger.info("Nothing is left to train. To go further, raise the last stage's epochs, or redo a stage.")
    return run_stages(checkpoint, stage_indices, model_factory, callbacks, run_directory)


def _run_worker(request: TrainingRequest, callbacks: Sequence[Any]) -> None:
    from pipeline.training.gradient.workers import receive_checkpoint

    checkpoint = receive_checkpoint()
    source = request.data or Path(checkpoint.state.source)
    checkpoint = checkpoint.relocate_data(source)
    load_unchanged_dataset(checkpoint, source, RunDirectory(request.run_directory))
    run_stages(checkpoint, list_stages_to_train(checkpoint.state, request), ModelFactory(), callbacks, None)


def _check_callbacks(config: Config, stage_indices: Sequence[int], callbacks: Sequence[Any]) -> None:
    solved_stage = next((index for index in stage_indices if not get_training_method(config, index).has_steps), None)
    if solved_stage and callbacks:
        raise UserError(
            t"Stage {solved_stage} is solved in closed form, so it has no steps for Keras callbacks to observe. "
            t"Train it without them, with {Argument('stage', solved_stage)}, or give it an optimizer such as adam."
        )
    if callbacks:
        from pipeline.training.gradient.callbacks import check_callback_types

        check_callback_types(callbacks)
    if config.tensorboard and not find_spec("tensorboard"):
        raise UserError("tensorboard is true, but TensorBoard is not installed. Run `pip install tensorboard`.")
    if config.tensorboard and solved_stage:
        logger.warning(f"Stage {solved_stage} is solved in closed form, so TensorBoard gets no curve of it.")


@contextmanager
def _broadcast_errors(is_distributed: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if is_distributed:
            from pipeline.training.gradient.workers import broadcast_error

            broadcast_error(error)
        raise
