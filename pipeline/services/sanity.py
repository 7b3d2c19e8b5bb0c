"""Two quick checks before a long run: the first loss is that of an untrained head, and one batch can be overfitted."""

from dataclasses import dataclass

import numpy as np

from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.runs.request import TrainingRequest
from pipeline.training.preparation import open_scratch_stage

_MAX_IMAGE_COUNT = 32
_MAX_STEP_COUNT = 300
_STEPS_PER_EVALUATION = 10
_LEARNING_RATE = 1e-3  # Adam's default, so that the result depends on the data and the model, not on the settings
_MIN_LOSS_RATIO = 0.8
_MAX_LOSS_RATIO = 1.2


@dataclass(frozen=True)
class SanityResult:
    initial_loss: float
    expected_loss: float
    """The loss of an untrained head."""
    is_initial_loss_plausible: bool
    image_count: int
    step_count: int
    final_loss: float
    final_accuracy: float
    is_overfitted: bool

    @property
    def passed(self) -> bool:
        return self.is_initial_loss_plausible and self.is_overfitted


def run_sanity_check(request: TrainingRequest) -> SanityResult:
    """Overfit one batch of training images. Nothing is written to `request.run_directory`."""
    with open_scratch_stage(request) as scratch:
        sampler = scratch.stage_model.sampler
        shuffled_indices = np.random.default_rng(scratch.state.config.seed).permutation(len(sampler.train_samples))
        samples = [sampler.train_samples[index] for index in shuffled_indices[:_MAX_IMAGE_COUNT]]
        inputs = scratch.stage_model.extractor.compute_rows([(sample, PLAIN_VIEW) for sample in samples])
        targets = sampler.encode_targets(samples)
    objective = scratch.state.task.objective
    submodel = scratch.stage_model.submodel
    initial_loss, _ = objective.compute_loss_and_accuracy(submodel.compute_logits(inputs), targets)

    submodel.model.optimizer.learning_rate = _LEARNING_RATE
    step_count = 0
    while step_count < _MAX_STEP_COUNT:
        for _ in range(_STEPS_PER_EVALUATION):
            submodel.train_step(inputs, targets, np.ones(len(inputs), np.float32))
        step_count += _STEPS_PER_EVALUATION
        loss, accuracy = objective.compute_loss_and_accuracy(submodel.compute_logits(inputs), targets)
        if accuracy == 1:
            break

    expected_loss = objective.compute_initial_loss(targets)
    # A head that starts from trained weights may have any lower loss.
    is_above_minimum = scratch.has_initial_weights or initial_loss > _MIN_LOSS_RATIO * expected_loss
    return SanityResult(
        initial_loss=initial_loss,
        expected_loss=expected_loss,
        is_initial_loss_plausible=is_above_minimum and initial_loss < _MAX_LOSS_RATIO * expected_loss,
        image_count=len(samples),
        step_count=step_count,
        final_loss=loss,
        final_accuracy=accuracy,
        is_overfitted=accuracy >= objective.overfit_accuracy,
    )
