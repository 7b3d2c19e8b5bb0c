"""The layers of a model whose outputs Grad-CAM and the activation plots read."""

from typing import NamedTuple

import keras

from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.keras.subgraph import Subgraph
from pipeline.models.registry import get_backbone, get_tap_blocks

_MIN_MAP_SIDE = 3


class FeatureMapNames(NamedTuple):
    early: str
    """A layer that shows low-level features."""
    late: str
    """The deepest layer whose map can localize the prediction."""
    taps: list[str]
    """The layers that the head's taps read, shallowest first."""


def get_feature_map_names(model: keras.Model, config: Config) -> FeatureMapNames:
    """Return the feature maps of `model`, which was built from `config`."""
    backbone = get_backbone(config)
    name_by_output = {id(layer.output): layer.name for layer in model.layers}
    mean_names = [layer_names.get_mean_name(layer_names.get_tap_name(block)) for block in get_tap_blocks(config)]
    taps = [name_by_output[id(model.get_layer(name).input)] for name in mean_names]
    if backbone.attention_inputs:  # after the last attention, no patch can reach the class token
        built_names = set(name_by_output.values())
        late = [name for name in backbone.attention_inputs if name in built_names][-1]
        early = backbone.early_feature_map if backbone.early_feature_map in built_names else late
        return FeatureMapNames(early, late, taps)
    late = taps[-1] if taps else _find_last_spatial_layer(model)
    return FeatureMapNames(backbone.early_feature_map, late, taps)


def _find_last_spatial_layer(model: keras.Model) -> str:
    """Return the last backbone layer that no connection bypasses and whose map has a side of `_MIN_MAP_SIDE`."""
    return next(
        layer.name
        for index, layer in reversed(list(enumerate(model.layers)))
        if layer_names.is_backbone_layer(layer.name)
        and max(layer.output.shape[1:3]) >= _MIN_MAP_SIDE
        and len(Subgraph(model, 1, index + 1).outputs) == 1
    )
