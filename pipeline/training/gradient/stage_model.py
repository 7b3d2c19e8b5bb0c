"""One stage's model: the frozen layers as a feature extractor, and the submodel that trains on its rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import keras
import numpy as np

from pipeline.common.logging import track_progress
from pipeline.common.parallel import split_into_batches
from pipeline.config import ResolvedConfig
from pipeline.data.image_loader import PLAIN_VIEW, ImageLoader
from pipeline.data.manifest import Sample
from pipeline.data.sampler import Sampler
from pipeline.models.hdf5 import Weights
from pipeline.models.keras.network import assign_weights
from pipeline.models.registry import get_train_from
from pipeline.runs.state import ComputePolicy
from pipeline.training.gradient.distributed import get_distributed_context
from pipeline.training.gradient.input_pipeline import Batch, stream_batches
from pipeline.training.gradient.stage_policy import (
    choose_compute_policy,
    choose_training_precision,
    create_stage_extractor,
)
from pipeline.training.gradient.submodel import TrainableSubmodel

_CPU_BATCH_SIZE = 64


class StageModel:
    """Assigns `weights` to `model`, and splits it for the stage. `policy` is the stage's if it has begun."""

    def __init__(
        self,
        model: keras.Model,
        config: ResolvedConfig,
        stage_index: int,
        weights: Weights,
        sampler: Sampler,
        image_loader: ImageLoader,
        policy: ComputePolicy | None = None,
    ) -> None:
        self.model = model
        self.stage_index = stage_index
        self.stage_config = config.get_stage(stage_index)
        self.sampler = sampler
        image_loader.cache.close()  # an earlier stage's rows may now be evicted
        assign_weights(model, weights)
        self.policy = policy or choose_compute_policy(model, config, stage_index, sampler, image_loader)
        self.extractor = create_stage_extractor(model, config, stage_index, sampler, image_loader, self.policy)
        self.has_frozen_layers = self.extractor.has_layers
        self.precision = choose_training_precision(model, config, stage_index, sampler.batch_size, self.policy)
        submodel_policy = self.policy.replace_fields(precision=self.precision)
        context = get_distributed_context()
        self.submodel = TrainableSubmodel(model, config, stage_index, submodel_policy, context, sampler.task)
        self.submodel.load_state(weights, [], 0)
        self.trains_head_only = get_train_from(config, stage_index) == "head"
        """If so, the extractor's rows are the model's embeddings."""

    def stream_batches(self, steps: range) -> AbstractContextManager[Iterator[Batch]]:
        return stream_batches(self.sampler, self.extractor, self.submodel.input_spec, self.stage_index, steps)

    def map_rows(
        self, samples: list[Sample], view: int, transform: Callable[[np.ndarray], np.ndarray], width: int
    ) -> np.ndarray:
        """Return float32 (images, width): `transform` of the extractor's rows. Each worker computes one shard."""
        context = get_distributed_context()
        result = np.zeros((len(samples), width), np.float32)
        shard_indices = range(context.worker_index, len(samples), context.worker_count)
        device_batch_size = self.sampler.worker_batch_size // context.local_replica_count
        batch_size = device_batch_size if context.gpu_count else _CPU_BATCH_SIZE
        with track_progress(f"Stage {self.stage_index}, {samples[0].split} images", len(shard_indices)) as advance:
            for batch_indices in split_into_batches(shard_indices, batch_size):
                rows = self.extractor.compute_rows([(samples[index], view) for index in batch_indices])
                result[batch_indices] = transform(rows)
                advance(len(batch_indices))
        return context.all_reduce_sum(result)

    def compute_val_logits(self, poll: Callable[[], None] = lambda: None) -> np.ndarray:
        """Return (validation images, outputs). `poll` is called before each batch, and may raise to interrupt."""

        def compute_logits(rows: np.ndarray) -> np.ndarray:
            poll()
            return self.submodel.compute_logits(rows)

        return self.map_rows(self.sampler.val_samples, PLAIN_VIEW, compute_logits, len(self.sampler.task.classes))
