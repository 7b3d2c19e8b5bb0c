"""What the training methods share that fit a whole head on frozen features, without epochs."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.common.logging import logger
from pipeline.models.artifact import ValidationResult
from pipeline.models.hdf5 import Weights
from pipeline.models.layer_names import is_backbone_layer
from pipeline.runs.snapshot import StageSnapshot
from pipeline.runs.state import ComputePolicy, Diagnosis, EpochRecord, StageState
from pipeline.training.context import StageContext


@dataclass(frozen=True, kw_only=True)
class SolvedHead:
    description: str
    """The start of the line that is logged."""
    weights: Weights
    refit_weights: Weights
    """The layers that differ after the fit on the validation images too."""
    settings: dict[str, Any]
    """The values of `model.head` and `model.centres` that build these layers."""
    result: ValidationResult
    train_logits: np.ndarray
    """Out of fold."""
    train_targets: np.ndarray
    diagnosis: Diagnosis | None
    policy: ComputePolicy | None = None
    ood_statistics: dict[str, np.ndarray] | None = None


def create_solved_snapshot(context: StageContext, head: SolvedHead, start_time: float) -> StageSnapshot:
    """Return the finished stage, in which `head` replaces the model's. `start_time` is from `time.monotonic`."""
    state = context.checkpoint.state
    initial_weights = context.checkpoint.get_weights_at(state.best)
    initial_head = {name: arrays for name, arrays in initial_weights.items() if not is_backbone_layer(name)}
    choices = {key: value for key, value in state.choices.items() if key != "model.centres"} | head.settings
    architecture = None
    layer_order = list(initial_weights)
    if _get_shapes(initial_head) != _get_shapes(head.weights):
        config = state.replace_fields(choices=choices).resolve_config()
        architecture, layer_order = context.model_factory.replace_head(config, state.task)
    weights = initial_weights | head.weights
    loss, accuracy = state.task.objective.compute_loss_and_accuracy(head.train_logits, head.train_targets)
    record = EpochRecord(
        stage=context.stage_index,
        epoch=1,
        learning_rate=0,
        loss=loss,
        accuracy=accuracy,
        val_loss=head.result.val_loss,
        val_accuracy=head.result.val_accuracy,
        seconds=round(time.monotonic() - start_time, 2),
    )
    logger.info(
        f"  {head.description}: val_loss {record.val_loss:.3f}  val_accuracy {record.val_accuracy:.1%}  "
        f"{record.seconds:.1f} s. It is then fitted with the validation images too."
    )
    is_best = state.is_new_best(head.result)
    return StageSnapshot(
        stage_index=context.stage_index,
        stage_state=StageState(policy=head.policy, segments=[(0, 1)], epoch=1, best=head.result, finished=True),
        weights={name: weights[name] for name in layer_order},
        log=(record,),
        start_weights=initial_head if state.best else {},
        architecture=architecture,
        choices=choices,
        refit=(head.result, head.refit_weights) if is_best else None,
        diagnosis=head.diagnosis if is_best else None,
        ood_statistics=head.ood_statistics if is_best else None,
    )


def _get_shapes(weights: Weights) -> dict[str, list[tuple[int, ...]]]:
    return {name: [array.shape for array in arrays] for name, arrays in weights.items()}
