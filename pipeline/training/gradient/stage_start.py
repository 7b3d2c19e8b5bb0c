"""The first snapshot of a gradient stage: its baseline, its linear probe and its learning rate."""

import math
from dataclasses import replace

import numpy as np

from pipeline.common.logging import logger
from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.models.artifact import ValidationResult
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.snapshot import StageSnapshot
from pipeline.runs.state import StageState
from pipeline.training.gradient import probe_initialization
from pipeline.training.gradient.lr_finder import run_range_test
from pipeline.training.gradient.stage_model import StageModel
from pipeline.training.probing import fit_probe


def start_stage(stage_model: StageModel, checkpoint: Checkpoint) -> StageSnapshot:
    """Return the stage at step 0. `stage_model` must hold the run's best weights, and is left at the snapshot's."""
    state = checkpoint.state
    stage_index = stage_model.stage_index
    stage_config = state.config.get_stage(stage_index)
    stage_state = StageState(
        policy=stage_model.policy,
        segments=[(0, stage_config.epochs)],
        steps_per_epoch=stage_model.sampler.get_steps_per_epoch(stage_index),
    )
    snapshot = StageSnapshot(
        stage_index=stage_index, stage_state=stage_state, weights=checkpoint.get_weights_at(state.best)
    )
    is_first_stage = not state.latest_stage
    if is_first_stage and 0 in state.stages and not state.stages[0].best:
        result = validate_logits(stage_model, checkpoint, stage_model.compute_val_logits(), stage_index=0, epoch=0)
        logger.info(f"Before training, the given weights have a validation accuracy of {result.val_accuracy:.1%}.")
        snapshot = replace(snapshot, initial_result=result)
    elif stage_model.has_frozen_layers:
        # The validation rows are read most often, so they enter the cache before it can fill up.
        stage_model.map_rows(stage_model.sampler.val_samples, PLAIN_VIEW, lambda rows: rows[:, :1], 1)
    if is_first_stage and stage_model.trains_head_only:
        snapshot = _add_probe(snapshot, stage_model, checkpoint)
    if stage_config.learning_rate == "auto":
        range_test = run_range_test(stage_model, snapshot.weights, state.config.finder)
        logger.info(f"The finder chose stage{stage_index}.learning_rate={range_test.high:g}")
        snapshot = replace(snapshot, stage_state=snapshot.stage_state.replace_fields(range_test=range_test))
    start_weights = stage_model.submodel.get_weights(snapshot.weights)
    best_weights = start_weights if snapshot.stage_state.best else {}
    return replace(snapshot, start_weights=start_weights, best_weights=best_weights)


def validate_logits(
    stage_model: StageModel, checkpoint: Checkpoint, logits: np.ndarray, stage_index: int, epoch: int
) -> ValidationResult:
    """Score and calibrate the logits of the validation images."""
    sampler = stage_model.sampler
    targets = sampler.encode_targets(sampler.val_samples)
    objective = sampler.task.objective
    loss, accuracy = objective.compute_loss_and_accuracy(logits, targets)
    monitors_loss = checkpoint.state.config.monitor == "val_loss"
    scores = (objective.compute_losses if monitors_loss else objective.compute_accuracies)(logits, targets)
    return ValidationResult(
        stage=stage_index,
        epoch=epoch,
        val_loss=loss,
        val_accuracy=accuracy,
        calibration=objective.calibrate(logits, targets, checkpoint.get_group_ids(sampler.val_samples)),
        standard_error=float(scores.std() / math.sqrt(len(scores))),
    )


def _add_probe(snapshot: StageSnapshot, stage_model: StageModel, checkpoint: Checkpoint) -> StageSnapshot:
    """Diagnose the labels while the features are still frozen, and start from the probe if the settings say so."""
    state = checkpoint.state
    config = state.resolve_config()
    stage_index = snapshot.stage_index
    sampler = stage_model.sampler
    starts_from_probe = 0 not in state.stages and probe_initialization.should_start_from_probe(config, stage_index)
    cached_views = sampler.list_cached_views(stage_index)
    views = cached_views[:1]
    if starts_from_probe:
        views = probe_initialization.list_probe_views(cached_views, len(sampler.train_samples))
    probe = fit_probe(checkpoint, stage_model.extractor, sampler, views)
    snapshot = replace(snapshot, diagnosis=probe.diagnose(state.task, stage_index, 0, state.started_fine_tuned))
    if not starts_from_probe:
        return snapshot
    initial_head = probe_initialization.create_initial_head(probe, config, state.task)
    weights = snapshot.weights | initial_head.weights
    stage_model.submodel.load_state(weights, [], 0)
    logits = stage_model.compute_val_logits()
    calibration = probe.calibrate(state.task, initial_head.scale)
    result = validate_logits(stage_model, checkpoint, logits, stage_index, epoch=0).model_copy(
        update={"calibration": calibration}
    )
    # The probe is refitted with the validation images and an epoch is not, so an epoch that wins by chance is worse.
    margin = result.standard_error
    logger.info(f"  from a linear probe  val_loss {result.val_loss:.3f}  val_accuracy {result.val_accuracy:.1%}")
    stage_state = snapshot.stage_state.replace_fields(best=result, probe_loss=result.val_loss, probe_margin=margin)
    return replace(snapshot, stage_state=stage_state, weights=weights, refit=(result, initial_head.refit_weights))
