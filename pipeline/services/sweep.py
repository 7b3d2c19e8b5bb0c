"""A grid of runs on one cache. Each has an ordinary run directory, so repeating the command resumes the sweep."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.common.cache import compute_fingerprint
from pipeline.common.errors import Argument, DivergenceError, UserError, format_list, format_setting_value
from pipeline.common.logging import logger
from pipeline.config import ConfigScope, filter_keys_by_scope
from pipeline.config.loading import ConfigOverrides, flatten_settings, parse_yaml
from pipeline.runs.config_diff import get_first_affected_stage
from pipeline.runs.directory import RunDirectory
from pipeline.runs.plan import build_checked_config
from pipeline.runs.request import TrainingRequest
from pipeline.runs.state import rank_runs
from pipeline.services.train import TrainingResult, train_run

MAX_RUN_COUNT = 1000
_MAX_RUN_NAME_LENGTH = 150


class SweepResult(NamedTuple):
    run_directories: list[Path]
    """The runs that did not diverge, in grid order."""
    best_result: TrainingResult
    """The best run on validation, which is the only one that is scored on the test images."""


def expand_grid(vary: list[str]) -> list[ConfigOverrides]:
    """Return every combination of the values in `vary`, whose elements have the form KEY=A,B."""
    values_by_key: ConfigOverrides = {}
    for axis in vary or [""]:
        key, _, values_text = axis.partition("=")
        if not values_text:
            raise UserError(
                t"{Argument('vary')} expects KEY=A,B, but received {axis!r}. "
                t"For example: {Argument('vary', 'stage1.optimizer=sgd,nesterov,adam')}"
            )
        source = f"the varied setting {axis}"
        values_by_key |= flatten_settings({key: parse_yaml(f"[{values_text}]", source)}, source)
    if split_keys := filter_keys_by_scope(values_by_key, ConfigScope.IMAGES | ConfigScope.SPLIT):
        raise UserError(
            f"Varying {format_list(split_keys)} would change the split, so the runs could not be compared. "
            "Train those runs separately."
        )
    run_count = math.prod(map(len, values_by_key.values()))
    if run_count > MAX_RUN_COUNT:
        raise UserError(f"The grid has {run_count:,} runs, over the limit of {MAX_RUN_COUNT:,}. Vary fewer values.")
    return [dict(zip(values_by_key, combination)) for combination in itertools.product(*values_by_key.values())]


def run_sweep(base_request: TrainingRequest, vary: list[str]) -> SweepResult:
    """Train each combination in a subdirectory of `base_request.run_directory`, and evaluate the best."""
    grid = expand_grid(vary)
    for overrides in grid:
        build_checked_config(base_request.overrides, overrides)
    first_varied_stage = get_first_affected_stage(list(grid[0]))
    finished_requests: dict[Path, TrainingRequest] = {}
    for run_index, overrides in enumerate(grid, 1):
        run_directory = base_request.run_directory / _format_run_name(overrides)
        request = replace(base_request, run_directory=run_directory, overrides=base_request.overrides | overrides)
        logger.info(f"Run {run_index} of {len(grid)}: {run_directory.name}")
        start_request = request
        if first_varied_stage > 1 and finished_requests and not RunDirectory(run_directory).last_path.exists():
            # Branch from the first run, so that the shared stages train once.
            start_request = replace(request, from_run=next(iter(finished_requests)), redo=first_varied_stage)
        try:
            train_run(start_request, evaluate=False)
        except DivergenceError:
            logger.warning("Its loss diverged, so it is excluded.")
        else:
            finished_requests[run_directory] = request
    if not finished_requests:
        raise UserError("The loss diverged in every run. Lower the learning rates, or set them to auto.")
    run_directories = list(finished_requests)
    ranking, _ = rank_runs([RunDirectory(path).read_trained_checkpoint().state for path in run_directories])
    best_request = finished_requests[run_directories[ranking[0]]]
    return SweepResult(run_directories, train_run(best_request))


def _format_run_name(overrides: ConfigOverrides) -> str:
    """Return a portable directory name. A fingerprint keeps it unique if characters were replaced or dropped."""
    name = ",".join(f"{key}={format_setting_value(value)}" for key, value in overrides.items())
    safe_name = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_MAX_RUN_NAME_LENGTH]
    return name if safe_name == name else f"{safe_name}-{compute_fingerprint(name).hex()[:6]}"
