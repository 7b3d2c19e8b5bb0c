"""A stage's compute policy, chosen by rule and never by timing, and the feature extractor that follows it.

gradient/stage_policy.py has the rules that need the Keras model.
"""

from pipeline.config import STAGE_INDICES, ResolvedConfig
from pipeline.data.image_loader import ImageLoader
from pipeline.data.sampler import Sampler
from pipeline.graph.architecture import get_boundary_layers, parse_architecture
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.inference.quantization import should_use_int8
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights
from pipeline.runs.state import ComputePolicy


def create_embedding_extractor(
    architecture: str,
    weights: Weights,
    config: ResolvedConfig,
    sampler: Sampler,
    image_loader: ImageLoader,
    policy: ComputePolicy | None,
) -> tuple[ComputePolicy, FeatureExtractor]:
    """Return a policy and an extractor of embeddings. `policy` is the stage's if it has begun, and else None."""
    split_index = [layer.name for layer in parse_architecture(architecture, {})].index(layer_names.POOL_DROPOUT)
    if policy is None:
        stage_indices = [index for index in STAGE_INDICES if config.get_stage(index).method == "ridge"]
        policy = create_policy(
            architecture, weights, config, sampler, image_loader, split_index, stage_indices, is_accelerated=False
        )
    return policy, create_extractor(architecture, weights, config, image_loader, policy, split_index)


def create_policy(
    architecture: str,
    weights: Weights,
    config: ResolvedConfig,
    sampler: Sampler,
    image_loader: ImageLoader,
    first_split_index: int,
    stage_indices: list[int],
    is_accelerated: bool,
) -> ComputePolicy:
    """Resolve `config.speed` for the stages that read the rows at `first_split_index`.

    If `is_accelerated`, `auto` means float16 and XLA.
    """
    speed = config.speed
    boundaries = [get_boundary_layers(parse_architecture(architecture, {}), first_split_index)]

    def create_trial_extractor(int8: bool) -> FeatureExtractor:
        return FeatureExtractor(
            architecture,
            weights,
            image_loader,
            image_loader.cache,
            boundaries,
            int8=int8,
            max_gpu_batch_size=config.batch_size,
        )

    views = {view for stage_index in stage_indices for view in sampler.list_views(stage_index)}
    image_count = len(views) * len(sampler.train_samples) + len(sampler.val_samples)
    has_frozen_layers = first_split_index > 1
    int8 = has_frozen_layers and should_use_int8(speed.int8, create_trial_extractor, sampler.train_samples, image_count)
    default_precision = "float16" if is_accelerated else "float32"
    return ComputePolicy(
        first_cut=first_split_index,
        int8=int8,
        precision=default_precision if speed.precision == "auto" else speed.precision,
        xla=is_accelerated if speed.xla == "auto" else speed.xla,
    )


def create_extractor(
    architecture: str,
    weights: Weights,
    config: ResolvedConfig,
    image_loader: ImageLoader,
    policy: ComputePolicy,
    split_index: int,
) -> FeatureExtractor:
    """Return an extractor of the layers before `split_index`. It also caches the rows that all stages share."""
    layers = parse_architecture(architecture, {})
    split_indices = [index for index in sorted({policy.first_cut, split_index}) if 1 < index <= split_index]
    return FeatureExtractor(
        architecture,
        weights,
        image_loader,
        image_loader.cache,
        [get_boundary_layers(layers, index) for index in split_indices],
        int8=policy.int8,
        precision=policy.precision,
        xla=policy.xla,
        cache_views=are_views_reused(config),
        cache_pixels=config.augment.views != 1,
        max_gpu_batch_size=config.batch_size,
    )


def are_views_reused(config: ResolvedConfig) -> bool:
    return config.augment.views != "fresh" or not config.augment.changes_images
