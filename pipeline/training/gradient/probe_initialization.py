"""Initialization of a new head from a linear probe, so that training cannot end below that baseline."""

import math
from typing import NamedTuple

from pipeline.config import ResolvedConfig
from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights
from pipeline.models.keras.objectives import create_keras_loss
from pipeline.models.registry import get_backbone
from pipeline.tasks import Task
from pipeline.training.linear_probe import expand_to_hidden_layer
from pipeline.training.probing import Probe

_MAX_ROW_COUNT = 2048
_MAX_PLAIN_VIEW_IMAGE_COUNT = 512


class InitialHead(NamedTuple):
    weights: Weights
    refit_weights: Weights
    scale: float
    """The ratio of their logits to the probe's."""


def should_start_from_probe(config: ResolvedConfig, stage_index: int) -> bool:
    """Resolve the stage's `start_from_probe`. `auto` is true for a pretrained backbone."""
    setting = config.get_stage(stage_index).start_from_probe
    if setting != "auto":
        return setting
    weights = config.model.weights.lower()
    return bool(get_backbone(config).hub_source) if weights == "pretrained" else weights != "random"


def list_probe_views(cached_views: list[int], image_count: int) -> list[int]:
    """Add the unaugmented view if there are few images. It costs little, and gains one or two points of accuracy."""
    if image_count > _MAX_PLAIN_VIEW_IMAGE_COUNT:
        return cached_views
    return list(dict.fromkeys([PLAIN_VIEW, *cached_views]))


def create_initial_head(probe: Probe, config: ResolvedConfig, task: Task) -> InitialHead:
    """Return the probe in the shape of the model's head, with the logit scale that minimizes the stage's loss."""
    label_smoothing = config.loss.label_smoothing
    scale = _fit_logit_scale(probe, task, label_smoothing) if label_smoothing else 1.0
    unit_count = config.model.hidden_units

    def convert_weights(weights: Weights) -> Weights:
        scaled = {layer_names.LOGITS: [array * scale for array in weights[layer_names.LOGITS]]}
        return expand_to_hidden_layer(scaled, probe.features, unit_count, config.seed) if unit_count else scaled

    return InitialHead(convert_weights(probe.head.weights), convert_weights(probe.head.refit_weights), scale)


def _fit_logit_scale(probe: Probe, task: Task, label_smoothing: float) -> float:
    from scipy.optimize import minimize_scalar

    loss = create_keras_loss(task, label_smoothing)
    stride = math.ceil(len(probe.targets) / _MAX_ROW_COUNT)

    def compute_loss(log_scale: float) -> float:
        return float(loss(probe.targets[::stride], probe.out_of_fold[::stride] * math.exp(log_scale)))

    return math.exp(minimize_scalar(compute_loss, bounds=(-1.5, 0), options={"xatol": 0.02}).x)
