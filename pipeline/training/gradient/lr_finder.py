"""The learning-rate range test (Smith, 2017), on one stage."""

import itertools
import math

import keras

from lrs.learningratefinder import LearningRateFinder
from pipeline.common.errors import DivergenceError, Setting
from pipeline.common.logging import track_progress
from pipeline.config import FinderConfig
from pipeline.models.hdf5 import Weights
from pipeline.runs.state import RangeTest
from pipeline.training.gradient.stage_model import StageModel

_SMOOTHING_DECADES = 0.6
_MIN_STEP_COUNT = 20
_MIN_LOSS_COUNT = 5
_WARMUP_RATE_FACTOR = 5
_MIN_WARMUP_RATE = 1e-3  # a head that adapts to the batch statistics makes the loss fall at any rate
_MAX_BACKBONE_ADAM_RATE = 3e-3


def run_range_test(stage_model: StageModel, weights: Weights, finder_config: FinderConfig) -> RangeTest:
    """Run the test on training images, and then restore `weights`, which `stage_model` must hold.

    It computes at most about `finder_config.max_epochs` epochs of batches. A head's steps cost little beyond their
    batches, and a new head needs many steps to show progress, so it cycles through those batches.
    """
    submodel = stage_model.submodel
    max_batch_count = finder_config.max_epochs * stage_model.sampler.steps_per_pass
    if stage_model.trains_head_only:
        step_count = finder_config.head_steps
    else:
        step_count = min(finder_config.steps, max(max_batch_count, _MIN_STEP_COUNT))
    smoothing_step_count = _SMOOTHING_DECADES * step_count / math.log10(finder_config.end / finder_config.start)
    finder = LearningRateFinder(submodel.model, beta=1 - 1 / max(smoothing_step_count, 2))
    with (
        stage_model.stream_batches(range(min(step_count, max_batch_count))) as batch_stream,
        track_progress(f"Stage {stage_model.stage_index}, finding the rate", step_count) as advance,
    ):
        batches = itertools.cycle(batch_stream) if step_count > max_batch_count else batch_stream

        def train_step(learning_rate: float) -> float:
            submodel.model.optimizer.learning_rate = learning_rate
            advance(1)
            return float(submodel.train_step(*next(batches))[0])

        finder.sweep(train_step, finder_config.start, finder_config.end, step_count)
    submodel.load_state(weights, [], 0)
    if len(finder.losses) < _MIN_LOSS_COUNT:
        lower_start = Setting("finder.start", f"{finder_config.start / 100:g}")
        raise DivergenceError(
            t"The loss diverged at the finder's first rates, from finder.start={finder_config.start:g}. "
            t"Start lower, with {lower_start}."
        )
    suggested_low, suggested_high = finder.suggest_cycle()
    factor = _adjust_rate(suggested_high, stage_model) / suggested_high
    low, high = (float(f"{rate * factor:.2g}") for rate in (suggested_low, suggested_high))
    return RangeTest(rates=finder.lrs, losses=finder.losses, low=low, high=high)


def _adjust_rate(rate: float, stage_model: StageModel) -> float:
    """Adapt the finder's rate to Adam on backbone layers.

    The sweep is itself a warm-up. After one, layers with BatchNorm learn best near the rate at which the loss turns up.
    Adam moves every weight by about its rate, so past a limit it erases them, even if a weak model's loss stays flat.
    """
    stage_config = stage_model.stage_config
    if stage_model.trains_head_only or stage_config.optimizer not in ("adam", "adamw"):
        return rate
    updates_batch_norm = any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for layer in stage_model.submodel.model.layers
    )
    if stage_config.warmup_epochs and updates_batch_norm:
        rate = max(rate * _WARMUP_RATE_FACTOR, _MIN_WARMUP_RATE)
    return min(rate, _MAX_BACKBONE_ADAM_RATE)
