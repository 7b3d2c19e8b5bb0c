"""DINOv2 (Oquab et al., 2023), a vision transformer, from built-in layers so that Keras alone can load it."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from pipeline.models.backbones.weight_conversion import StateDict, transpose_kernel
from pipeline.models.symbolic import WeightedLayer

_PATCH_SIZE = 14
_HEAD_WIDTH = 64
_DEPTH = 12


def build_blocks(layers: Any, x: Any, width: int) -> Iterator[Any]:
    """Yield each block's output, then the final normalization's: (batch, 1 + patches, width), class token first."""
    rows, columns = x.shape[1] // _PATCH_SIZE, x.shape[2] // _PATCH_SIZE
    x = layers.Reshape((rows, _PATCH_SIZE, columns, _PATCH_SIZE * 3), name="patches_grid")(x)
    x = layers.Permute((1, 3, 2, 4), name="patches_order")(x)
    x = layers.Reshape((rows * columns, _PATCH_SIZE * _PATCH_SIZE * 3), name="patches")(x)
    # With a zero patch prepended, a bias for each position holds both the class token and the position embedding.
    x = layers.ZeroPadding1D((1, 0), name="token_slot")(x)
    x = layers.EinsumDense("abc,cd->abd", (x.shape[1], width), bias_axes="bd", name="embedding")(x)
    for block in range(_DEPTH):
        name = f"block{block}"
        y = layers.LayerNormalization(epsilon=1e-6, name=f"{name}_norm1")(x)
        y = layers.MultiHeadAttention(width // _HEAD_WIDTH, _HEAD_WIDTH, name=f"{name}_attention")(y, y)
        x = layers.Add(name=f"{name}_mixed")([x, y])
        y = layers.LayerNormalization(epsilon=1e-6, name=f"{name}_norm2")(x)
        y = layers.Dense(4 * width, activation="gelu", name=f"{name}_fc1")(y)
        y = layers.Dense(width, name=f"{name}_fc2")(y)
        x = layers.Add(name=f"{name}_out")([x, y])
        yield x
    yield layers.LayerNormalization(epsilon=1e-6, name="layernorm")(x)


def convert_weights(layer: WeightedLayer, tensors: StateDict, input_shape: tuple[int, int]) -> list[np.ndarray]:
    if layer.name == "embedding":
        return _convert_embedding(tensors, input_shape[0] // _PATCH_SIZE, input_shape[1] // _PATCH_SIZE)
    block, _, sublayer = layer.name.partition("_")
    prefix = f"encoder.layer.{block.removeprefix('block')}"

    def get_weight_and_bias(name: str, scale: Any = 1) -> list[np.ndarray]:
        return [tensors[f"{name}.weight"].T * scale, tensors[f"{name}.bias"] * scale]

    # Each branch's LayerScale is multiplied into the projection before it.
    if sublayer == "attention":
        weights = []
        for projection in ("query", "key", "value"):
            weights += get_weight_and_bias(f"{prefix}.attention.attention.{projection}")
        weights += get_weight_and_bias(f"{prefix}.attention.output.dense", tensors[f"{prefix}.layer_scale1.lambda1"])
        return [weight.reshape(shape) for weight, shape in zip(weights, layer.weight_shapes)]
    if sublayer == "fc1":
        return get_weight_and_bias(f"{prefix}.mlp.fc1")
    if sublayer == "fc2":
        return get_weight_and_bias(f"{prefix}.mlp.fc2", tensors[f"{prefix}.layer_scale2.lambda1"])
    return get_weight_and_bias(f"{prefix}.{sublayer}" if sublayer else "layernorm")


def _convert_embedding(tensors: StateDict, rows: int, columns: int) -> list[np.ndarray]:
    """Return the patch projection and its bias, with the position embedding resized to `rows` by `columns`."""
    positions = tensors["embeddings.position_embeddings"][0]
    pretrained_side = round((len(positions) - 1) ** 0.5)
    planes = np.ascontiguousarray(positions[1:].T).reshape(-1, pretrained_side, pretrained_side)
    resized = [cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_CUBIC).ravel() for plane in planes]
    grid = np.stack(resized, 1)
    projection = "embeddings.patch_embeddings.projection"
    bias = np.vstack([tensors["embeddings.cls_token"][0] + positions[0], grid + tensors[f"{projection}.bias"]])
    return [transpose_kernel(tensors[f"{projection}.weight"]).reshape(-1, len(planes)), bias]
