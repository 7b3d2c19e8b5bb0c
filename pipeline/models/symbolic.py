"""A stand-in for `keras.layers` that records a model's architecture JSON and weight shapes without importing Keras.

A model is defined once, by functions that take `layers`. Given `keras.layers` they build a Keras model, and given this
module they describe the same model. Each function here has its Keras class's name and the arguments that stagefit uses.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

type Shape = tuple[int, ...]
"""Without the batch axis."""
type Layer = Callable[..., SymbolicTensor]


class WeightedLayer(NamedTuple):
    name: str
    class_name: str
    weight_shapes: list[Shape]


@dataclass(frozen=True, eq=False, repr=False)
class SymbolicTensor:
    """The output of one layer."""

    shape: tuple[Any, ...]
    """The first axis is the batch, and is None."""
    class_name: str
    config: dict[str, Any]
    arguments: tuple[Any, ...]
    """Those of the layer's call: tensors, or one list of tensors."""
    weight_shapes: list[Shape]

    @property
    def inputs(self) -> list[SymbolicTensor]:
        return _flatten(self.arguments)


def describe_model(output: SymbolicTensor, name: str) -> tuple[str, list[WeightedLayer]]:
    """Return the architecture JSON of the model that ends in `output`, and its weighted layers, in Keras's order."""
    tensors = _sort_layers(output)
    entries = [
        {
            "class_name": tensor.class_name,
            "config": tensor.config,
            "name": tensor.config["name"],
            "inbound_nodes": [{"args": tensor.arguments, "kwargs": {}}] if tensor.arguments else [],
        }
        for tensor in tensors
    ]
    config = {
        "name": name,
        "trainable": True,
        "layers": entries,
        "input_layers": [tensors[0].config["name"], 0, 0],
        "output_layers": [output.config["name"], 0, 0],
    }
    architecture = json.dumps({"class_name": "Functional", "config": config}, default=_serialize_tensor)
    weighted_layers = [
        WeightedLayer(tensor.config["name"], tensor.class_name, tensor.weight_shapes)
        for tensor in tensors
        if tensor.weight_shapes
    ]
    return architecture, weighted_layers


def _serialize_tensor(tensor: SymbolicTensor) -> dict[str, Any]:
    config = {"shape": tensor.shape, "dtype": "float32", "keras_history": [tensor.config["name"], 0, 0]}
    return {"class_name": "__keras_tensor__", "config": config}


def _sort_layers(output: SymbolicTensor) -> list[SymbolicTensor]:
    """Sort as Keras does: by the longest path to the output, then in depth-first order from the output."""
    visit_indices = {output: 0}
    postorder = []
    stack = [output]
    while stack:
        unvisited = next((tensor for tensor in stack[-1].inputs if tensor not in visit_indices), None)
        if unvisited:
            visit_indices[unvisited] = len(visit_indices)
            stack.append(unvisited)
        else:
            postorder.append(stack.pop())
    depths = dict.fromkeys(postorder, 0)
    for tensor in reversed(postorder):
        for source in tensor.inputs:
            depths[source] = max(depths[source], depths[tensor] + 1)
    return sorted(postorder, key=lambda tensor: (-depths[tensor], visit_indices[tensor]))


def _flatten(arguments: tuple[Any, ...]) -> list[SymbolicTensor]:
    return list(arguments[0] if arguments and isinstance(arguments[0], list) else arguments)


def _create_layer(
    class_name: str,
    config: dict[str, Any],
    infer_shape: Callable[..., Sequence[int]] = lambda shape: shape,
    infer_weight_shapes: Callable[..., list[Shape]] = lambda *shapes: [],
) -> Layer:
    """The two functions take the shape of each input."""

    def call(*arguments: Any) -> SymbolicTensor:
        shapes = [tensor.shape[1:] for tensor in _flatten(arguments)]
        return SymbolicTensor(
            (None, *infer_shape(*shapes)), class_name, config, arguments, infer_weight_shapes(*shapes)
        )

    return call


def Input(shape: Shape, name: str) -> SymbolicTensor:
    config = {"batch_shape": [None, *shape], "dtype": "float32", "name": name}
    return SymbolicTensor((None, *shape), "InputLayer", config, (), [])


# Layers that keep the shape


def Activation(activation: str, **options: Any) -> Layer:
    return _create_layer("Activation", {"activation": activation} | options)


def Dropout(rate: float, **options: Any) -> Layer:
    return _create_layer("Dropout", {"rate": rate} | options)


def ReLU(**options: Any) -> Layer:
    return _create_layer("ReLU", {"max_value": None, "negative_slope": 0.0, "threshold": 0.0} | options)


def Rescaling(scale: Any, offset: Any, **options: Any) -> Layer:
    return _create_layer("Rescaling", {"scale": scale, "offset": offset} | options)


def Softmax(**options: Any) -> Layer:
    return _create_layer("Softmax", {"axis": -1} | options)


def UnitNormalization(**options: Any) -> Layer:
    return _create_layer("UnitNormalization", {"axis": -1} | options)


def _define_normalization(class_name: str, statistic_count: int = 0) -> Callable[..., Layer]:
    def create(**options: Any) -> Layer:
        config = {"axis": -1, "center": True, "scale": True} | options
        weight_count = config["center"] + config["scale"] + statistic_count
        return _create_layer(class_name, config, infer_weight_shapes=lambda shape: [shape[-1:]] * weight_count)

    return create


BatchNormalization = _define_normalization("BatchNormalization", statistic_count=2)
GroupNormalization = _define_normalization("GroupNormalization")
LayerNormalization = _define_normalization("LayerNormalization")


# Merging and reshaping


def _define_merge(class_name: str) -> Callable[..., Layer]:
    return lambda **options: _create_layer(class_name, options, np.broadcast_shapes)


