"""Choosing the image size, the taps, the backbone and a patch head for a data set, by cross-validation on a sample.

The rules compare out-of-fold results. They never time anything and never see a test image.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.common.cache import Cache
from pipeline.common.logging import logger
from pipeline.config import Config
from pipeline.data.decode import compute_region_aspect
from pipeline.data.manifest import Sample
from pipeline.data.sampling import select_stratified_indices
from pipeline.models.hdf5 import Weights
from pipeline.models.registry import (
    AUTO_BACKBONES,
    get_backbone,
    get_backbone_name,
    get_tap_blocks,
    has_patch_head,
    list_gradient_stages,
    list_head_kinds,
)
from pipeline.tasks import Task
from pipeline.training.trials import Taps, Trial, TrialSample, run_trial

SAMPLE_IMAGES = 256
_MIN_IMAGES_TO_DOWNSIZE = 3 * SAMPLE_IMAGES  # with fewer, the trial would not repay its cost
_MIN_GROUPS_TO_DOWNSIZE = SAMPLE_IMAGES  # with fewer, it would be noisier than its standard error says
_FULL_SIDE = 224
_QUICK_TRANSFORMER_SIDE = 140
_ANOMALY_SIDES = {"speed": 336, "accuracy": 448}
_DOWNSIZED_SCALE = 0.6
_LARGER_BACKBONE_SCALE = 0.875
_MAX_SQUARE_ASPECT_RATIO = 1.25
_MAX_ASPECT_RATIO = 4
_DEPTH_LOSS_RATIO = 1.12  # the loss without the last tap, over the best with it
_DOWNSIZED_LOSS_TOLERANCE = 0.05
_STEEP_LOSS_INCREASE = 0.25  # with fewer pixels. Then the loss was still falling at the size that is kept.
_NEGLIGIBLE_LOSS = 0.005
_LARGER_BACKBONE_LOSS_RATIO = 0.95
_MIN_LOSS_FOR_LARGER_BACKBONE = 0.2
# A detection error is 1 - ROC AUC, of defective against normal images.
_MIN_ERROR_FOR_PATCH_TRIAL = 0.02
_PATCH_ERROR_RATIO = 0.8
_UPSIZED_SCALE = 1.6
_SMALLER_SIZE_ERROR_RATIO = 0.7


class Selection(NamedTuple):
    config: Config
    """With the choices made."""
    reasons: Sequence[str] = ()
    larger_size: int | list[int] | None = None
    """A `data.size` that would probably be more accurate."""
    weights: Weights | None = None
    """Those of the chosen trial, which include the chosen backbone's."""


def select_model(
    config: Config, samples: Sequence[Sample], task: Task, groups: np.ndarray, cache: Cache, root: Path
) -> Selection:
    """Choose the model settings that are `auto`. `groups` has an id for each sample."""
    values = config.flatten()
    if all(values[key] != "auto" for key in ("model.backbone", "data.size", "model.taps")):
        return Selection(config)
    labelled_indices = [index for index, sample in enumerate(samples) if sample.split != "test"]
    labelled_samples = [samples[index] for index in labelled_indices]
    group_ids = np.asarray(groups)[labelled_indices]
    indices = select_stratified_indices(labelled_samples, group_ids, task, SAMPLE_IMAGES)
    sample = TrialSample(labelled_samples, indices, group_ids[indices], task, cache, root)
    aspects = [compute_region_aspect(image.aspect, config.data) for image in labelled_samples]
    selection = choose_settings(config, aspects, functools.partial(run_trial, sample), len(np.unique(group_ids)))
    chosen = selection.config
    reasons = selection.reasons
    height, width = chosen.data.shape
    *earlier_blocks, last_block = get_tap_blocks(chosen) or [len(get_backbone(chosen).blocks)]
    blocks = f"block {last_block}"
    if earlier_blocks:
        blocks = f"blocks {', '.join(map(str, earlier_blocks))} and {last_block}"
    explanation = f" On a sample of {len(indices):,} images, {' and '.join(reasons)}." if reasons else ""
    logger.info(f"Chose {chosen.model.backbone} at {width} px wide and {height} high, read at {blocks}.{explanation}")
    return selection


