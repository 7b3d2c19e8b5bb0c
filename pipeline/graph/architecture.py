"""A saved model's layers, read from its architecture JSON without Keras."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights


@dataclass(frozen=True)
class LayerSpec:
    name: str
    class_name: str
    config: dict[str, Any]
    inputs: list[str]
    """The names of the layers whose outputs it takes."""
    input_shapes: list[tuple[int, ...]]
    """Without the batch axis."""
    weights: list[np.ndarray]


def parse_architecture(architecture: str, weights: Weights) -> list[LayerSpec]:
    """Return the layers in topological order. `weights` may omit the layers that will not be run."""
    layers = []
    for layer in json.loads(architecture)["config"]["layers"]:
        name = layer["config"]["name"]
        tensors = list(_iterate_tensor_configs(layer["inbound_nodes"]))
        inputs = [tensor["keras_history"][0] for tensor in tensors]
        shapes = [tuple(tensor["shape"][1:]) for tensor in tensors]
        layers.append(LayerSpec(name, layer["class_name"], layer["config"], inputs, shapes, weights.get(name, [])))
    return layers


def _iterate_tensor_configs(arguments: Any) -> Iterator[dict[str, Any]]:
    if isinstance(arguments, dict) and arguments.get("class_name") == "__keras_tensor__":
        yield arguments["config"]
    elif isinstance(arguments, dict):
        yield from _iterate_tensor_configs(list(arguments.values()))
    elif isinstance(arguments, list):
        for argument in arguments:
            yield from _iterate_tensor_configs(argument)


def get_output_shapes(layers: list[LayerSpec]) -> dict[str, tuple[int, ...]]:
    """Return the output shape, without the batch axis, of every layer but the last."""
    return {name: shape for layer in layers for name, shape in zip(layer.inputs, layer.input_shapes)}


def find_required_layers(layers: list[LayerSpec], inputs: list[str], outputs: list[str]) -> list[LayerSpec]:
    """Return the layers that compute the layers named in `outputs` from those named in `inputs`."""
    required_names = set(outputs)
    required_layers = []
    for layer in reversed(layers):
        if layer.name in required_names and layer.name not in inputs:
            required_names.update(layer.inputs)
            required_layers.append(layer)
    return required_layers[::-1]


def get_boundary_layers(layers: list[LayerSpec], split_index: int) -> list[str]:
    """Return the names of the layers before `split_index` whose outputs are used from that index on."""
    used_names = {name for layer in layers[split_index:] for name in layer.inputs} | {layers[-1].name}
    return [layer.name for layer in layers[:split_index] if layer.name in used_names]


def get_embedding_layers(layers: list[LayerSpec]) -> list[str]:
    """Return the boundary between the pooled backbone and the head."""
    return next(layer.inputs for layer in layers if layer.name == layer_names.POOL_DROPOUT)


def get_head_input_layers(layers: list[LayerSpec]) -> list[str]:
    """Return the embedding's layers, followed by a patch head's flat map and its summary if the model has one."""
    has_map = any(layer.name == layer_names.PATCH_MAP for layer in layers)
    patch_layers = [layer_names.PATCH_SCORES, layer_names.PATCH_SUMMARY] if has_map else []
    return get_embedding_layers(layers) + patch_layers
