"""Keras's InceptionV3, with torchvision's ImageNet weights."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from pipeline.models.backbones.weight_conversion import BATCH_NORM_PARAMETERS, StateDict, transpose_kernel
from pipeline.models.layer_names import parse_auto_name
from pipeline.models.symbolic import WeightedLayer

_BATCH_NORM_EPSILON = 1e-3  # Keras's default
_STEM = ("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3")


def _list_branch(name: str, length: int) -> list[str]:
    return [f"{name}_{index}" for index in range(1, length + 1)]


_INCEPTION_A = ["1x1", *_list_branch("5x5", 2), *_list_branch("3x3dbl", 3), "_pool"]
_INCEPTION_B = ["3x3", *_list_branch("3x3dbl", 3)]
_INCEPTION_C = ["1x1", *_list_branch("7x7", 3), *_list_branch("7x7dbl", 5), "_pool"]
_INCEPTION_D = [*_list_branch("3x3", 2), *_list_branch("7x7x3", 4)]
_INCEPTION_E = ["1x1", "3x3_1", "3x3_2a", "3x3_2b", *_list_branch("3x3dbl", 2), "3x3dbl_3a", "3x3dbl_3b", "_pool"]
_BLOCKS = {
    "5b": _INCEPTION_A,
    "5c": _INCEPTION_A,
    "5d": _INCEPTION_A,
    "6a": _INCEPTION_B,
    "6b": _INCEPTION_C,
    "6c": _INCEPTION_C,
    "6d": _INCEPTION_C,
    "6e": _INCEPTION_C,
    "7a": _INCEPTION_D,
    "7b": _INCEPTION_E,
    "7c": _INCEPTION_E,
}
# In the order in which Keras creates the convolutions.
_MODULE_NAMES = [f"Conv2d_{name}" for name in _STEM]
_MODULE_NAMES += [f"Mixed_{block}.branch{name}" for block, names in _BLOCKS.items() for name in names]


def build_blocks(layers: Any, x: Any) -> Iterator[Any]:
    base = keras.applications.InceptionV3(weights=None, include_top=False, input_tensor=x)
    # Automatic names keep counting within a process. Restore those of a first build, which users refer to.
    name_counts: Counter[str] = Counter()
    for layer in sorted(base.layers[2:], key=lambda layer: parse_auto_name(layer.name)):
        if not layer.name.startswith("mixed"):
            kind, _ = parse_auto_name(layer.name)
            layer.name = f"{kind}_{name_counts[kind]}" if name_counts[kind] else kind
            name_counts[kind] += 1
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9  # at Keras's 0.99 the statistics lag far behind the weights in a short stage
    yield from (base.get_layer(f"mixed{block}").output for block in range(len(_BLOCKS)))


def convert_weights(layer: WeightedLayer, tensors: StateDict, input_shape: tuple[int, int]) -> list[np.ndarray]:
    kind, index = parse_auto_name(layer.name)
    module_name = _MODULE_NAMES[index]
    if kind == "conv2d":
        return [transpose_kernel(tensors[f"{module_name}.conv.weight"])]
    # Keras's BatchNorm has no scale here, so the scale is folded into the variance.
    scale, beta, mean, variance = (tensors[f"{module_name}.bn.{name}"] for name in BATCH_NORM_PARAMETERS)
    return [beta, mean, (variance + _BATCH_NORM_EPSILON) / scale**2 - _BATCH_NORM_EPSILON]
