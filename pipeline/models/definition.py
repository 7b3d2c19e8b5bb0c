"""The whole model: input, normalization, backbone, pooling and head. It is flat, and has built-in layers only.

`layers` is `keras.layers`, or `pipeline.models.symbolic` to describe the model without Keras.
"""

import importlib
import itertools
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.head import build_head, build_pooled_embedding, build_tapped_embedding
from pipeline.models.registry import get_backbone, get_tap_blocks
from pipeline.tasks import Task

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])
_SCALE_AND_OFFSET = {
    "symmetric": (1 / 127.5, -1.0),
    "imagenet": ((1 / 255 / _IMAGENET_STD).tolist(), (-_IMAGENET_MEAN / _IMAGENET_STD).tolist()),
    "unit": (1 / 255, 0.0),
    "mean": (1.0, [-123.68, -116.779, -103.939]),
    "none": (1.0, 0.0),
}


def import_backbone_module(config: Config) -> ModuleType:
    return importlib.import_module(f"pipeline.models.{get_backbone(config).module}")


def build_layers(layers: Any, config: Config, task: Task) -> tuple[Any, Any]:
    """Return the model's input, RGB from 0 to 255, and its output. Blocks after the last tap are not built."""
    pixels = layers.Input((*config.data.shape, 3), name=layer_names.INPUT)
    normalized = _build_normalization(layers, pixels, config)
    tap_blocks = get_tap_blocks(config)
    blocks = import_backbone_module(config).build_blocks(layers, normalized, **get_backbone(config).options)
    block_outputs = list(itertools.islice(blocks, max(tap_blocks, default=None)))
    if tap_blocks:
        output_by_block = {block: block_outputs[block - 1] for block in tap_blocks}
        embedding, feature_maps = build_tapped_embedding(layers, output_by_block, config.model.pooling)
    else:
        embedding, feature_maps = build_pooled_embedding(layers, block_outputs[-1], config.model.pooling)
    return pixels, build_head(layers, embedding, feature_maps, config, task)


def _build_normalization(layers: Any, pixels: Any, config: Config) -> Any:
    kind = config.model.normalization
    if kind == "backbone":
        kind = get_backbone(config).normalization
    name = layer_names.NORMALIZATION
    if kind == "samplewise":
        return layers.GroupNormalization(groups=1, epsilon=1e-6, center=False, scale=False, name=name)(pixels)
    return layers.Rescaling(*_SCALE_AND_OFFSET[kind], name=name)(pixels)
