"""The epoch loop of one stage. It can stop and resume at any step, which `model.fit` cannot."""

import math
import signal
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from lrs.callbacks import StepSchedule
from pipeline.common.errors import Argument, DivergenceError, Setting, UserError
from pipeline.common.interrupts import Interrupted, defer_interrupts
from pipeline.common.logging import logger, track_progress
from pipeline.models.artifact import ValidationResult
from pipeline.runs.schedules import create_schedule
from pipeline.runs.snapshot import StageSnapshot, apply_snapshot
from pipeline.runs.state import EpochRecord, StageState
from pipeline.training.cluster import get_worker_rank
from pipeline.training.context import StageContext
from pipeline.training.gradient.callbacks import LearningRateGuard
from pipeline.training.gradient.distributed import get_distributed_context
from pipeline.training.gradient.stage_model import StageModel
from pipeline.training.gradient.stage_start import start_stage, validate_logits
from pipeline.training.preparation import build_stage_model

_MAX_LOSS = 1000


class _StopRequested(Exception):
    pass


def fit_gradient_stage(context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
    """Train a stage by gradient descent. After SIGINT or SIGTERM it yields a snapshot and raises `Interrupted`."""
    stage_index = context.stage_index
    callbacks = list(context.callbacks)
    if context.output_directory and context.checkpoint.state.config.tensorboard:
        log_directory = context.output_directory / f"tensorboard/stage{stage_index}"
        callbacks.append(keras.callbacks.TensorBoard(str(log_directory), write_graph=False))
    try:
        stage_model = build_stage_model(
            context.checkpoint, stage_index, context.model_factory, context.image_loader, is_resumed=bool(resume)
        )
        _log_trainable_parameters(stage_model)
        if resume:
            stage_model.submodel.load_state(resume.weights, resume.optimizer_state, resume.stage_state.step)
        snapshot = resume or start_stage(stage_model, context.checkpoint)
        yield from _EpochLoop(stage_model, context, snapshot).run(callbacks)
    except tf.errors.ResourceExhaustedError:
        raise UserError(f"Stage {stage_index} ran out of memory. Lower batch_size or data.size.") from None
    except tf.errors.OpError as error:
        worker_count, _ = get_worker_rank()
        if worker_count == 1:
            raise
        raise UserError(f"A worker was lost ({type(error).__name__}). Start them all again to resume.") from None


def _log_trainable_parameters(stage_model: StageModel) -> None:
    trainable_count = sum(
        math.prod(variable.shape)
        for layer in stage_model.submodel.model.layers
        if layer.trainable_weights
        for variable in stage_model.model.get_layer(layer.name).trainable_weights
    )
    message = f"Stage {stage_model.stage_index}: {trainable_count:,} of {stage_model.model.count_params():,} parameters"
    message += " train" if stage_model.precision == "float32" else f" train in mixed {stage_model.precision}"
    if stage_model.has_frozen_layers:
        message += f"; frozen layers run in {'int8' if stage_model.policy.int8 else 'float'}"
    logger.info(f"{message}.")


class _EpochLoop:
    """Advances a snapshot. Between saves, the current weights and optimizer state are only in the Keras model."""

    def __init__(self, stage_model: StageModel, context: StageContext, snapshot: StageSnapshot) -> None:
        self._stage_model = stage_model
        self._submodel = stage_model.submodel
        self._checkpoint = context.checkpoint
        self._snapshot = snapshot
        self._stage_index = context.stage_index
        self._config = context.checkpoint.state.config
        self._stage_config = self._config.get_stage(self._stage_index)
        self._schedule = create_schedule(self._stage_config, snapshot.stage_state)
        self._distributed = get_distributed_context()
        self._val_targets = stage_model.sampler.encode_targets(stage_model.sampler.val_samples)
        self._is_committed = self._stage_index in context.checkpoint.state.stages
        self._signals: list[int] = []
        self._clock_time = self._save_time = time.monotonic()
        self._validation_seconds = 0.0

    @property
    def _state(self) -> StageState:
        return self._snapshot.stage_state

    def _update_state(self, **values: Any) -> None:
        self._snapshot = replace(self._snapshot, stage_state=self._state.replace_fields(**values))

    def run(self, callbacks: Sequence[keras.callbacks.Callback]) -> Generator[StageSnapshot]:
        model = self._submodel.model
        model.stop_training = False
        first_step = self._state.step
        step_count = self._stage_config.epochs * self._state.steps_per_epoch
        scheduler = StepSchedule(self._schedule, first_step)
        guards = [LearningRateGuard(scheduler)] if callbacks else []
        callback_list = keras.callbacks.CallbackList(
            [scheduler, *callbacks, *guards],
            model=model,
            epochs=self._stage_config.epochs,
            steps=self._state.steps_per_epoch,
            verbose=0,
        )
        if first_step:
            logger.info(f"Resuming at step {first_step:,} of {step_count:,}.")
        with (
            defer_interrupts() as self._signals,
            self._stage_model.stream_batches(range(first_step, step_count)) as batches,
            track_progress(f"Stage {self._stage_index}", step_count, first_step) as advance,
        ):
            callback_list.on_train_begin()
            with suppress(_StopRequested):
                while not self._state.finished:
                    callback_list.on_epoch_begin(self._state.epoch)
                    epoch_end_step = (self._state.epoch + 1) * self._state.steps_per_epoch
                    while self._state.step < epoch_end_step:
                        self._train_step(batches, callback_list)
                        advance(1)
                        if self._poll(is_before_validation=self._state.step == epoch_end_step):
                            yield self._take_snapshot()
                            self._save_time = time.monotonic()
                    record = self._end_epoch()
                    logs = record.model_dump(exclude={"stage", "epoch", "seconds"})
                    callback_list.on_epoch_end(record.epoch - 1, logs)
                    if model.stop_training:
                        self._update_state(finished=True)
            yield self._take_snapshot()
            callback_list.on_train_end()
            if self._signals or not self._state.finished:
                raise Interrupted(
                    self._signals[0] if self._signals else signal.SIGINT,
                    f"Stopped and saved at step {self._state.step:,} of stage {self._stage_index}.",
                )

    def _train_step(self, batches: Iterator[tuple[tf.Tensor, ...]], callbacks: keras.callbacks.CallbackList) -> None:
        batch_index = self._state.step % self._state.steps_per_epoch
        callbacks.on_train_batch_begin(batch_index)
        loss, accuracy = self._submodel.train_step(*next(batches)).numpy().tolist()
        if not loss < _MAX_LOSS:
            raise self._create_divergence_error(loss)
        self._update_state(
            step=self._state.step + 1,
            loss_sum=self._state.loss_sum + loss,
            accuracy_sum=self._state.accuracy_sum + accuracy,
        )
        callbacks.on_train_batch_end(batch_index, {"loss": loss, "accuracy": accuracy})

    def _poll(self, is_before_validation: bool) -> bool:
        """Agree with the other workers whether to stop or to save. Return whether a save is due."""
        unsaved_seconds = time.monotonic() - self._save_time
        if is_before_validation:  # which has no saves, so the steps would stay unsaved for that long too
            unsaved_seconds += self._validation_seconds
        is_save_due = self._distributed.is_chief and unsaved_seconds >= self._config.speed.save_seconds
        votes = np.array([bool(self._signals), is_save_due], np.float64)
        stop_votes, save_votes = self._distributed.all_reduce_sum(votes)
        if stop_votes:
            raise _StopRequested
        return bool(save_votes)

    def _stop_if_interrupted(self) -> None:
        # Several workers validate at their own pace, so they can agree to stop only between steps.
        if self._signals and self._distributed.worker_count == 1:
            raise _StopRequested

    def _take_snapshot(self) -> StageSnapshot:
        self._add_elapsed_time()
        trained_weights = self._submodel.get_weights(self._snapshot.weights)
        if not all(np.isfinite(array).all() for arrays in trained_weights.values() for array in arrays):
            raise self._create_divergence_error(math.nan)
        self._snapshot = replace(
            self._snapshot,
            weights=self._snapshot.weights | trained_weights,
            optimizer_state=self._submodel.get_optimizer_state(),
        )
        self._is_committed = True
        return self._snapshot

    def _add_elapsed_time(self) -> None:
        now = time.monotonic()
        self._update_state(seconds=self._state.seconds + now - self._clock_time)
        self._clock_time = now

    def _create_divergence_error(self, loss: float) -> DivergenceError:
        range_test = self._state.range_test
        rate = range_test.high if range_test else float(self._stage_config.learning_rate)
        lower_rate = Setting(f"stage{self._stage_index}.learning_rate", f"{rate / 10:g}")
        redo = t"{Argument('redo', self._stage_index)} " if self._is_committed else t""
        return DivergenceError(
            t"The loss diverged (it is {loss:.3g}) at step {self._state.step + 1:,} of stage {self._stage_index}. "
            t"Saved results are untouched.\nLower the rate: add {redo}{lower_rate}, or run `stagefit lr-find`."
        )

    def _end_epoch(self) -> EpochRecord:
        """Validate, log the epoch, and update the best weights and the early-stopping count."""
        validation_start_time = time.monotonic()
        logits = self._stage_model.compute_val_logits(self._stop_if_interrupted)
        self._validation_seconds = time.monotonic() - validation_start_time
        objective = self._checkpoint.state.task.objective
        val_loss, val_accuracy = objective.compute_loss_and_accuracy(logits, self._val_targets)
        if not math.isfinite(val_loss):
            raise self._create_divergence_error(val_loss)
        self._add_elapsed_time()
        state = self._state
        record = EpochRecord(
            stage=self._stage_index,
            epoch=state.epoch + 1,
            learning_rate=self._schedule(state.epoch * state.steps_per_epoch),
            loss=state.loss_sum / state.steps_per_epoch,
            accuracy=state.accuracy_sum / state.steps_per_epoch,
            val_loss=val_loss,
            val_accuracy=val_accuracy,
            seconds=round(state.seconds, 2),
        )
        self._snapshot = replace(self._snapshot, log=(*self._snapshot.log, record))
        self._update_state(epoch=record.epoch, loss_sum=0, accuracy_sum=0, seconds=0)
        rank_key = state.get_rank_key(ValidationResult(**record.model_dump()), self._config.monitor)
        if state.best is None or rank_key < state.get_rank_key(state.best, self._config.monitor):
            result = validate_logits(self._stage_model, self._checkpoint, logits, self._stage_index, record.epoch)
            self._update_state(best=result)
            self._snapshot = replace(self._snapshot, best_weights=self._submodel.get_weights(self._snapshot.weights))
        self._log_epoch(record)
        self._update_early_stopping(rank_key[0])
        return record

    def _log_epoch(self, record: EpochRecord) -> None:
        run_best = apply_snapshot(self._checkpoint, self._snapshot).state.best
        mark = "  best" if run_best and run_best.position == (record.stage, record.epoch) else ""
        logger.info(
            f"  epoch {record.epoch}/{self._stage_config.epochs}  loss {record.loss:.3f}  "
            f"accuracy {record.accuracy:.1%}  val_loss {record.val_loss:.3f}  "
            f"val_accuracy {record.val_accuracy:.1%}  {record.seconds:.1f} s{mark}"
        )

    def _update_early_stopping(self, measure: float) -> None:
        best_measure = self._state.early_stopping_best
        if best_measure is None or measure < best_measure - self._stage_config.min_delta:
            self._update_state(early_stopping_best=measure, stale_epochs=0)
        else:
            self._update_state(stale_epochs=self._state.stale_epochs + 1)
        stale_epochs = self._state.stale_epochs
        is_last_epoch = self._state.epoch >= self._stage_config.epochs
        stops_early = self._stage_config.patience is not None and stale_epochs >= self._stage_config.patience
        if stops_early and not is_last_epoch:
            logger.info(f"Stopping early: {self._config.monitor} has not improved for {stale_epochs} epochs.")
        self._update_state(finished=stops_early or is_last_epoch)
