"""Post-training quantization of a convolutional classifier to integer inputs, outputs and operators.

An int8 activation has one scale for all channels, so a channel with a small range loses its precision. Channels are
therefore equalized first: each is divided by a gain, which the neighbouring convolutions absorb.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from pipeline.common.errors import Argument, UserError
from pipeline.common.logging import track_progress
from pipeline.common.parallel import CPU_COUNT
from pipeline.graph import ir
from pipeline.graph.backends.litert import create_interpreter
from pipeline.graph.backends.litert_writer import (
    Quantization,
    replace_dense_with_conv,
    rewrite_graph,
    serialize_integer_litert,
    serialize_litert,
)
from pipeline.graph.ir import DEFAULT_OUTPUT, WEIGHTED_OPS, Graph, RunFunction, Tensor
from pipeline.services.exporting.litert_metadata import serialize_with_metadata

CALIBRATION_IMAGE_COUNT = 100

_PROBABILITY_OPS = ("softmax", "sigmoid")
_SHARED_QUANTIZATION_OPS = ("reshape", "pad", "max_pool", "average_pool", "concatenate")
# Dividing a channel of the input by a positive gain divides that channel of the output by the same gain.
_HOMOGENEOUS_OPS = ("add", "sub", "mul", "mean", "relu", "pad", "max_pool", "average_pool", "reshape")
_SUPPORTED_OPS = {*WEIGHTED_OPS, *_PROBABILITY_OPS, *_HOMOGENEOUS_OPS, "concatenate", "relu6", "hard_silu"}
_MAX_KERNEL_SIDE = 64  # the limit of Ethos-U accelerators
_MIN_RELATIVE_GAIN = 1 / 32  # a channel that was nearly inactive in calibration may be active on other images
_HARD_SILU_FLOOR = -3  # hard_silu is 0 below it, so lower inputs may saturate

type PixelLoader = Callable[[], np.ndarray]


class _Statistics(NamedTuple):
    """A tensor's values in calibration. Each array is (images, channels)."""

    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray


def check_full_int8_support(graph: Graph, backbone: str) -> None:
    """Raise `UserError` unless `graph` is a classifier whose every operation has an integer form."""
    unsupported_ops = sorted({node.op for node in _select_default_output(graph).nodes} - _SUPPORTED_OPS)
    if unsupported_ops:
        reason = f"its backbone or head uses the operations {', '.join(unsupported_ops)}"
    elif graph.outputs[DEFAULT_OUTPUT].op not in _PROBABILITY_OPS:
        reason = "its outputs are not class probabilities"
    else:
        return
    raise UserError(
        t"{Argument('full_int8')} cannot quantize this {backbone} model: {reason}. It takes a convolutional classifier "
        t"with a linear head, as {Argument('config', 'phone')} trains. For other models, use {Argument('int8')}."
    )


def serialize_full_int8(graph: Graph, description: Mapping[str, Any], loaders: Sequence[PixelLoader]) -> bytes:
    """Return an integer LiteRT model with metadata, calibrated on the (height, width, 3) images of `loaders`.

    `graph` must pass `check_full_int8_support`. The input is uint8 RGB, and the only output is the default one, as
    uint8 probabilities * 256.
    """
    graph = replace_dense_with_conv(_select_default_output(graph), lambda node: True)
    graph = _replace_pooling_with_depthwise(graph)
    graph, gated_tensors = _expand_hard_silu(graph)
    images = [load_pixels()[None] for load_pixels in loaders]
    statistics = _collect_statistics(graph, images)
    for tensor in gated_tensors:
        statistics[tensor] = statistics[tensor]._replace(minima=statistics[tensor].minima.clip(_HARD_SILU_FLOOR))
    gains = _compute_gains(graph, statistics)
    equalized = _apply_gains(graph, gains)
    equalized_graph = Graph(graph.input, {name: equalized[tensor] for name, tensor in graph.outputs.items()})
    statistics = {equalized[x]: _Statistics(*(array / gains[x] for array in statistics[x])) for x in statistics}
    quantizations = _compute_quantizations(equalized_graph, statistics)
    channel_means = {tensor: values.means.mean(0) for tensor, values in statistics.items()}
    serialize = partial(serialize_integer_litert, quantizations=quantizations, channel_means=channel_means)

    # Rounding noise shifts the embedding's mean, mostly that of its deviation features. The logits' bias offsets that.
    logits = [node for node in equalized_graph.nodes if node.op == "conv"][-1]
    if logits.size == logits.shape[-1] and not logits.activation:
        run = create_interpreter(serialize(Graph(graph.input, {DEFAULT_OUTPUT: logits})), CPU_COUNT)
        scale, zero_point = quantizations[logits]
        mean = np.mean([run(image)[DEFAULT_OUTPUT].ravel() for image in images], 0)
        bias = logits.inputs[2]  # `_apply_gains` allocated it, so the caller's graph is unaffected
        bias -= (mean - 128 - zero_point) * scale - channel_means[logits]
    return serialize_with_metadata(
        equalized_graph, description, lambda metadata: serialize(equalized_graph, metadata=metadata)
    )


