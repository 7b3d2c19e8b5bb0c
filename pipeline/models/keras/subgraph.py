"""Splitting a flat model at any layer, using only its graph.

An index refers to `model.layers`, which is in topological order. The boundary tensors at an index are those that are
produced before it and consumed at or after it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras

from pipeline.common.errors import UserError, suggest_closest
from pipeline.config import Config
from pipeline.models.layer_names import is_backbone_layer
from pipeline.models.registry import get_backbone_name, get_train_from

LayerCaller = Callable[[keras.Layer, list[Any]], Any]

_BACKBONE_START = 2  # after the input and the normalization
_MERGE_LAYERS = (keras.layers.Add, keras.layers.Subtract, keras.layers.Multiply, keras.layers.Concatenate)


def get_split_index(model: keras.Model, config: Config, stage: int) -> int:
    """Return the index of the first layer that `stage` trains. It is 1, after the input, if nothing is frozen."""
    layers = model.layers
    index = _locate_train_from(model, config, stage)
    if not any(layer.weights for layer in layers[:index]):
        return 1
    while not layers[index].weights and not isinstance(layers[index], keras.layers.Dropout):
        index += 1  # a deterministic layer without weights belongs to the frozen part
    return index


def _locate_train_from(model: keras.Model, config: Config, stage: int) -> int:
    train_from = get_train_from(config, stage)
    names = [layer.name for layer in model.layers if is_backbone_layer(layer.name)]
    subject = f"stage{stage}.train_from is {train_from!r}, but {get_backbone_name(config)}"
    if isinstance(train_from, int):
        layer_count = len(names) + 1  # the index refers to the standalone backbone, which has an input layer too
        if not -layer_count <= train_from <= layer_count:
            raise UserError(
                f"{subject} has {layer_count} layers. Give a smaller index, a layer's name, head, all or auto."
            )
        backbone_index = train_from if train_from >= 0 else layer_count + train_from
        return backbone_index + 1
    if train_from == "all":
        return 1
    if train_from == "head":
        return _BACKBONE_START + len(names)
    if train_from in names:
        return _BACKBONE_START + names.index(train_from)
    for index, name in enumerate(names):
        if name.startswith(f"{train_from}_"):
            return _BACKBONE_START + index
    prefixes = [name.partition("_")[0] for name in names]
    raise UserError(f"{subject} has no such layer. {suggest_closest(train_from, ['head', 'all', *prefixes, *names])}")


def get_index_after(model: keras.Model, name: str) -> int:
    return [layer.name for layer in model.layers].index(name) + 1


def call_layer(layer: keras.Layer, inputs: list[Any]) -> Any:
    return layer(inputs) if isinstance(layer, _MERGE_LAYERS) else layer(*inputs)


def get_active_kernel_slices(layer: keras.Layer) -> tuple[slice, slice] | None:
    """Return the kernel's center for a padded convolution on a 1x1 map, which uses no other part. Otherwise None."""
    if type(layer) is keras.layers.Conv2D and layer.input.shape[1:3] == (1, 1) and layer.padding == "same":
        row, column = ((size - 1) // 2 for size in layer.kernel_size)
        return slice(row, row + 1), slice(column, column + 1)
    return None


@dataclass(frozen=True)
class Subgraph:
    """The layers `model.layers[start:stop]`, as a function between boundary tensors."""

    model: keras.Model
    start: int
    stop: int

    @property
    def layers(self) -> list[keras.Layer]:
        return self.model.layers[self.start : self.stop]

    @property
    def inputs(self) -> list[Any]:
        return self._get_boundary_tensors(self.start)

    @property
    def outputs(self) -> list[Any]:
        return self._get_boundary_tensors(self.stop)

    def _get_boundary_tensors(self, index: int) -> list[Any]:
        layers = self.model.layers
        consumed_ids = {id(tensor) for layer in layers[index:] for tensor in keras.tree.flatten(layer.input)}
        consumed_ids.add(id(layers[-1].output))
        return [layer.output for layer in layers[:index] if id(layer.output) in consumed_ids]

    def run(self, inputs: list[Any], call: LayerCaller = call_layer) -> list[Any]:
        """Return the values of `self.outputs` for values of `self.inputs`. `call` applies each layer."""
        values = {id(tensor): value for tensor, value in zip(self.inputs, inputs, strict=True)}
        for layer in self.layers:
            layer_inputs = [values[id(tensor)] for tensor in keras.tree.flatten(layer.input)]
            values[id(layer.output)] = call(layer, layer_inputs)
        return [values[id(tensor)] for tensor in self.outputs]

    def count_macs(self) -> int:
        """Return the approximate number of multiply-accumulate operations for one image."""
        return sum(layer.count_params() * math.prod(layer.output.shape[1:-1]) for layer in self.layers)
