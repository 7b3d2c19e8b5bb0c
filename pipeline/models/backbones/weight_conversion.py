"""Shared by the backbones ported from PyTorch: its padding, its BatchNorm settings and its weight layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.models.symbolic import WeightedLayer

StateDict = Mapping[str, np.ndarray]
BATCH_NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def transpose_kernel(weight: np.ndarray) -> np.ndarray:
    """Convert (out, in, height, width) to Keras's (height, width, in, out)."""
    return weight.transpose(2, 3, 1, 0)


def build_conv_norm(
    layers: Any, x: Any, conv_name: str, norm_name: str, filters: int | None, kernel_size: int, stride: int = 1
) -> Any:
    """Apply a convolution, depthwise if `filters` is None, and a BatchNorm."""
    padding = "same"
    if stride > 1:  # PyTorch pads symmetrically, and "same" does not
        padding = "valid"
        if kernel_size > 1:
            x = layers.ZeroPadding2D(kernel_size // 2, name=f"{conv_name}_pad")(x)
    if filters is None:
        x = layers.DepthwiseConv2D(kernel_size, stride, padding, use_bias=False, name=conv_name)(x)
    else:
        x = layers.Conv2D(
            filters, kernel_size, stride, padding, use_bias=False, kernel_initializer="he_normal", name=conv_name
        )(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm_name)(x)


def convert_weights(layer: WeightedLayer, tensors: StateDict, input_shape: tuple[int, int]) -> list[np.ndarray]:
    """Return the weights of a layer that has its timm name, with underscores for dots."""
    matching_keys = (key for key in tensors if key.replace(".", "_") == f"{layer.name}_weight")
    prefix = next(matching_keys, layer.name).removesuffix(".weight")
    if layer.class_name == "BatchNormalization":
        return [tensors[f"{prefix}.{part}"] for part in BATCH_NORM_PARAMETERS]
    weight = transpose_kernel(tensors[f"{prefix}.weight"])
    if layer.class_name == "DepthwiseConv2D":
        return [weight.swapaxes(2, 3)]
    return [weight, tensors[f"{prefix}.bias"]] if len(layer.weight_shapes) > 1 else [weight]
