"""The intermediate representation: primitive operations from which the LiteRT, ONNX and TensorFlow models are written.

Constants are folded and activations fused as the graph is built. A tensor is immutable: folding creates a new one, so
other consumers of the old one are unaffected. Operation names and option keys are part of `Graph.compute_digest`, so
renaming one invalidates cached features. Functions that build an operation are named after it, as in NumPy.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

Shape = tuple[int, ...]
RunFunction = Callable[[np.ndarray], dict[str, np.ndarray]]
"""A graph loaded in a runtime. It maps a float32 batch to the outputs by name."""

INPUT_NAME = "pixels"
DEFAULT_OUTPUT = "outputs"
EMBEDDING_OUTPUT = "embedding"

WEIGHTED_OPS = ("conv", "depthwise", "dense")
_FUSABLE_OPS = (*WEIGHTED_OPS, "add", "mul", "average_pool")


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: str
    shape: Shape
    """Channels last, with a batch size of 1."""
    inputs: tuple[Any, ...] = ()
    """Tensors and float32 constants. A weighted operation has (x, kernel, bias), with output channels last."""
    options: dict[str, Any] = field(default_factory=dict)
    activation: str | None = None
    """relu or relu6."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Graph:
    input: Tensor
    outputs: Mapping[str, Tensor]
    """By name. An output may have any rank."""

    @functools.cached_property
    def nodes(self) -> list[Tensor]:
        """The tensors that the outputs depend on, without the input, in a deterministic topological order."""
        visited = {self.input: None}
        stack = list(self.outputs.values())[::-1]
        while stack:
            unvisited = (x for x in stack[-1].inputs if isinstance(x, Tensor) and x not in visited)
            if dependency := next(unvisited, None):
                stack.append(dependency)
            else:
                visited[stack.pop()] = None
        return list(visited)[1:]

    @property
    def weight_count(self) -> int:
        return sum(node.inputs[1].size for node in self.nodes if node.op in WEIGHTED_OPS)

    @property
    def mac_count(self) -> int:
        """The multiply-accumulate operations of convolutions and dense layers, for one image."""
        return sum(node.inputs[1].size * math.prod(node.shape[:-1]) for node in self.nodes if node.op in WEIGHTED_OPS)

    def compute_digest(self) -> str:
        """Return a hash of the operations and constants, which does not depend on layer names."""
        indices = {self.input: 0}
        digest = xxhash.xxh3_128(repr(self.input.shape).encode())
        for node in self.nodes:
            indices[node] = len(indices)
            inputs = [indices[x] if isinstance(x, Tensor) else x.shape for x in node.inputs]
            digest.update(repr((node.op, node.shape, node.options, node.activation, inputs)).encode())
            for x in node.inputs:
                if not isinstance(x, Tensor):
                    digest.update(np.ascontiguousarray(x).data)
        if len(self.outputs) > 1:  # a single output is always the last node
            digest.update(repr({name: indices[output] for name, output in self.outputs.items()}).encode())
        return digest.hexdigest()


def constant(value: Any) -> np.ndarray:
    return np.asarray(value, np.float32)


def unary(op: str, x: Tensor) -> Tensor:
    """`op` is relu, relu6, gelu, hard_silu, sigmoid, tanh, exp, rsqrt, square, or softmax over the last axis."""
    if op in ("relu", "relu6") and x.op in _FUSABLE_OPS and not x.activation:
        return Tensor(x.op, x.shape, x.inputs, x.options, op)
    return Tensor(op, x.shape, (x,))


def binary(op: str, x: Tensor, other: Any) -> Tensor:
    """`op` is add, sub, mul, minimum or maximum."""
    other = other if isinstance(other, Tensor) else constant(other)
    return Tensor(op, np.broadcast_shapes(x.shape, other.shape), (x, other))


def affine(x: Tensor, scale: Any, offset: Any) -> Tensor:
    """Return x * scale + offset. Both are scalars or per-channel vectors."""
    scale = constant(scale)
    offset = constant(offset)
    if (scale == 1).all() and not offset.any():
        return x
    if x.op in WEIGHTED_OPS and not x.activation:
        source, kernel, bias = x.inputs
        return Tensor(x.op, x.shape, (source, kernel * scale, bias * scale + offset), x.options)
    if x.op == "average_pool" and not x.activation:
        return Tensor(x.op, x.shape, (affine(x.inputs[0], scale, offset),), x.options)
    if not (scale == 1).all():
        x = binary("mul", x, scale)
    return binary("add", x, offset) if offset.any() else x