Add = _define_merge("Add")
Multiply = _define_merge("Multiply")
Subtract = _define_merge("Subtract")


def Concatenate(**options: Any) -> Layer:
    def infer_shape(*shapes: Shape) -> Shape:
        return *shapes[0][:-1], sum(shape[-1] for shape in shapes)

    return _create_layer("Concatenate", {"axis": -1} | options, infer_shape)


def Flatten(**options: Any) -> Layer:
    return _create_layer("Flatten", options, lambda shape: [math.prod(shape)])


def Reshape(target_shape: Shape, **options: Any) -> Layer:
    return _create_layer("Reshape", {"target_shape": target_shape} | options, lambda shape: target_shape)


def Permute(dims: Shape, **options: Any) -> Layer:
    return _create_layer("Permute", {"dims": dims} | options, lambda shape: [shape[axis - 1] for axis in dims])


def Cropping1D(cropping: Shape, **options: Any) -> Layer:
    config = {"cropping": cropping} | options
    return _create_layer("Cropping1D", config, lambda shape: (shape[0] - sum(cropping), shape[1]))


def ZeroPadding1D(padding: Shape, **options: Any) -> Layer:
    config = {"padding": padding} | options
    return _create_layer("ZeroPadding1D", config, lambda shape: (shape[0] + sum(padding), shape[1]))


def ZeroPadding2D(padding: int, **options: Any) -> Layer:
    config = {"padding": [[padding, padding], [padding, padding]]} | options
    return _create_layer(
        "ZeroPadding2D", config, lambda shape: (shape[0] + 2 * padding, shape[1] + 2 * padding, shape[2])
    )


# Pooling


def _count_windows(shape: Shape, size: int, stride: int, padding: str) -> list[int]:
    lost_count = 0 if padding == "same" else size - 1
    return [math.ceil((side - lost_count) / stride) for side in shape[:2]]


def MaxPooling2D(pool_size: int, strides: int | None = None, **options: Any) -> Layer:
    stride = strides or pool_size
    config = {"pool_size": [pool_size, pool_size], "strides": [stride, stride], "padding": "valid"} | options
    return _create_layer(
        "MaxPooling2D", config, lambda shape: (*_count_windows(shape, pool_size, stride, "valid"), shape[2])
    )


def _define_global_pooling(class_name: str) -> Callable[..., Layer]:
    def create(keepdims: bool = False, **options: Any) -> Layer:
        def infer_shape(shape: Shape) -> Shape:
            return (*(1 for _ in shape[:-1]), shape[-1]) if keepdims else shape[-1:]

        return _create_layer(class_name, {"keepdims": keepdims} | options, infer_shape)

    return create


GlobalAveragePooling1D = _define_global_pooling("GlobalAveragePooling1D")
GlobalAveragePooling2D = _define_global_pooling("GlobalAveragePooling2D")
GlobalMaxPooling1D = _define_global_pooling("GlobalMaxPooling1D")
GlobalMaxPooling2D = _define_global_pooling("GlobalMaxPooling2D")


# Layers with kernels


def _append_bias(kernel_shape: Shape, output_count: int, options: dict[str, Any]) -> list[Shape]:
    return [kernel_shape, (output_count,)] if options.get("use_bias", True) else [kernel_shape]


def Dense(units: int, activation: str = "linear", **options: Any) -> Layer:
    return _create_layer(
        "Dense",
        {"units": units, "activation": activation} | options,
        lambda shape: (*shape[:-1], units),
        lambda shape: _append_bias((shape[-1], units), units, options),
    )


def EinsumDense(equation: str, output_shape: Shape, **options: Any) -> Layer:
    """Only for a projection of the last axis, with a bias for every output element."""
    config = {"equation": equation, "output_shape": output_shape, "activation": "linear"} | options
    return _create_layer(
        "EinsumDense", config, lambda shape: output_shape, lambda shape: [(shape[-1], output_shape[-1]), output_shape]
    )


def MultiHeadAttention(num_heads: int, key_dim: int, **options: Any) -> Layer:
    def infer_weight_shapes(query_shape: Shape, value_shape: Shape) -> list[Shape]:
        width = query_shape[-1]
        return [(width, num_heads, key_dim), (num_heads, key_dim)] * 3 + [(num_heads, key_dim, width), (width,)]

    config = {"num_heads": num_heads, "key_dim": key_dim} | options
    return _create_layer("MultiHeadAttention", config, lambda query_shape, _: query_shape, infer_weight_shapes)


def _create_convolution_config(kernel_size: int, stride: int, padding: str) -> dict[str, Any]:
    return {
        "kernel_size": [kernel_size, kernel_size],
        "strides": [stride, stride],
        "padding": padding,
        "dilation_rate": [1, 1],
        "activation": "linear",
    }


def Conv2D(filters: int, kernel_size: int, strides: int = 1, padding: str = "valid", **options: Any) -> Layer:
    return _create_layer(
        "Conv2D",
        {"filters": filters} | _create_convolution_config(kernel_size, strides, padding) | options,
        lambda shape: (*_count_windows(shape, kernel_size, strides, padding), filters),
        lambda shape: _append_bias((kernel_size, kernel_size, shape[-1], filters), filters, options),
    )


def DepthwiseConv2D(kernel_size: int, strides: int, padding: str, **options: Any) -> Layer:
    return _create_layer(
        "DepthwiseConv2D",
        _create_convolution_config(kernel_size, strides, padding) | options,
        lambda shape: (*_count_windows(shape, kernel_size, strides, padding), shape[-1]),
        lambda shape: _append_bias((kernel_size, kernel_size, shape[-1], 1), shape[-1], options),
    )
