"""Serialization of a graph as a LiteRT model, using only built-in operators that XNNPACK runs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from pipeline.graph import ir
from pipeline.graph.ir import INPUT_NAME, WEIGHTED_OPS, Graph, Tensor

_MIN_QUANTIZED_SIZE = 1024  # weights in a kernel
_MAX_SHARED_SIZE = 4096  # values in a constant that is written once however often it is used
_ALIGNMENT = 16
_TYPES = {"float32": schema.TensorType.FLOAT32, "int32": schema.TensorType.INT32, "int8": schema.TensorType.INT8}
_OPERATORS = {
    "conv": "CONV_2D", "depthwise": "DEPTHWISE_CONV_2D", "dense": "FULLY_CONNECTED", "matmul": "BATCH_MATMUL",
    "max_pool": "MAX_POOL_2D", "average_pool": "AVERAGE_POOL_2D", "max": "REDUCE_MAX", "part": "SLICE",
    "concatenate": "CONCATENATION", "sigmoid": "LOGISTIC", "hard_silu": "HARD_SWISH",
}  # fmt: skip
# Operator versions for (float32, int8), so that a runtime that is too old refuses the file.
_VERSIONS = {"CONV_2D": (1, 5), "DEPTHWISE_CONV_2D": (2, 2), "FULLY_CONNECTED": (5, 12), "TRANSPOSE": (4, 4)}
# Operator versions for int8 activations. The others have version 2.
_INTEGER_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "HARD_SWISH": 1, "QUANTIZE": 1, "RESHAPE": 1}


class Quantization(NamedTuple):
    """The encoding of an int8 tensor: real value = (integer - zero_point) * scale."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, low: float, high: float) -> Quantization:
        """Return the encoding that covers `low` to `high`, extended to represent 0 exactly."""
        low = min(float(low), 0)
        scale = max(float(high) - low, -low, 1e-6) / 255
        return cls(scale, round(-128 - low / scale))


def serialize_litert(graph: Graph, batch_size: int, int8: bool, metadata: bytes | None = None) -> bytes:
    """Return a model with a fixed `batch_size`, whose signature `serving_default` names the outputs.

    `int8` is dynamic-range quantization: each image is scaled separately, and inputs and outputs stay float32.
    `metadata` is a flatbuffer of the TFLite metadata schema.
    """
    builder = _ModelBuilder(batch_size)
    output_names = {tensor: name for name, tensor in graph.outputs.items()}
    indices = {graph.input: builder.add_variable(graph.input, INPUT_NAME)}
    for node in graph.nodes:
        inputs = [indices[x] for x in node.inputs if isinstance(x, Tensor)]
        if node.op in WEIGHTED_OPS:
            inputs += [builder.add_kernel(node, int8), builder.add_constant(node.inputs[2])]
        else:
            inputs += [builder.add_constant(x) for x in node.inputs if not isinstance(x, Tensor)]
            inputs += [builder.add_constant(np.array(x, np.int32)) for x in _get_integer_arguments(node)]
        indices[node] = builder.add_variable(node, output_names.get(node))
        builder.add_operator(_OPERATORS.get(node.op, node.op.upper()), inputs, indices[node], _build_options(node))
    output_indices = {name: indices[tensor] for name, tensor in graph.outputs.items()}
    return builder.serialize(indices[graph.input], output_indices, metadata)


