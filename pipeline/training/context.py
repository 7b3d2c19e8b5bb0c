"""What a training method is given, and the interface that it implements."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.data.image_loader import ImageLoader
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.snapshot import StageSnapshot
from pipeline.training.preparation import ModelFactory


@dataclass(frozen=True)
class StageContext:
    checkpoint: Checkpoint
    """The run as it was when this call began. A new stage starts from `checkpoint.get_weights_at(state.best)`."""
    stage_index: int
    image_loader: ImageLoader
    model_factory: ModelFactory
    callbacks: Sequence[Any] = ()
    """Keras callbacks."""
    output_directory: Path | None = None
    """The run directory, on the chief only."""


class TrainingMethod(Protocol):
    has_steps: bool
    """Whether it takes optimizer steps, which have a learning rate and which callbacks can observe."""

    def fit_stage(self, context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
        """Train one stage, and yield a snapshot whenever the run should be saved. It changes none of its arguments."""
