"""Lowering of Keras layers, in inference mode, to the operations of `ir`."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.common.errors import UserError
from pipeline.graph import ir
from pipeline.graph.architecture import LayerSpec, find_required_layers, get_output_shapes
from pipeline.graph.ir import Graph, Tensor
from pipeline.models import layer_names


def lower_layers(layers: list[LayerSpec], inputs: list[str], outputs: Mapping[str, str | list[str]]) -> Graph:
    """Return the graph from the outputs of the layers named in `inputs` to named outputs.

    A value of `outputs` is a layer name, whose shape is kept, or a list of layer names, whose outputs are flattened and
    concatenated. Several `inputs` are likewise taken as one flat vector.
    """
    shapes = get_output_shapes(layers)
    offsets = list(itertools.accumulate((math.prod(shapes[name]) for name in inputs), initial=0))
    graph_input = Tensor("input", (1, *shapes[inputs[0]]) if len(inputs) == 1 else (1, offsets[-1]))
    flat_input = ir.reshape(graph_input, -1)
    tensors = {
        name: ir.reshape(ir.slice_axis(flat_input, start, stop), *shapes[name])
        for name, (start, stop) in zip(inputs, itertools.pairwise(offsets))
    }
    output_layers: list[str] = []
    for source in outputs.values():
        output_layers += [source] if isinstance(source, str) else source
    for layer in find_required_layers(layers, inputs, output_layers):
        _check_supported(
            layer, layer.class_name in _LOWERING_BY_CLASS and layer.config.get("data_format") != "channels_first"
        )
        tensors[layer.name] = _LOWERING_BY_CLASS[layer.class_name](layer, *(tensors[name] for name in layer.inputs))

    def build_output(source: str | list[str]) -> Tensor:
        if isinstance(source, str):
            return tensors[source]
        return ir.concatenate([ir.reshape(tensors[name], -1) for name in source], 1)

    return Graph(graph_input, {name: build_output(source) for name, source in outputs.items()})


def _check_supported(layer: LayerSpec, is_supported: bool) -> None:
    if not is_supported:
        raise UserError(
            f"Unsupported {layer.class_name} layer {layer.name!r} in the model: "
            "stagefit never writes a layer with this class and configuration."
        )


def _is_exact(layer: LayerSpec) -> bool:
    """Return whether `layer` always runs in float32."""
    return layer_names.is_head_layer(layer.name)


def _get_kernel_and_bias(layer: LayerSpec) -> tuple[np.ndarray, Any]:
    return layer.weights[0], layer.weights[1] if len(layer.weights) > 1 else 0


def _apply_activation(layer: LayerSpec, x: Tensor) -> Tensor:
    name = layer.config["activation"]
    if name == "linear":
        return x
    if name == "hard_sigmoid":
        return ir.binary("mul", ir.unary("relu6", ir.affine(x, 1, 3)), 1 / 6)
    _check_supported(layer, isinstance(name, str) and name in _ACTIVATIONS)
    return ir.unary(_ACTIVATIONS[name], x)


def _lower_relu(layer: LayerSpec, x: Tensor) -> Tensor:
    config = layer.config
    _check_supported(layer, not config["negative_slope"] and not config["threshold"])
    x = ir.unary("relu6" if config["max_value"] == 6 else "relu", x)
    return x if config["max_value"] in (None, 6) else ir.binary("minimum", x, config["max_value"])


def _lower_softmax(layer: LayerSpec, x: Tensor) -> Tensor:
    _check_supported(layer, _is_last_axis(layer, x))
    return ir.unary("softmax", x)


def _is_last_axis(layer: LayerSpec, x: Tensor) -> bool:
    return np.ravel(layer.config["axis"]).tolist() in ([-1], [len(x.shape) - 1])


def _lower_dense(layer: LayerSpec, x: Tensor) -> Tensor:
    kernel, bias = _get_kernel_and_bias(layer)
    return _apply_activation(layer, ir.dense(x, kernel, bias, _is_exact(layer)))


def _lower_einsum_dense(layer: LayerSpec, x: Tensor) -> Tensor:
    _check_supported(layer, layer.config["equation"] == "abc,cd->abd" and layer.config["bias_axes"] == "bd")
    kernel, bias = layer.weights
    return _apply_activation(layer, ir.binary("add", ir.dense(x, kernel, 0, _is_exact(layer)), bias))


def _lower_convolution(op: str, layer: LayerSpec, x: Tensor) -> Tensor:
    kernel, bias = _get_kernel_and_bias(layer)
    config = layer.config
    _check_supported(layer, config.get("groups", 1) == 1)
    if op == "depthwise":
        kernel = kernel.reshape(*kernel.shape[:2], 1, -1)
    strides = tuple(config["strides"])
    dilation = tuple(config["dilation_rate"])
    x = ir.convolution(op, x, kernel, bias, strides, config["padding"], dilation, _is_exact(layer))
    return _apply_activation(layer, x)


def _get_gamma_and_beta(layer: LayerSpec) -> tuple[Any, Any]:
    weights = iter(layer.weights)
    gamma = next(weights) if layer.config["scale"] else 1
    beta = next(weights) if layer.config["center"] else 0
    return gamma, beta


def _lower_batch_norm(layer: LayerSpec, x: Tensor) -> Tensor:
    _check_supported(layer, _is_last_axis(layer, x))
    gamma, beta = _get_gamma_and_beta(layer)
    mean, variance = layer.weights[-2:]
    scale = gamma / np.sqrt(variance + np.float32(layer.config["epsilon"]))
    return ir.affine(x, scale, beta - mean * scale)


def _standardize(layer: LayerSpec, x: Tensor) -> Tensor:
    """Normalize the last axis to zero mean and unit variance."""
    x = ir.binary("sub", x, ir.reduce("mean", x, [-1]))
    variance = ir.reduce("mean", ir.unary("square", x), [-1])
    return ir.binary("mul", x, ir.unary("rsqrt", ir.binary("add", variance, layer.config["epsilon"])))


def _lower_layer_norm(layer: LayerSpec, x: Tensor) -> Tensor:
    _check_supported(layer, _is_last_axis(layer, x) and not layer.config.get("rms_scaling"))
    # Folding gamma into the next kernel would raise int8's error by half.
    return ir.affine(_standardize(layer, x), *_get_gamma_and_beta(layer))


def _lower_group_norm(layer: LayerSpec, x: Tensor) -> Tensor:
    _check_supported(layer, _is_last_axis(layer, x) and layer.config["groups"] == 1)
    return ir.affine(ir.reshape(_standardize(layer, ir.reshape(x, -1)), *x.shape[1:]), *_get_gamma_and_beta(layer))


def _lower_unit_norm(layer: LayerSpec, x: Tensor) -> Tensor:
    squared_norm = ir.reduce("sum", ir.unary("square", x), np.ravel(layer.config["axis"]).tolist())
    return ir.binary("mul", x, ir.unary("rsqrt", ir.binary("maximum", squared_norm, 1e-14)))


def _lower_attention(layer: LayerSpec, x: Tensor, *others: Tensor) -> Tensor:
    """Self-attention, with the scores' scale folded into the query's weights."""
    _check_supported(layer, all(other is x for other in others) and len(layer.weights) == 8 and len(x.shape) == 3)
    *weights, out_kernel, out_bias = layer.weights
    token_count = x.shape[1]
    exact = _is_exact(layer)

    def project(index: int, scale: float = 1) -> Tensor:
        kernel, bias = weights[2 * index : 2 * index + 2]
        y = ir.affine(ir.dense(x, kernel.reshape(len(kernel), -1), bias.ravel(), exact), scale, 0)
        return ir.reshape(y, token_count, *bias.shape)

    query = ir.transpose(project(0, weights[0].shape[-1] ** -0.5), 2, 1, 3)
    key = ir.transpose(project(1), 2, 3, 1)
    value = ir.transpose(project(2), 2, 1, 3)
    context = ir.transpose(ir.matmul(ir.unary("softmax", ir.matmul(query, key)), value), 2, 1, 3)
    return ir.dense(ir.reshape(context, token_count, -1), out_kernel.reshape(-1, out_kernel.shape[-1]), out_bias, exact)


def _lower_pool(op: str, layer: LayerSpec, x: Tensor) -> Tensor:
    return ir.pool(op, x, tuple(layer.config["pool_size"]), tuple(layer.config["strides"]), layer.config["padding"])


def _lower_global_pool(op: str, layer: LayerSpec, x: Tensor) -> Tensor:
    x = ir.reduce(op, x, range(1, len(x.shape) - 1))
    return x if layer.config["keepdims"] else ir.reshape(x, -1)


def _lower_merge(op: str, layer: LayerSpec, *inputs: Tensor) -> Tensor:
    _check_supported(layer, len({len(x.shape) for x in inputs}) == 1)
    return functools.reduce(functools.partial(ir.binary, op), inputs)


def _lower_crop(layer: LayerSpec, x: Tensor) -> Tensor:
    before, after = layer.config["cropping"]
    return ir.slice_axis(x, before, x.shape[1] - after)


_ACTIVATIONS = {name: name for name in ("relu", "relu6", "gelu", "hard_silu", "sigmoid", "tanh", "softmax")}
_ACTIVATIONS |= {"exponential": "exp"}
_LOWERING_BY_CLASS: dict[str, Callable[..., Tensor]] = {
    "Activation": _apply_activation,
    "Add": functools.partial(_lower_merge, "add"),
    "AveragePooling2D": functools.partial(_lower_pool, "average_pool"),
    "BatchNormalization": _lower_batch_norm,
    "Concatenate": lambda layer, *inputs: ir.concatenate(inputs, layer.config["axis"]),
    "Conv2D": functools.partial(_lower_convolution, "conv"),
    "Cropping1D": _lower_crop,
    "Dense": _lower_dense,
    "DepthwiseConv2D": functools.partial(_lower_convolution, "depthwise"),
    "Dropout": lambda layer, x: x,
    "EinsumDense": _lower_einsum_dense,
    "Flatten": lambda layer, x: ir.reshape(x, -1),
    "GlobalAveragePooling1D": functools.partial(_lower_global_pool, "mean"),
    "GlobalAveragePooling2D": functools.partial(_lower_global_pool, "mean"),
    "GlobalMaxPooling1D": functools.partial(_lower_global_pool, "max"),
    "GlobalMaxPooling2D": functools.partial(_lower_global_pool, "max"),
    "GroupNormalization": _lower_group_norm,
    "LayerNormalization": _lower_layer_norm,
    "MaxPooling2D": functools.partial(_lower_pool, "max_pool"),
    "MultiHeadAttention": _lower_attention,
    "Multiply": functools.partial(_lower_merge, "mul"),
    "Permute": lambda layer, x: ir.transpose(x, *layer.config["dims"]),
    "ReLU": _lower_relu,
    "Rescaling": lambda layer, x: ir.affine(x, layer.config["scale"], layer.config["offset"]),
    "Reshape": lambda layer, x: ir.reshape(x, *layer.config["target_shape"]),
    "Softmax": _lower_softmax,
    "Subtract": functools.partial(_lower_merge, "sub"),
    "UnitNormalization": _lower_unit_norm,
    "ZeroPadding1D": lambda layer, x: ir.pad(x, [layer.config["padding"]]),
    "ZeroPadding2D": lambda layer, x: ir.pad(x, layer.config["padding"]),
}