def serialize_integer_litert(
    graph: Graph,
    quantizations: Mapping[Tensor, Quantization],
    channel_means: Mapping[Tensor, np.ndarray],
    metadata: bytes | None = None,
) -> bytes:
    """Return a model with a batch size of 1, int8 operators, and uint8 inputs and outputs. `graph` has no dense node.

    `channel_means` holds the mean of each convolution's input, with which biases offset the kernels' rounding error.
    """
    builder = _ModelBuilder(1, is_integer=True)
    input_index = builder.add_integer_variable(graph.input, quantizations[graph.input], INPUT_NAME)
    indices = {graph.input: builder.add_integer_variable(graph.input, quantizations[graph.input])}
    builder.add_operator("QUANTIZE", [input_index], indices[graph.input], None)
    for node in graph.nodes:
        inputs = [indices[x] for x in node.inputs if isinstance(x, Tensor)]
        if node.op in WEIGHTED_OPS:
            source = node.inputs[0]
            inputs += builder.add_integer_weights(node, quantizations[source].scale, channel_means[source])
        else:
            inputs += [builder.add_integer_constant(x) for x in node.inputs if not isinstance(x, Tensor)]
            inputs += [builder.add_constant(np.array(x, np.int32)) for x in _get_integer_arguments(node)]
        indices[node] = builder.add_integer_variable(node, quantizations[node])
        builder.add_operator(_OPERATORS.get(node.op, node.op.upper()), inputs, indices[node], _build_options(node))
    output_indices = {}
    for name, tensor in graph.outputs.items():
        output_indices[name] = builder.add_integer_variable(tensor, quantizations[tensor], name)
        builder.add_operator("QUANTIZE", [indices[tensor]], output_indices[name], None)
    return builder.serialize(input_index, output_indices, metadata)


def replace_dense_with_conv(graph: Graph, should_replace: Callable[[Tensor], bool]) -> Graph:
    """Return `graph` with the selected dense nodes as 1x1 convolutions.

    Per-channel int8 weights need version 12 of FULLY_CONNECTED, which TFLite 2.14 lacks, but only version 5 of CONV_2D.
    """

    def rewrite_node(original: Tensor, node: Tensor) -> Tensor:
        if node.op != "dense" or not should_replace(node):
            return node
        x, kernel, bias = node.inputs
        if len(x.shape) != 4:
            x = ir.reshape(x, 1, -1, x.shape[-1])
        options = node.options | {"strides": (1, 1), "padding": "valid", "dilation": (1, 1)}
        shape = *x.shape[:-1], node.shape[-1]
        convolution = Tensor("conv", shape, (x, kernel[None, None], bias), options, node.activation)
        return ir.reshape(convolution, *node.shape[1:])

    return rewrite_graph(graph, rewrite_node)


def rewrite_graph(graph: Graph, rewrite_node: Callable[[Tensor, Tensor], Tensor]) -> Graph:
    """Return `graph` with each node replaced by `rewrite_node(the node, its copy with the rewritten inputs)`."""
    tensors = {graph.input: graph.input}
    for node in graph.nodes:
        inputs = tuple(tensors[x] if isinstance(x, Tensor) else x for x in node.inputs)
        tensors[node] = rewrite_node(node, replace(node, inputs=inputs))
    return Graph(graph.input, {name: tensors[tensor] for name, tensor in graph.outputs.items()})


def is_quantizable(node: Tensor) -> bool:
    """Return whether dynamic-range quantization applies to the kernel of the conv or dense `node`."""
    return not node.options["exact"] and node.inputs[1].size >= _MIN_QUANTIZED_SIZE


def _get_integer_arguments(node: Tensor) -> list[Any]:
    """Return the integer arguments that LiteRT takes as tensors."""
    if node.op == "reshape":
        return [(-1, *node.shape[1:])]
    if node.op == "part":
        return [node.options["corner"], (-1, *node.shape[1:])]
    return [node.options[name] for name in ("axes", "order", "margins") if name in node.options]