def load_full_int8(path: Path) -> RunFunction:
    """Load an integer model as a function from float32 pixels to float32 probabilities."""
    content = path.read_bytes()
    scale, zero_point = Interpreter(model_content=content).get_output_details()[0]["quantization"]
    run_integer = create_interpreter(content, CPU_COUNT)

    def run_batch(batch: np.ndarray) -> dict[str, np.ndarray]:
        outputs = run_integer(np.rint(batch).astype(np.uint8))[DEFAULT_OUTPUT]
        return {DEFAULT_OUTPUT: (outputs.astype(np.float32) - zero_point) * scale}

    return run_batch


def _select_default_output(graph: Graph) -> Graph:
    return Graph(graph.input, {DEFAULT_OUTPUT: graph.outputs[DEFAULT_OUTPUT]})


def _get_tensor_inputs(node: Tensor) -> list[Tensor]:
    return [x for x in node.inputs if isinstance(x, Tensor)]


def _replace_pooling_with_depthwise(graph: Graph) -> Graph:
    """Return `graph` with the embedding's global means as depthwise convolutions, which have their own gains."""
    flattened = {node.inputs[0] for node in graph.nodes if node.op == "reshape"}

    def rewrite_node(original: Tensor, node: Tensor) -> Tensor:
        if node.op != "mean" or original not in flattened or node.options["axes"] != [1, 2]:
            return node
        _, height, width, channel_count = node.inputs[0].shape
        if max(height, width) > _MAX_KERNEL_SIDE:
            return node
        kernel = np.full((height, width, 1, channel_count), 1 / (height * width), np.float32)
        return ir.convolution("depthwise", node.inputs[0], kernel, 0, (1, 1), "valid", (1, 1), False)

    return rewrite_graph(graph, rewrite_node)


def _expand_hard_silu(graph: Graph) -> tuple[Graph, list[Tensor]]:
    """Return `graph` with each hard_silu as gate(x) * x, in which x can have gains, and a list of each such x."""
    gated_tensors = []

    def rewrite_node(original: Tensor, node: Tensor) -> Tensor:
        if node.op != "hard_silu" or len(node.shape) != 4:
            return node
        (x,) = node.inputs
        gated_tensors.append(x)
        kernel = np.ones((1, 1, 1, x.shape[-1]), np.float32)
        shifted = ir.convolution("depthwise", x, kernel, 3, (1, 1), "valid", (1, 1), False)
        gate = ir.binary("mul", ir.unary("relu6", shifted), 1 / 6)
        return ir.binary("mul", gate, x)

    return rewrite_graph(graph, rewrite_node), gated_tensors


def _collect_statistics(graph: Graph, images: Sequence[np.ndarray]) -> dict[Tensor, _Statistics]:
    node_by_name = {str(index): node for index, node in enumerate(graph.nodes)}
    run = create_interpreter(serialize_litert(Graph(graph.input, node_by_name), 1, int8=False), CPU_COUNT)
    rows: dict[Tensor, list[Any]] = {tensor: [] for tensor in (graph.input, *graph.nodes)}
    with track_progress("Calibrating", len(images)) as advance:
        for image in images:
            pixels = image.astype(np.float32)
            activations = {node_by_name[name]: values for name, values in run(pixels).items()}
            for tensor, values in (activations | {graph.input: pixels}).items():
                columns = values.reshape(-1, values.shape[-1])
                rows[tensor].append((columns.min(0), columns.max(0), columns.mean(0)))
            advance(1)
    return {tensor: _Statistics(*np.stack(values, 1)) for tensor, values in rows.items()}


def _group_tensors(graph: Graph, links: Iterable[tuple[Tensor, Tensor]]) -> dict[Tensor, list[Tensor]]:
    """Return each tensor's connected component under `links`."""
    groups = {tensor: [tensor] for tensor in (graph.input, *graph.nodes)}
    for first, second in links:
        if groups[first] is not groups[second]:
            merged = groups[first] + groups[second]
            groups.update(dict.fromkeys(merged, merged))
    return groups


