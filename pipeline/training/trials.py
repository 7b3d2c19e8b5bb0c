"""One backbone at one size, run on a sample of the images, and cross-validated for model selection."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from pipeline.common.cache import Cache
from pipeline.config import Config
from pipeline.data.image_loader import ImageLoader
from pipeline.data.manifest import Sample
from pipeline.graph.architecture import get_output_shapes, parse_architecture
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.inference.quantization import should_use_int8
from pipeline.models.frozen import build_frozen_model
from pipeline.models.hdf5 import Weights
from pipeline.models.layer_names import get_patches_name, get_tap_name
from pipeline.models.registry import check_model_config, get_backbone, get_tap_blocks
from pipeline.tasks import Task
from pipeline.tasks.metrics import compute_roc_auc
from pipeline.training.linear_probe import compute_out_of_fold_losses, fit_head
from pipeline.training.patch_fit import fit_patch_head, get_normal_index, has_normal_groups

type Taps = tuple[int, ...]

_MIN_DETECTION_IMAGES = 4  # of normal and of defective images


class TrialSample(NamedTuple):
    labelled_samples: list[Sample]
    """The training and validation images."""
    indices: list[int]
    """Those of `labelled_samples` that trials run on."""
    group_ids: np.ndarray
    """Parallel to `indices`."""
    task: Task
    cache: Cache
    root: Path


class DetectionTrial(NamedTuple):
    """Each function returns 1 - ROC AUC, out of fold, of defective against normal images."""

    compute_pooled_error: Callable[[], float]
    compute_patch_error: Callable[[Taps], float]


@dataclass(frozen=True)
class Trial:
    config: Config
    compute_losses: Callable[[Taps], np.ndarray]
    """Returns each image's out-of-fold loss when a pooled head reads these of the config's taps."""
    cache_features: Callable[[Taps], None]
    """Caches the sample's features for a model with these taps."""
    detection: DetectionTrial | None = None
    """None unless a patch head could be chosen."""
    weights: Weights | None = None


def run_trial(sample: TrialSample, config: Config) -> Trial:
    """Run the frozen layers once. Patch features are kept only where the data has a normal class."""
    check_model_config(config)
    task = sample.task
    images = [sample.labelled_samples[index] for index in sample.indices]
    targets = task.encode_targets([image.label for image in images])
    architecture, weights = build_frozen_model(config, task)
    image_loader = ImageLoader(sample.root, config, sample.cache)
    all_taps = get_tap_blocks(config)
    normal_index = _find_detectable_normal_index(config, task, targets, sample.group_ids)
    patch_blocks = all_taps[-3:] if normal_index is not None else ()
    create_extractor = functools.partial(
        FeatureExtractor, architecture, weights, image_loader, sample.cache, max_gpu_batch_size=config.batch_size
    )
    train_samples = [image for image in sample.labelled_samples if image.split == "train"]
    int8 = should_use_int8(
        config.speed.int8, lambda int8: create_extractor(int8=int8), train_samples, len(sample.labelled_samples)
    )
    layer_list = [*map(get_tap_name, all_taps), *map(get_patches_name, patch_blocks)]
    height, width = config.data.shape
    title = f"Trying {config.model.backbone} at {width}x{height} px"
    extractor = create_extractor([layer_list] if patch_blocks else None, int8=int8, dtype=np.dtype(np.float32))
    features = extractor.compute_features(images, title=title)
    shapes = get_output_shapes(parse_architecture(architecture, {}))
    offsets = np.cumsum([math.prod(shapes[name]) for name in layer_list])
    features_by_layer = dict(zip(layer_list, np.split(features, offsets[:-1], axis=1)))

    def get_embeddings(taps: Taps) -> np.ndarray:
        return np.hstack([features_by_layer[get_tap_name(block)] for block in taps]) if taps else features

    @functools.cache
    def compute_losses(taps: Taps) -> np.ndarray:
        return compute_out_of_fold_losses(get_embeddings(taps), targets, task, sample.group_ids)

    def cache_features(taps: Taps) -> None:
        if taps != all_taps or patch_blocks:
            boundary = [get_tap_name(block) for block in taps]
            create_extractor([boundary], int8=int8).store_rows(images, get_embeddings(taps))

    if normal_index is None:
        return Trial(config, compute_losses, cache_features, None, weights)

    def compute_error(logits: np.ndarray) -> float:
        normal_log_probabilities = log_softmax(logits.astype(np.float64), 1)[:, normal_index]
        return 1 - (compute_roc_auc(normal_log_probabilities, targets[:, normal_index] > 0) or 0)

    def compute_pooled_error() -> float:
        no_images = np.zeros(len(images), bool)
        head = fit_head(get_embeddings(all_taps), targets, task, no_images, sample.group_ids)
        return compute_error(head.out_of_fold_logits)

    def compute_patch_error(taps: Taps) -> float:
        names = [get_patches_name(block) for block in taps[-2:]]

        def read_patches(indices: np.ndarray) -> Iterator[np.ndarray]:
            for index in indices:
                yield np.hstack([features_by_layer[name][index].reshape(shapes[name]) for name in names])

        fit = fit_patch_head(read_patches, get_embeddings(taps), targets, sample.group_ids, task, normal_index)
        return compute_error(fit.out_of_fold_logits)

    detection = DetectionTrial(compute_pooled_error, compute_patch_error)
    return Trial(config, compute_losses, cache_features, detection, weights)


def _find_detectable_normal_index(config: Config, task: Task, targets: np.ndarray, group_ids: np.ndarray) -> int | None:
    if config.model.head != "auto" or not get_backbone(config).patch_size or not get_tap_blocks(config):
        return None
    normal_index = get_normal_index(config, task)
    if normal_index is None or not has_normal_groups(targets, normal_index, group_ids):
        return None
    normal_count = targets[:, normal_index].sum()
    return normal_index if min(normal_count, len(targets) - normal_count) >= _MIN_DETECTION_IMAGES else None