def _build_options(node: Tensor) -> Any:
    options = node.options
    common = {"fusedActivationFunction": getattr(schema.ActivationFunctionType, (node.activation or "none").upper())}
    if "strides" in options:
        common["padding"] = getattr(schema.Padding, options["padding"].upper())
        common["strideH"], common["strideW"] = options["strides"]
    if "dilation" in options:
        common["dilationHFactor"], common["dilationWFactor"] = options["dilation"]
    match node.op:
        case "conv":
            return schema.Conv2DOptionsT(**common)
        case "depthwise":
            return schema.DepthwiseConv2DOptionsT(depthMultiplier=node.shape[-1] // node.inputs[0].shape[-1], **common)
        case "dense":
            return schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=True, **common)
        case "max_pool" | "average_pool":
            return schema.Pool2DOptionsT(filterHeight=options["window"][0], filterWidth=options["window"][1], **common)
        case "add" | "sub" | "mul":
            return getattr(schema, f"{node.op.title()}OptionsT")(**common)
        case "mean" | "sum" | "max":
            return schema.ReducerOptionsT(keepDims=True)
        case "concatenate":
            return schema.ConcatenationOptionsT(axis=options["axis"])
        case "softmax":
            return schema.SoftmaxOptionsT(beta=1.0)
        case "matmul":
            return schema.BatchMatMulOptionsT()
        case "gelu":
            return schema.GeluOptionsT()
    return None


def _build_quantization(scale: Any, zero_point: int = 0, axis: int = 0) -> Any:
    scales = np.array(scale, np.float32, ndmin=1)
    zero_points = np.full(len(scales), zero_point, np.int64)
    return schema.QuantizationParametersT(scale=scales, zeroPoint=zero_points, quantizedDimension=axis)


class _Buffer(schema.BufferT):
    data: Any  # a NumPy array of any shape and memory order

    def Pack(self, builder: flatbuffers.Builder) -> int:
        """Write the data in place. The generated code copies it three times, and omits the schema's alignment."""
        array = self.data
        builder.StartVector(1, array.nbytes, _ALIGNMENT)
        builder.head -= array.nbytes
        np.ndarray(array.shape, array.dtype, builder.Bytes, builder.head)[...] = array
        vector_offset = builder.EndVector()
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector_offset)
        return schema.BufferEnd(builder)


