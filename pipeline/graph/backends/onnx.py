"""Serialization of a graph as an ONNX model. Tensors stay channels-last, and runtimes cancel the transposes."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.graph.ir import INPUT_NAME, Graph, RunFunction, Tensor

type _AddNode = Callable[..., str]

_OPSET = 17
_IR_VERSION = 8
_OP_TYPES = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "minimum": "Min", "maximum": "Max", "matmul": "MatMul", "relu": "Relu",
    "hard_silu": "HardSwish", "sigmoid": "Sigmoid", "tanh": "Tanh", "exp": "Exp", "softmax": "Softmax",
}  # fmt: skip


def serialize_onnx(graph: Graph) -> bytes:
    """Return a model that takes a batch of any size."""
    builder = _GraphBuilder()
    names = {graph.input: INPUT_NAME}
    for node in graph.nodes:
        inputs = [names[x] if isinstance(x, Tensor) else x for x in node.inputs]
        name = _add_operation(builder.add_node, node, node.op, *inputs)
        if node.activation:
            name = _add_operation(builder.add_node, node, node.activation, name)
        names[node] = name
    for name, tensor in graph.outputs.items():
        builder.nodes.append(helper.make_node("Identity", [names[tensor]], [name]))
    input_infos = [_make_value_info(INPUT_NAME, graph.input)]
    output_infos = [_make_value_info(name, tensor) for name, tensor in graph.outputs.items()]
    onnx_graph = helper.make_graph(builder.nodes, "stagefit", input_infos, output_infos, builder.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(onnx_graph, producer_name="stagefit", opset_imports=opsets, ir_version=_IR_VERSION)
    return model.SerializeToString()


def create_onnx_session(content: bytes, thread_count: int) -> RunFunction:
    """Load a serialized model in ONNX Runtime, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda batch: dict(zip(names, session.run(names, {INPUT_NAME: batch}), strict=True))


def _make_value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *tensor.shape[1:]])


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._counter = itertools.count()

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a name, an array, a float or a list of integers."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = f"{op_type}_{next(self._counter)}"
        self.nodes.append(helper.make_node(op_type, names, [output], output, **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list) else np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant_{next(self._counter)}"))
        return self.constants[-1].name


def _add_operation(add_node: _AddNode, node: Tensor, op: str, x: str, *others: Any) -> str:
    options = node.options
    match op:
        case "dense" if len(node.shape) != 4:
            return add_node("Add", add_node("MatMul", x, others[0]), others[1])
        case "dense" | "conv" | "depthwise" | "max_pool" | "average_pool":
            channels_first = _add_window_operation(add_node, node, add_node("Transpose", x, perm=[0, 3, 1, 2]), *others)
            return add_node("Transpose", channels_first, perm=[0, 2, 3, 1])
        case "relu6":
            return add_node("Clip", x, 0.0, 6.0)
        case "gelu":
            return add_node(
                "Mul", add_node("Mul", x, add_node("Add", add_node("Erf", add_node("Div", x, math.sqrt(2))), 1.0)), 0.5
            )
        case "square":
            return add_node("Mul", x, x)
        case "rsqrt":
            return add_node("Reciprocal", add_node("Sqrt", x))
        case "sum":
            return add_node("ReduceSum", x, options["axes"])
        case "mean" | "max":
            return add_node(f"Reduce{op.title()}", x, axes=options["axes"])
        case "reshape":
            return add_node("Reshape", x, [-1, *node.shape[1:]])
        case "transpose":
            return add_node("Transpose", x, perm=options["order"])
        case "pad":
            return add_node("Pad", x, np.transpose(options["margins"]).ravel().tolist())
        case "part":
            starts = list(options["corner"][1:])
            axes = list(range(1, len(node.shape)))
            return add_node("Slice", x, starts, np.add(starts, node.shape[1:]).tolist(), axes)
        case "concatenate":
            return add_node("Concat", x, *others, axis=options["axis"])
    return add_node(_OP_TYPES[op], x, *others)


def _add_window_operation(add_node: _AddNode, node: Tensor, x: str, *weights: np.ndarray) -> str:
    """Add a convolution or a pooling, whose input and output are channels-first."""
    options = node.options
    source = node.inputs[0]
    kernel = np.array(weights[0], ndmin=4, copy=None) if weights else None
    window = options["window"] if kernel is None else kernel.shape[:2]
    strides = options.get("strides", (1, 1))
    dilation = options.get("dilation", (1, 1))
    axes = zip(node.shape[1:3], strides, window, dilation, source.shape[1:3])
    total_pads = [
        max(0, (output_size - 1) * stride + (window_size - 1) * rate + 1 - input_size)
        for output_size, stride, window_size, rate, input_size in axes
    ]
    pads = [*(total // 2 for total in total_pads), *(total - total // 2 for total in total_pads)]
    attributes = {"kernel_shape": window, "strides": strides, "pads": pads}
    if kernel is None:
        return add_node("MaxPool" if node.op == "max_pool" else "AveragePool", x, **attributes)
    group = source.shape[-1] if node.op == "depthwise" else 1
    return add_node("Conv", x, kernel.transpose(3, 2, 0, 1), weights[1], dilations=dilation, group=group, **attributes)
