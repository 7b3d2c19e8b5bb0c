"""Selection of the images and views in each batch. A batch depends only on (seed, stage, step)."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.common.errors import UserError
from pipeline.common.logging import logger
from pipeline.config import Config
from pipeline.config.loading import build_config
from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.data.manifest import Sample
from pipeline.tasks import Task

_AUTO_VIEW_COUNT = 2
_MAX_AUGMENTED_IMAGE_COUNT = 1000
_MAX_UNAUGMENTED_EPOCH_COUNT = 4


def should_skip_augmentation(config: Config, train_count: int) -> bool:
    """Return whether `augment.views: auto` means 0. It never does for an augmentation that the user has set.

    Many images that are each seen a few times gain nothing from views, each of which costs a frozen pass.
    """
    return (
        train_count > _MAX_AUGMENTED_IMAGE_COUNT
        and config.stage1.train_from in ("auto", "head")
        and config.stage2.epochs + config.stage3.epochs <= _MAX_UNAUGMENTED_EPOCH_COUNT
        and config.augment == build_config().augment
    )


class Sampler:
    """The batches of worker `worker_rank` of `worker_count`, which have `replica_count` devices in total.

    A pass takes each training image once. An epoch is one pass, or as many as `min_epoch_steps` requires.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        samples: list[Sample],
        worker_count: int = 1,
        worker_rank: int = 0,
        replica_count: int = 1,
    ) -> None:
        self._config = config
        self._view_count = _AUTO_VIEW_COUNT if config.augment.views == "auto" else config.augment.views
        self.task = task
        self.train_samples = [sample for sample in samples if sample.split == "train"]
        self.val_samples = [sample for sample in samples if sample.split == "val"]
        train_count = len(self.train_samples)
        if min(config.batch_size, train_count) < replica_count:
            raise UserError(
                f"Each of the {replica_count} devices needs at least one image of every batch. "
                f"Got batch_size={config.batch_size} and {train_count:,} training images."
            )
        self.batch_size = min(config.batch_size, train_count) // replica_count * replica_count
        if config.batch_size % replica_count:
            logger.info(f"Batches have {self.batch_size} images, which the {replica_count} devices share equally.")
        self.worker_batch_size = self.batch_size // worker_count
        self._shard = self.train_samples[worker_rank::worker_count]
        self.steps_per_pass = math.ceil(train_count / self.batch_size)
        self._weight_by_sample: dict[Sample, float] = {}
        if config.loss.class_balanced:
            weights = task.objective.compute_sample_weights(self.encode_targets(self.train_samples), balanced=True)
            self._weight_by_sample = dict(zip(self.train_samples, weights))

    def encode_targets(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return float32 (samples, outputs)."""
        return self.task.encode_targets([sample.label for sample in samples])

    def get_sample_weights(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return float32 (samples,), which is all ones unless `loss.class_balanced` is set."""
        return np.array([self._weight_by_sample.get(sample, 1) for sample in samples], np.float32)

    def get_steps_per_epoch(self, stage: int) -> int:
        pass_count = max(1, math.ceil(self._config.get_stage(stage).min_epoch_steps / self.steps_per_pass))
        return self.steps_per_pass * pass_count

    def get_view(self, stage: int, pass_index: int) -> int:
        """Return the view index that all images have in this pass."""
        if not self._config.augment.changes_images:
            return PLAIN_VIEW
        return (stage << 24) + pass_index if self._view_count == "fresh" else pass_index % self._view_count

    def list_views(self, stage: int) -> list[int]:
        """Return the distinct view indices that `stage` uses."""
        stage_config = self._config.get_stage(stage)
        pass_count = stage_config.epochs * self.get_steps_per_epoch(stage) // self.steps_per_pass
        if stage_config.method == "ridge" and pass_count:
            pass_count = 1 if self._view_count == "fresh" else max(self._view_count, 1)
        return sorted({self.get_view(stage, pass_index) for pass_index in range(pass_count)})

    def list_cached_views(self, stage: int) -> list[int]:
        """Return the view indices that stay in the cache. With `augment.views=fresh`, that is only the plain view."""
        return [PLAIN_VIEW] if self._view_count == "fresh" else self.list_views(stage)

    def get_batches(self, stage: int, pass_index: int) -> list[list[tuple[Sample, int]]]:
        """Return this worker's batches of (sample, view). The last batch wraps around, so that all are full."""
        order = np.random.default_rng([self._config.seed, stage, pass_index]).permutation(len(self._shard))
        batch_indices = np.resize(order, (self.steps_per_pass, self.worker_batch_size))
        view = self.get_view(stage, pass_index)
        return [[(self._shard[index], view) for index in indices] for indices in batch_indices.tolist()]
