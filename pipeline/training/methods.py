"""The table of training methods."""

from collections.abc import Generator

from pipeline.config import Config
from pipeline.models.registry import has_patch_head
from pipeline.runs.snapshot import StageSnapshot
from pipeline.training.context import StageContext, TrainingMethod
from pipeline.training.memory_bank_method import MemoryBankMethod
from pipeline.training.patch_method import PatchMethod
from pipeline.training.ridge_method import RidgeMethod


class GradientMethod:
    """Epochs of gradient descent. TensorFlow is imported only when a stage uses it."""

    has_steps = True

    def fit_stage(self, context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
        from pipeline.training.gradient.epoch_loop import fit_gradient_stage

        return fit_gradient_stage(context, resume)


TRAINING_METHODS: dict[str, TrainingMethod] = {
    "gradient": GradientMethod(),
    "ridge": RidgeMethod(),
    "patch": PatchMethod(),
    "memory_bank": MemoryBankMethod(),
}


def get_training_method(config: Config, stage_index: int) -> TrainingMethod:
    """Return the stage's method. Which one solves a head is known only after the task and the head are resolved."""
    name: str = config.get_stage(stage_index).method
    if name == "ridge" and has_patch_head(config):
        name = "memory_bank" if config.task == "anomaly" else "patch"
    return TRAINING_METHODS[name]
