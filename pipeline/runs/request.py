"""The validated arguments of one training command."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.common.errors import Argument, UserError, format_command
from pipeline.config import STAGE_INDICES
from pipeline.config.loading import ConfigOverrides, OverrideArguments, parse_overrides


@dataclass(frozen=True)
class TrainingRequest:
    data: Path | None
    run_directory: Path
    overrides: ConfigOverrides
    stages: tuple[int, ...] = STAGE_INDICES
    resume: Path | None = None
    weights: Path | None = None
    redo: int | None = None
    from_run: Path | None = None
    rows: Any = None
    """A DataFrame or a list of labels, in place of `data`."""

    @property
    def correction_tables(self) -> list[str]:
        """The tables that this command names itself."""
        return list(self.overrides.get("data.corrections") or [])

    @property
    def start_paths(self) -> dict[str, Path]:
        """The arguments that say where to start, by name. A valid request has at most one."""
        paths = {"resume": self.resume, "weights": self.weights, "from_run": self.from_run}
        return {name: path for name, path in paths.items() if path}


def create_request(
    data: Any,
    run: str | Path,
    config: str | Path | None,
    overrides: OverrideArguments | None,
    stage: int | tuple[int, ...] | None,
    resume: str | Path | None = None,
    weights: str | Path | None = None,
    redo: int | None = None,
    from_run: str | Path | None = None,
) -> TrainingRequest:
    """Validate the arguments of `pipeline.train`. It reads `config` and nothing else."""
    stages = (stage,) if isinstance(stage, int) else stage or STAGE_INDICES
    _check_stages(stages, redo)
    is_path = isinstance(data, str | os.PathLike)
    request = TrainingRequest(
        data=_expand_path(data) if is_path else None,
        run_directory=Path(run).expanduser(),
        overrides=_make_correction_paths_absolute(parse_overrides(config, overrides)),
        stages=stages,
        resume=_expand_path(resume),
        weights=_expand_path(weights),
        redo=redo,
        from_run=_expand_path(from_run),
        rows=None if is_path else data,
    )
    if len(request.start_paths) > 1:
        first, second, *_ = map(Argument, request.start_paths)
        raise UserError(t"{first} and {second} each say where to start: expected at most one of them.")
    return request


def _check_stages(stages: tuple[int, ...], redo: int | None) -> None:
    for argument in [*(Argument("stage", stage_index) for stage_index in stages), Argument("redo", redo)]:
        if argument.value not in (None, *STAGE_INDICES):
            raise UserError(t"Invalid {argument}. The stages are 1, 2 and 3.")
    if redo is not None and redo > max(stages):
        raise UserError(
            t"{Argument('redo', redo)} names a stage that this command does not train. "
            t"Use `{format_command('train', '--redo', redo)}`."
        )


def _expand_path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _make_correction_paths_absolute(overrides: ConfigOverrides) -> ConfigOverrides:
    """The run must find its tables from any working directory."""
    tables = overrides.get("data.corrections")
    if not tables:
        return overrides
    names = tables if isinstance(tables, list | tuple) else [tables]
    return overrides | {"data.corrections": [str(Path(str(name)).expanduser().absolute()) for name in names]}