def dense(x: Tensor, kernel: np.ndarray, bias: Any, exact: bool) -> Tensor:
    """Apply a dense layer to the last axis. With `exact`, it is never quantized or run in reduced precision."""
    if x.op == "average_pool" and not x.activation and kernel.shape[1] < kernel.shape[0]:
        y = dense(x.inputs[0], kernel, bias, exact)  # the operations commute, and this leaves fewer channels to pool
        return Tensor(x.op, (*x.shape[:-1], y.shape[-1]), (y,), x.options)
    return Tensor(
        "dense", (*x.shape[:-1], kernel.shape[1]), (x, kernel, _broadcast_bias(bias, kernel)), {"exact": exact}
    )


def convolution(
    op: str, x: Tensor, kernel: np.ndarray, bias: Any, strides: Shape, padding: str, dilation: Shape, exact: bool
) -> Tensor:
    """`op` is conv, with a (height, width, in, out) kernel, or depthwise, with a (height, width, 1, out) kernel."""
    if x.shape[1:3] == (1, 1) and padding == "same" and dilation == (1, 1):  # only the center tap sees the input
        row, column = ((size - 1) // 2 for size in kernel.shape[:2])
        kernel = kernel[row : row + 1, column : column + 1]
        strides = (1, 1)
    if op == "conv" and kernel.shape[:2] == strides == (1, 1):
        return dense(x, kernel[0, 0], bias, exact)
    dilated_size = tuple((size - 1) * rate + 1 for size, rate in zip(kernel.shape, dilation))
    options = {"strides": strides, "padding": padding, "dilation": dilation, "exact": exact}
    shape = *_get_window_output_shape(x, dilated_size, strides, padding), kernel.shape[-1]
    return Tensor(op, shape, (x, kernel, _broadcast_bias(bias, kernel)), options)


def _broadcast_bias(bias: Any, kernel: np.ndarray) -> np.ndarray:
    return np.broadcast_to(constant(bias), kernel.shape[-1:])


def pool(op: str, x: Tensor, window: Shape, strides: Shape, padding: str) -> Tensor:
    """`op` is max_pool or average_pool. Both ignore the padding."""
    if x.shape[1:3] == (1, 1):
        return x
    shape = *_get_window_output_shape(x, window, strides, padding), x.shape[-1]
    return Tensor(op, shape, (x,), {"window": window, "strides": strides, "padding": padding})


def _get_window_output_shape(x: Tensor, window: Shape, strides: Shape, padding: str) -> Shape:
    """Return (1, height, width) of the output of a sliding window over `x`."""
    borders = (0, 0) if padding == "same" else (window[0] - 1, window[1] - 1)
    return 1, *(math.ceil((size - border) / stride) for size, border, stride in zip(x.shape[1:3], borders, strides))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return Tensor("matmul", (*a.shape[:-1], b.shape[-1]), (a, b))


def reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`op` is mean, sum or max. The reduced axes are kept, with a length of 1."""
    axes = sorted(axis % len(x.shape) for axis in axes)
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return x if shape == x.shape else Tensor(op, shape, (x,), {"axes": axes})


def reshape(x: Tensor, *shape: int) -> Tensor:
    """`shape` excludes the batch axis, and may contain one -1."""
    shape = 1, *(x.size // -math.prod(shape) if length == -1 else length for length in shape)
    x = x.inputs[0] if x.op == "reshape" else x
    return x if shape == x.shape else Tensor("reshape", shape, (x,))


def transpose(x: Tensor, *order: int) -> Tensor:
    """`order` excludes the batch axis, which is axis 0."""
    return Tensor("transpose", (1, *(x.shape[axis] for axis in order)), (x,), {"order": (0, *order)})


def pad(x: Tensor, margins: Sequence[Sequence[int]]) -> Tensor:
    """Pad with zeros. `margins` holds (before, after) for each axis between the batch and the channels."""
    margins = [(0, 0), *margins, (0, 0)]
    shape = tuple(length + sum(margin) for length, margin in zip(x.shape, margins, strict=True))
    return x if shape == x.shape else Tensor("pad", shape, (x,), {"margins": margins})


def slice_axis(x: Tensor, start: int, stop: int, axis: int = 1) -> Tensor:
    shape = *x.shape[:axis], stop - start, *x.shape[axis + 1 :]
    begin = tuple(start if index == axis else 0 for index in range(len(shape)))
    return x if shape == x.shape else Tensor("part", shape, (x,), {"corner": begin})


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    shape = list(tensors[0].shape)
    axis %= len(shape)
    shape[axis] = sum(x.shape[axis] for x in tensors)
    return Tensor("concatenate", tuple(shape), tuple(tensors), {"axis": axis})