def choose_settings(
    config: Config, aspects: Sequence[float], run: Callable[[Config], Trial], group_count: int | None = None
) -> Selection:
    """`aspects` has a ratio for each labelled image."""
    search = _Search(config, aspects, run, group_count or len(aspects))
    if has_patch_head(config):
        side = _ANOMALY_SIDES[config.model.choose_for] if config.task == "anomaly" else _FULL_SIDE
        return Selection(search.create_config(side, search.get_patch_taps()))
    return search.choose_settings()


@dataclass
class _Search:
    config: Config
    aspects: Sequence[float]
    run: Callable[[Config], Trial]
    group_count: int

    def __post_init__(self) -> None:
        self.all_taps = get_tap_blocks(self.config)
        self.is_size_auto = self.config.data.size == "auto"
        self.are_taps_auto = self.config.model.taps == "auto"
        self.is_for_speed = self.config.model.choose_for == "speed"
        self.is_transformer = bool(get_backbone(self.config).patch_size)
        self.side: float = _QUICK_TRANSFORMER_SIDE if self.is_for_speed and self.is_transformer else _FULL_SIDE
        self.reasons: list[str] = []
        self.larger_size: int | list[int] | None = None

    def create_config(self, side: float, taps: Taps, backbone: str | None = None) -> Config:
        backbone = backbone or get_backbone_name(self.config)
        config = self.config.replace_settings({"model.backbone": backbone, "model.taps": taps})
        if not self.is_size_auto:
            return config
        return config.replace_settings({"data.size": compute_image_size(config, self.aspects, side)})

    def get_patch_taps(self) -> Taps:
        """The last quarter of a backbone describes objects, and has lost much of the detail that shows a defect."""
        return self.all_taps[:-1] if self.are_taps_auto else self.all_taps

    def choose_settings(self) -> Selection:
        config = self.config
        first_config = self.create_config(self.side, self.all_taps)
        is_solved = not list_gradient_stages(config)
        has_enough_data = len(self.aspects) >= _MIN_IMAGES_TO_DOWNSIZE and self.group_count >= _MIN_GROUPS_TO_DOWNSIZE
        may_downsize = is_solved and has_enough_data
        is_pretrained = config.model.weights.lower() == "pretrained"
        may_grow = config.model.backbone == "auto" and not self.is_for_speed and is_pretrained
        if not (self.are_taps_auto or may_grow or (self.is_size_auto and may_downsize)):
            return Selection(first_config)
        trial = self.run(first_config)
        if len(list_head_kinds(config)) > 1 and (patch_selection := self._try_patch_head(trial)):
            return patch_selection

        # Objects need the last blocks, and gain from pixels and a larger backbone. Textures and defects show earlier.
        taps = self.all_taps
        best_deep_taps = min(taps, taps[-1:], key=lambda candidate: _get_loss(trial, candidate))
        needs_depth = len(taps) > 1 and _get_loss(trial, taps[:-1]) > _DEPTH_LOSS_RATIO * _get_loss(
            trial, best_deep_taps
        )
        if needs_depth and self.are_taps_auto:
            self.reasons.append(
                "the last blocks mattered" if best_deep_taps == taps else "the last block alone did best"
            )
            taps = best_deep_taps
        if may_downsize:
            trial = self._try_fewer_pixels(trial, taps)
        if may_grow and (needs_depth or len(self.all_taps) < 2):
            trial = self._try_larger_backbone(trial, taps)
        if may_downsize and self.is_for_speed and self.are_taps_auto and not needs_depth:
            taps = self._drop_last_taps(trial)
        trial.cache_features(taps)
        reasons = self.reasons or ["the earlier blocks held most of what matters"]
        return Selection(trial.config.replace_settings({"model.taps": taps}), reasons, self.larger_size, trial.weights)

    def _try_patch_head(self, trial: Trial) -> Selection | None:
        """Select a patch head if it detects defects clearly better than the pooled head does."""
        detection = trial.detection
        if detection is None or (pooled_error := detection.compute_pooled_error()) < _MIN_ERROR_FOR_PATCH_TRIAL:
            return None
        taps = self.get_patch_taps()
        error = detection.compute_patch_error(taps)
        if error > _PATCH_ERROR_RATIO * pooled_error:
            return None
        self.reasons.append("a head that scores each patch found defects better")
        # A defect that pooling misses is small, and a sample has few of them. So the larger size needs no proof.
        larger = self.run(self.create_config(self.side * _UPSIZED_SCALE, taps)) if self.is_size_auto else None
        if larger and larger.detection:
            keeps_size = error <= _SMALLER_SIZE_ERROR_RATIO * larger.detection.compute_patch_error(taps)
            self.reasons.append(f"more pixels did {'no better' if keeps_size else 'about as well or better'}")
            trial = trial if keeps_size else larger
        config = trial.config.replace_settings({"model.taps": taps, "model.head": "patch"})
        return Selection(config, self.reasons, weights=trial.weights)

    def _try_larger_backbone(self, trial: Trial, taps: Taps) -> Trial:
        if _get_loss(trial, taps) <= _MIN_LOSS_FOR_LARGER_BACKBONE:
            return trial
        larger = self.run(self.create_config(self.side * _LARGER_BACKBONE_SCALE, taps, AUTO_BACKBONES[1]))
        gains = larger.compute_losses(taps).mean() < _LARGER_BACKBONE_LOSS_RATIO * trial.compute_losses(taps).mean()
        self.reasons.append(f"the larger backbone did {'better' if gains else 'no better'}")
        return larger if gains else trial

    def _try_fewer_pixels(self, trial: Trial, taps: Taps) -> Trial:
        """For speed, a smaller size is taken unless it is clearly worse. For accuracy, noise does not excuse it."""
        smaller_side = self.side * _DOWNSIZED_SCALE
        smaller_config = self.create_config(smaller_side, self.all_taps)
        if smaller_config == trial.config:
            return trial
        smaller = self.run(smaller_config)
        excess = smaller.compute_losses(taps) - trial.compute_losses(taps)
        standard_error = excess.std() / math.sqrt(len(excess))
        loss = _get_loss(trial, taps)
        if excess.mean() <= _DOWNSIZED_LOSS_TOLERANCE * loss + (standard_error if self.is_for_speed else 0):
            self.reasons.append("fewer pixels did as well")
            self.side = smaller_side
            return smaller
        self.reasons.append("fewer pixels did worse")
        if self.side < _FULL_SIDE and excess.mean() > _STEEP_LOSS_INCREASE * loss + standard_error:
            larger_size = compute_image_size(trial.config, self.aspects, _FULL_SIDE)
            self.larger_size = None if larger_size == trial.config.flatten()["data.size"] else larger_size
        return trial

    def _drop_last_taps(self, trial: Trial) -> Taps:
        prefixes = (self.all_taps[:count] for count in range(1, len(self.all_taps) + 1))
        taps = next(prefix for prefix in prefixes if _get_loss(trial, prefix) <= _get_loss(trial, self.all_taps))
        self.reasons.append("every block helped" if taps == self.all_taps else "later blocks added nothing")
        return taps


def _get_loss(trial: Trial, taps: Taps) -> float:
    return float(trial.compute_losses(taps).mean()) + _NEGLIGIBLE_LOSS


def compute_image_size(config: Config, aspects: Sequence[float], side: float) -> int | list[int]:
    """Return about `side` squared pixels, in the images' usual shape if three in four are clearly wide, or tall."""
    low, median, high = np.quantile(aspects, [0.25, 0.5, 0.75])
    is_oblong = low >= _MAX_SQUARE_ASPECT_RATIO or high <= 1 / _MAX_SQUARE_ASPECT_RATIO
    stretch = math.sqrt(np.clip(median, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)) if is_oblong else 1
    backbone = get_backbone(config)
    step = backbone.patch_size or 8
    if config.data.resize_to:  # which the shorter side may not exceed
        side = min(side, config.data.resize_to // step * step * max(stretch, 1 / stretch))
    min_step_count = math.ceil(backbone.min_size / step)
    height, width = (step * max(round(length / step), min_step_count) for length in (side / stretch, side * stretch))
    return height if height == width else [height, width]
