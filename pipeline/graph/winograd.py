"""Convolutions with fewer multiplications, by Winograd's minimal filtering along one axis (Lavin and Gray, 2016).

A tile of m outputs of a filter with r taps is a product of polynomials, so it can be computed from their values at
m + r - 1 points, where direct convolution takes m * r products. XNNPACK has no such kernel, so it is composed of
kernels that XNNPACK has. Results differ from direct convolution only by rounding.
"""

import dataclasses
import functools
import math

import numpy as np

from pipeline.graph import ir
from pipeline.graph.ir import Graph, Tensor

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would amplify rounding errors
_TRANSFORM_COST = 40  # of transforming one input or output value, in multiplications
_MIN_SPEEDUP = 1.15
_MIN_TILE_COUNT = 12  # per batch; with fewer, loading the larger kernels takes longer than the arithmetic saved


def apply_winograd(graph: Graph, batch_size: int) -> Graph:
    """Return `graph` with each convolution replaced whose estimated cost falls.

    Only one axis is transformed: transforming both gains little and is slow to set up.
    """
    replacements = {graph.input: graph.input}
    for node in graph.nodes:
        inputs = tuple(replacements[x] if isinstance(x, Tensor) else x for x in node.inputs)
        replacement = dataclasses.replace(node, inputs=inputs)
        if transform := _select_transform(node, batch_size):
            replacement = _transform_convolution(replacement, *transform)
        replacements[node] = replacement
    return Graph(graph.input, {name: replacements[output] for name, output in graph.outputs.items()})


def _select_transform(node: Tensor, batch_size: int) -> tuple[int, int] | None:
    """Return the cheapest (axis, point count), or None unless it beats direct convolution by `_MIN_SPEEDUP`."""
    if node.op != "conv" or not node.options["strides"] == node.options["dilation"] == (1, 1):
        return None
    kernel = node.inputs[1]
    costs = {}
    for axis in (1, 2):
        tap_count = kernel.shape[axis - 1]
        other_length = node.shape[3 - axis]
        point_cost = kernel.size / tap_count + _TRANSFORM_COST * sum(kernel.shape[2:]) / 2
        for point_count in range(tap_count + 1 + (tap_count + 1) % 2, len(_POINTS) + 2, 2):
            tile_count = math.ceil(node.shape[axis] / (point_count - tap_count + 1)) * other_length
            if tap_count > 1 and tile_count * batch_size >= _MIN_TILE_COUNT:
                costs[axis, point_count] = tile_count * point_count * point_cost
    best = min(costs, key=costs.__getitem__, default=None)
    direct_cost = kernel.size * math.prod(node.shape[1:3])
    return best if best and costs[best] * _MIN_SPEEDUP < direct_cost else None


def _build_vandermonde(point_count: int, coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the points. Its value at infinity is its last coefficient."""
    finite_rows = np.vander(_POINTS[: point_count - 1], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _transform_convolution(node: Tensor, axis: int, point_count: int) -> Tensor:
    x, kernel, bias = node.inputs
    padding = node.options["padding"]
    tap_count = kernel.shape[axis - 1]
    length = node.shape[axis]
    tile_size = point_count - tap_count + 1
    tile_count = math.ceil(length / tile_size)

    def order_axes(on_axis: object, on_other_axis: object) -> tuple:
        return (on_axis, on_other_axis) if axis == 1 else (on_other_axis, on_axis)

    pad_before = (tap_count - 1) // 2 if padding == "same" else 0
    pad_after = tile_count * tile_size + tap_count - 1 - pad_before - x.shape[axis]
    x = ir.pad(x, order_axes((pad_before, pad_after), (0, 0)))
    input_transform = ir.constant(np.linalg.inv(_build_vandermonde(point_count, point_count)).T.round(12))
    kernel_transform = ir.constant(_build_vandermonde(point_count, tap_count))
    # einsum avoids BLAS, whose rounding may depend on its thread count.
    point_kernels = np.einsum("pt,t...->p...", kernel_transform, np.moveaxis(kernel, axis - 1, 0))
    window = order_axes(point_count, 1)
    products = []
    for point_index, (weights, point_kernel) in enumerate(zip(input_transform, point_kernels)):
        weights = np.broadcast_to(weights.reshape(*window, 1, 1), (*window, 1, x.shape[-1]))
        y = ir.convolution("depthwise", x, weights, 0, order_axes(tile_size, 1), "valid", (1, 1), exact=True)
        point_bias = bias if point_index == 1 else 0  # every output includes the product at point 1 exactly once
        point_kernel = np.expand_dims(point_kernel, axis - 1)
        products.append(ir.convolution("conv", y, point_kernel, point_bias, (1, 1), padding, (1, 1), exact=True))
    outputs = _interpolate_outputs(products, tile_size)
    if node.activation:
        outputs = [ir.unary(node.activation, y) for y in outputs]
    padded_size = order_axes(tile_count * tile_size, node.shape[3 - axis])
    padded_output = ir.reshape(ir.concatenate(outputs, axis + 1), *padded_size, node.shape[3])
    return ir.slice_axis(padded_output, 0, length, axis)


def _interpolate_outputs(products: list[Tensor], tile_size: int) -> list[Tensor]:
    """Output j is the sum of point ** j * product. Opposite points share their sum and their difference."""
    zero, *middle, infinity = products
    pairs = [(ir.binary("add", a, b), ir.binary("sub", a, b)) for a, b in zip(middle[::2], middle[1::2])]
    outputs = []
    for power in range(tile_size):
        terms = [ir.affine(pair[power % 2], point**power, 0) for pair, point in zip(pairs, _POINTS[1::2])]
        if power == 0:
            terms.append(zero)
        if power == tile_size - 1:
            terms.append(infinity)
        outputs.append(functools.reduce(functools.partial(ir.binary, "add"), terms))
    return outputs