def _compute_gains(graph: Graph, statistics: Mapping[Tensor, _Statistics]) -> dict[Tensor, np.ndarray]:
    """Return each tensor's per-channel divisor. It is 1 where an operation depends on the values' magnitude."""
    links = []
    fixed = {graph.input, *graph.outputs.values()}
    for node in graph.nodes:
        inputs = _get_tensor_inputs(node)
        if node.activation == "relu6":
            fixed.add(node)
        if node.op in WEIGHTED_OPS or (node.op == "concatenate" and len(node.shape) == 2):
            continue
        if node.op not in _HOMOGENEOUS_OPS or any(x.shape[-1] != node.shape[-1] for x in inputs):
            fixed.update([node, *inputs])
            continue
        if node.op == "mul" and len(inputs) == 2:  # the smaller operand, or else the first, is a gate
            inputs.sort(key=lambda x: x.size)
            fixed.add(inputs.pop(0))
        links += [(node, x) for x in inputs]
    groups = _group_tensors(graph, links)

    # A concatenation inherits its inputs' gains, which requires that no other operation constrains its own.
    for node in reversed(graph.nodes):
        if node.op == "concatenate" and any(x in fixed or x.op != "reshape" for x in groups[node] if x is not node):
            fixed.add(node)
        if node.op == "concatenate" and node in fixed:
            fixed.update(node.inputs)

    gains: dict[Tensor, np.ndarray] = {}
    for tensor, group in groups.items():
        if tensor in gains:
            continue
        if fixed.intersection(group):
            gain = np.ones(tensor.shape[-1], np.float32)
        elif tensor.op == "concatenate":
            gain = np.concatenate([gains[x] for x in tensor.inputs])
        else:
            magnitudes = np.max([np.maximum(-statistics[x].minima, statistics[x].maxima).mean(0) for x in group], 0)
            gain = np.maximum(magnitudes, max(magnitudes.max() * _MIN_RELATIVE_GAIN, 1e-6))
        gains.update(dict.fromkeys(group, gain))
    return gains


def _apply_gains(graph: Graph, gains: Mapping[Tensor, np.ndarray]) -> dict[Tensor, Tensor]:
    """Return, for each tensor, the tensor of an equivalent graph that holds its values divided by its gain."""
    tensors = {graph.input: graph.input}
    for node in graph.nodes:
        inputs = [tensors[x] if isinstance(x, Tensor) else x for x in node.inputs]
        if node.op in WEIGHTED_OPS:
            source, kernel, bias = node.inputs
            if node.op == "depthwise":
                input_gain = gains[source].repeat(node.shape[-1] // source.shape[-1])
            else:
                input_gain = gains[source][:, None]
            inputs[1:] = kernel * input_gain / gains[node], bias / gains[node]
        elif node.op in ("add", "sub"):
            inputs = [x if isinstance(x, Tensor) else x / gains[node] for x in inputs]
        tensors[node] = replace(node, inputs=tuple(inputs))
    return tensors


def _compute_quantizations(graph: Graph, statistics: Mapping[Tensor, _Statistics]) -> dict[Tensor, Quantization]:
    consumer_ops: dict[Tensor, set[str]] = {tensor: set() for tensor in statistics}
    for node in graph.nodes:
        for x in _get_tensor_inputs(node):
            consumer_ops[x].add(node.op)

    def compute_range(tensor: Tensor) -> tuple[float, float]:
        is_feature_map = tensor.size > tensor.shape[-1]
        quantile = 0.5 if is_feature_map else 1  # clipping a few positions costs less than a coarser step for all
        low = np.quantile(statistics[tensor].minima.min(1), 1 - quantile)
        high = np.quantile(statistics[tensor].maxima.max(1), quantile)
        if consumer_ops[tensor] == {"relu"}:
            low = 0
        return low, high

    links = ((node, x) for node in graph.nodes if node.op in _SHARED_QUANTIZATION_OPS for x in node.inputs)
    quantizations = {}
    for tensor, group in _group_tensors(graph, links).items():
        if graph.input in group:
            quantizations[tensor] = Quantization(1, -128)
        elif any(x.op in _PROBABILITY_OPS for x in group):
            quantizations[tensor] = Quantization(1 / 256, -128)  # the operators require this encoding
        else:
            lows, highs = zip(*map(compute_range, group))
            quantizations[tensor] = Quantization.from_range(min(lows), max(highs))
    return quantizations
