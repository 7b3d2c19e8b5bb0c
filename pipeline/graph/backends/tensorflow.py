"""The TensorFlow backend, for GPUs, reduced precision and SavedModel. No other module here imports TensorFlow."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline.graph.ir import DEFAULT_OUTPUT, INPUT_NAME, WEIGHTED_OPS, Graph, RunFunction, Tensor

_FUNCTIONS = {
    "add": tf.add, "sub": tf.subtract, "mul": tf.multiply, "minimum": tf.minimum, "maximum": tf.maximum,
    "relu": tf.nn.relu, "relu6": tf.nn.relu6, "gelu": tf.nn.gelu, "hard_silu": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "sigmoid": tf.sigmoid, "tanh": tf.tanh, "softmax": tf.nn.softmax, "matmul": tf.matmul,
    "exp": tf.exp, "rsqrt": tf.math.rsqrt, "square": tf.square,
}  # fmt: skip


def list_gpu_names() -> list[str]:
    devices = tf.config.list_physical_devices("GPU")
    return [tf.config.experimental.get_device_details(device).get("device_name", "unnamed") for device in devices]


def create_tf_function(graph: Graph, batch_size: int, precision: str, xla: bool) -> RunFunction:
    """Trace `graph` and return a thread-safe function. `precision` applies to convolutions and dense layers."""
    module = _build_module(graph, batch_size, precision, xla)
    module.serve.get_concrete_function()
    return lambda batch: _convert_outputs(module.serve(batch))


def write_saved_model(graph: Graph, path: Path) -> None:
    """Write a SavedModel whose `serve` takes a batch of any size."""
    module = _build_module(graph, batch_size=None, precision="float32", xla=False)
    tf.saved_model.save(module, str(path), dict.fromkeys(("serve", "serving_default"), module.serve))


def load_saved_model(path: Path) -> RunFunction:
    module = tf.saved_model.load(str(path))
    return lambda batch: _convert_outputs(module.serve(batch))


def load_keras_model(path: Path, output_by_layer: Mapping[str, str]) -> RunFunction:
    """`output_by_layer` names the outputs of every output layer but the first."""
    import keras

    model = keras.models.load_model(path)
    function = tf.function(model, [tf.TensorSpec(model.input_shape)], autograph=False)  # one trace for all batch sizes
    names = [DEFAULT_OUTPUT, *(output_by_layer[name] for name in model.output_names[1:])]
    return lambda batch: _convert_outputs(dict(zip(names, tf.nest.flatten(function(batch)), strict=True)))


def _convert_outputs(outputs: tf.Tensor | dict[str, tf.Tensor]) -> dict[str, np.ndarray]:
    if isinstance(outputs, dict):
        return {name: tensor.numpy() for name, tensor in outputs.items()}
    return {DEFAULT_OUTPUT: outputs.numpy()}


def _build_module(graph: Graph, batch_size: int | None, precision: str, xla: bool) -> tf.Module:
    """Return a module whose `serve` maps float32 to a dict of outputs, or to a tensor if `outputs` is the only one."""
    constants = {id(x): x for node in graph.nodes for x in node.inputs if isinstance(x, np.ndarray)}
    variables = {key: tf.Variable(x, trainable=False) for key, x in constants.items()}

    def serve(pixels: tf.Tensor) -> tf.Tensor | dict[str, tf.Tensor]:
        values = variables | {id(graph.input): pixels}
        for node in graph.nodes:
            inputs = [values[id(x)] for x in node.inputs]
            if node.op in WEIGHTED_OPS:
                value = _apply_weighted_operation(node, precision, *inputs)
            else:
                value = _get_operation(node)(*inputs)
            values[id(node)] = _FUNCTIONS[node.activation](value) if node.activation else value
        outputs = {name: values[id(tensor)] for name, tensor in graph.outputs.items()}
        return outputs[DEFAULT_OUTPUT] if list(outputs) == [DEFAULT_OUTPUT] else outputs

    signature = [tf.TensorSpec((batch_size, *graph.input.shape[1:]), tf.float32, name=INPUT_NAME)]
    module = tf.Module()
    module.weights = list(variables.values())
    module.serve = tf.function(serve, signature, autograph=False, jit_compile=xla)
    return module


def _apply_weighted_operation(
    node: Tensor, precision: str, x: tf.Tensor, kernel: tf.Variable, bias: tf.Variable
) -> tf.Tensor:
    options = node.options
    dtype = "float32" if options["exact"] else precision
    x = tf.cast(x, dtype)
    kernel = tf.cast(kernel, dtype)
    if node.op == "dense":
        x = tf.matmul(tf.reshape(x, (-1, kernel.shape[0])), kernel)
    elif node.op == "conv":
        x = tf.nn.convolution(x, kernel, options["strides"], options["padding"].upper(), dilations=options["dilation"])
    else:
        kernel = tf.reshape(kernel, (*kernel.shape[:2], x.shape[-1], -1))
        strides = (1, *options["strides"], 1)
        x = tf.nn.depthwise_conv2d(x, kernel, strides, options["padding"].upper(), dilations=options["dilation"])
    x = tf.nn.bias_add(tf.cast(x, tf.float32), bias)
    return tf.reshape(x, (-1, *node.shape[1:])) if node.op == "dense" else x


def _get_operation(node: Tensor) -> Callable[..., Any]:
    options = node.options
    match node.op:
        case "max_pool" | "average_pool":
            pool = tf.nn.max_pool2d if node.op == "max_pool" else tf.nn.avg_pool2d
            return lambda x: pool(x, options["window"], options["strides"], options["padding"].upper())
        case "mean" | "sum" | "max":
            return functools.partial(getattr(tf, f"reduce_{node.op}"), axis=options["axes"], keepdims=True)
        case "reshape":
            return lambda x: tf.reshape(x, (-1, *node.shape[1:]))
        case "transpose":
            return lambda x: tf.transpose(x, options["order"])
        case "pad":
            return lambda x: tf.pad(x, options["margins"])
        case "part":
            return lambda x: tf.slice(x, options["corner"], (-1, *node.shape[1:]))
        case "concatenate":
            return lambda *tensors: tf.concat(tensors, options["axis"])
    return _FUNCTIONS[node.op]
