"""What a training method reports of its stage, and the one function that turns a report into a checkpoint."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.models.artifact import ValidationResult
from pipeline.models.hdf5 import Weights
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.state import Diagnosis, EpochRecord, StageState


@dataclass(frozen=True, kw_only=True)
class StageSnapshot:
    """One stage at one step. An optional field that is None leaves the checkpoint's value unchanged."""

    stage_index: int
    stage_state: StageState
    weights: Weights
    """The whole model at this step."""
    log: tuple[EpochRecord, ...] = ()
    """Every epoch of this stage so far."""
    start_weights: Weights = field(default_factory=dict)
    best_weights: Weights = field(default_factory=dict)
    """This and `start_weights` hold only the layers that the stage trains."""
    optimizer_state: list[np.ndarray] = field(default_factory=list)
    architecture: str | None = None
    choices: dict[str, Any] | None = None
    """Replaces all of the run's choices."""
    refit: tuple[ValidationResult, Weights] | None = None
    """A result of this stage, and its head fitted again with the validation images."""
    diagnosis: Diagnosis | None = None
    ood_statistics: dict[str, np.ndarray] | None = None
    """Those of the stage's best model, if the method computes them itself."""
    initial_result: ValidationResult | None = None
    """The validation result of the weights that the run was started from."""


def get_snapshot(checkpoint: Checkpoint, stage_index: int) -> StageSnapshot | None:
    """Return the snapshot that a stage resumes from, or None if the stage has not begun."""
    state = checkpoint.state
    if stage_index not in state.stages:
        return None
    return StageSnapshot(
        stage_index=stage_index,
        stage_state=state.stages[stage_index],
        weights=checkpoint.weights,
        log=tuple(record for record in state.log if record.stage == stage_index),
        start_weights=checkpoint.stage_start_weights,
        best_weights=checkpoint.stage_best_weights,
        optimizer_state=checkpoint.optimizer_state,
    )


def apply_snapshot(checkpoint: Checkpoint, snapshot: StageSnapshot) -> Checkpoint:
    """Return `checkpoint` advanced to `snapshot`. Applying a snapshot twice equals applying it once."""
    state = checkpoint.state
    stages = state.stages | {snapshot.stage_index: snapshot.stage_state}
    if snapshot.initial_result:
        stages[0] = stages[0].replace_fields(best=snapshot.initial_result)
    earlier_log = [record for record in state.log if record.stage != snapshot.stage_index]
    state = state.replace_fields(
        stages=stages,
        active_stage=snapshot.stage_index,
        log=[*earlier_log, *snapshot.log],
        choices=state.choices if snapshot.choices is None else snapshot.choices,
        refit_position=snapshot.refit[0].position if snapshot.refit else state.refit_position,
        diagnosis=snapshot.diagnosis or state.diagnosis,
    )
    if snapshot.ood_statistics is not None and snapshot.stage_state.best:
        state = state.replace_fields(ood_position=snapshot.stage_state.best.position)
        checkpoint = replace(checkpoint, ood_statistics=snapshot.ood_statistics)
    return replace(
        checkpoint,
        state=state,
        architecture=snapshot.architecture or checkpoint.architecture,
        weights=snapshot.weights,
        optimizer_state=snapshot.optimizer_state,
        stage_best_weights=snapshot.best_weights,
        stage_start_weights=snapshot.start_weights,
        refit_weights=snapshot.refit[1] if snapshot.refit else checkpoint.refit_weights,
    )