class _ModelBuilder:
    """Collects the tables of a model. The methods that add a tensor return its index."""

    def __init__(self, batch_size: int, is_integer: bool = False) -> None:
        self._is_integer = is_integer
        self._batch_size = batch_size
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._buffers: list[Any] = [schema.BufferT()]  # buffer 0 means "no data"
        self._constant_indices: dict[Any, int] = {}
        self._opcode_indices: dict[str, int] = {}

    def add_variable(self, tensor: Tensor, name: str | None) -> int:
        self._tensors.append(schema.TensorT([self._batch_size, *tensor.shape[1:]], name=name))
        return len(self._tensors) - 1

    def add_constant(self, array: np.ndarray, quantization: Any = None) -> int:
        is_shared = array.size <= _MAX_SHARED_SIZE and quantization is None
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else len(self._tensors)
        if key not in self._constant_indices:
            self._constant_indices[key] = len(self._tensors)
            tensor_type = _TYPES[array.dtype.name]
            self._tensors.append(schema.TensorT(list(array.shape), tensor_type, len(self._buffers), None, quantization))
            self._buffers.append(_Buffer(array))
        return self._constant_indices[key]

    def add_kernel(self, node: Tensor, int8: bool) -> int:
        kernel = node.inputs[1]
        if node.op == "depthwise":  # XNNPACK has no dynamic-range depthwise convolution
            return self.add_constant(np.moveaxis(kernel, 2, 0))
        if not (int8 and is_quantizable(node)):
            return self.add_constant(np.moveaxis(kernel, -1, 0))
        columns = kernel.reshape(-1, kernel.shape[-1])
        scale = np.maximum(np.maximum(columns.max(0), -columns.min(0)) / 127, 1e-20)
        scaled = kernel * (1 / scale)
        quantization = _build_quantization(scale)
        return self.add_constant(np.moveaxis(np.rint(scaled, out=scaled).astype(np.int8), -1, 0), quantization)

    def add_integer_variable(self, tensor: Tensor, quantization: Quantization, name: str | None = None) -> int:
        """Add an int8 tensor, or with `name` a uint8 input or output of the model."""
        tensor_type, zero_point_shift = (schema.TensorType.UINT8, 128) if name else (schema.TensorType.INT8, 0)
        parameters = _build_quantization(quantization.scale, quantization.zero_point + zero_point_shift)
        name = name or f"{tensor.op}_{len(self._tensors)}"
        self._tensors.append(schema.TensorT(list(tensor.shape), tensor_type, 0, name, parameters))
        return len(self._tensors) - 1

    def add_integer_constant(self, array: np.ndarray) -> int:
        scale, zero_point = Quantization.from_range(array.min(), array.max())
        values = (np.rint(np.atleast_1d(array) / scale) + zero_point).clip(-128, 127).astype(np.int8)
        return self.add_constant(values, _build_quantization(scale, zero_point))

    def add_integer_weights(self, node: Tensor, input_scale: float, input_means: np.ndarray) -> list[int]:
        """Add the int8 kernel and the int32 bias of a conv or depthwise node."""
        _, kernel, bias = node.inputs
        min_scale = np.maximum(np.abs(bias) / input_scale / 2**29, 1e-9)  # keeps the bias within int32
        scale = np.maximum(np.abs(kernel).max((0, 1, 2)) / 127, min_scale)
        values = np.rint(kernel / scale)
        error = (values * scale - kernel).sum((0, 1))
        if node.op == "depthwise":
            bias = bias - error[0] * input_means.repeat(len(bias) // len(input_means))
            kernel_index = self.add_constant(
                np.moveaxis(values, 2, 0).astype(np.int8), _build_quantization(scale, 0, 3)
            )
        else:
            bias = bias - input_means @ error
            kernel_index = self.add_constant(np.moveaxis(values, -1, 0).astype(np.int8), _build_quantization(scale))
        bias_scale = scale * input_scale
        bias_index = self.add_constant(np.rint(bias / bias_scale).astype(np.int32), _build_quantization(bias_scale))
        return [kernel_index, bias_index]

    def add_operator(self, name: str, inputs: list[int], output: int, options: Any) -> None:
        opcode_index = self._opcode_indices.setdefault(name, len(self._opcode_indices))
        operator = schema.OperatorT(opcode_index, inputs, [output])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._operators.append(operator)

    def serialize(self, input_index: int, output_indices: dict[str, int], metadata: bytes | None) -> bytes:
        opcodes = []
        for name, opcode_index in self._opcode_indices.items():
            operators = (operator for operator in self._operators if operator.opcodeIndex == opcode_index)
            is_quantized = any(self._tensors[index].quantization for operator in operators for index in operator.inputs)
            code = getattr(schema.BuiltinOperator, name)
            float_version, int8_version = _VERSIONS.get(name, (1, 1))
            version = int8_version if is_quantized else float_version
            if self._is_integer:
                version = _INTEGER_VERSIONS.get(name, 2)
            opcodes.append(schema.OperatorCodeT(min(code, 127), None, version, code))
        unique_outputs = list(dict.fromkeys(output_indices.values()))
        subgraph = schema.SubGraphT(self._tensors, [input_index], unique_outputs, self._operators, "main")
        signature = schema.SignatureDefT(
            [schema.TensorMapT(INPUT_NAME, input_index)],
            [schema.TensorMapT(name, index) for name, index in output_indices.items()],
            "serving_default",
        )
        model = schema.ModelT(3, opcodes, [subgraph], "stagefit", self._buffers, signatureDefs=[signature])
        if metadata:
            model.metadata = [schema.MetadataT("TFLITE_METADATA", len(self._buffers))]
            self._buffers.append(_Buffer(np.frombuffer(metadata, np.uint8)))
        builder = flatbuffers.Builder(sum(buffer.data.nbytes for buffer in self._buffers[1:]) + 2**22)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(memoryview(builder.Bytes)[builder.Head() :])
