"""The compute policy, feature extractor and training precision of a gradient stage, from its Keras model."""

import keras

from pipeline.common.logging import logger
from pipeline.config import STAGE_INDICES, ResolvedConfig
from pipeline.data.image_loader import ImageLoader
from pipeline.data.sampler import Sampler
from pipeline.graph import hardware
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.models.keras.network import get_layer_weights, serialize_architecture
from pipeline.models.keras.subgraph import Subgraph, get_split_index
from pipeline.models.registry import get_train_from
from pipeline.runs.state import ComputePolicy
from pipeline.training.compute_policy import are_views_reused, create_extractor, create_policy
from pipeline.training.gradient.distributed import get_distributed_context

_MIN_BFLOAT16_MAC_COUNT = 1e9  # per batch; below that, casting costs as much as it saves


def choose_compute_policy(
    model: keras.Model, config: ResolvedConfig, stage_index: int, sampler: Sampler, image_loader: ImageLoader
) -> ComputePolicy:
    """Return the chief's policy. Stages share the rows at the lowest of their split indices."""
    context = get_distributed_context()
    split_index_by_stage = {}
    if get_split_index(model, config, stage_index) > 1:
        for index in STAGE_INDICES:
            is_trained = config.get_stage(index).epochs or index == stage_index
            if is_trained and (split_index := get_split_index(model, config, index)) > 1:
                split_index_by_stage[index] = split_index
    policy = create_policy(
        serialize_architecture(model),
        get_layer_weights(model.layers),
        config,
        sampler,
        image_loader,
        first_split_index=min(split_index_by_stage.values(), default=1),
        stage_indices=list(split_index_by_stage),
        is_accelerated=bool(context.gpu_count),
    )
    (chief_int8,) = context.broadcast_values(policy.int8)
    return policy.replace_fields(int8=bool(chief_int8))


def create_stage_extractor(
    model: keras.Model,
    config: ResolvedConfig,
    stage_index: int,
    sampler: Sampler,
    image_loader: ImageLoader,
    policy: ComputePolicy,
) -> FeatureExtractor:
    """Return an extractor of the layers that the stage leaves frozen. It logs if their rows exceed the cache."""
    split_index = get_split_index(model, config, stage_index)
    architecture = serialize_architecture(model)
    extractor = create_extractor(
        architecture, get_layer_weights(model.layers), config, image_loader, policy, split_index
    )
    row_count = len(sampler.val_samples)
    if are_views_reused(config):
        row_count += len(sampler.train_samples) * len(sampler.list_views(stage_index))
    required_bytes = row_count * extractor.cached_row_bytes / get_distributed_context().worker_count
    if required_bytes > image_loader.cache.max_bytes:
        logger.info(
            f"Stage {stage_index} would cache {required_bytes / 1e9:.3g} GB, but there is room for "
            f"{image_loader.cache.max_bytes / 1e9:.3g} GB (speed.store_gb, or the disk). "
            "The rest is computed again in each epoch, with the same result."
        )
    return extractor


def choose_training_precision(
    model: keras.Model, config: ResolvedConfig, stage_index: int, batch_size: int, policy: ComputePolicy
) -> str:
    """Unlike the policy, this is not stored with the run, which may resume on a processor without bfloat16."""
    subgraph = Subgraph(model, get_split_index(model, config, stage_index), len(model.layers))
    is_bfloat16_faster = (
        config.speed.precision == "auto"
        and policy.precision == "float32"
        and get_train_from(config, stage_index) != "head"
        and subgraph.count_macs() * batch_size >= _MIN_BFLOAT16_MAC_COUNT
        and not any(isinstance(layer, keras.layers.DepthwiseConv2D) for layer in subgraph.layers)  # slower in bfloat16
    )
    return "bfloat16" if is_bfloat16_faster and hardware.has_bfloat16() else policy.precision
