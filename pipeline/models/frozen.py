"""Models as architecture JSON and arrays, for training methods that take no gradient through the backbone.

Keras is imported only for what needs it: InceptionV3's definition, random weights, and weights in a Keras file.
"""

import numpy as np

from pipeline.config import Config
from pipeline.models import layer_names, symbolic
from pipeline.models.definition import build_layers
from pipeline.models.hdf5 import Weights
from pipeline.models.pretrained import convert_safetensors, find_weights_file, is_safetensors_source
from pipeline.models.registry import get_backbone
from pipeline.models.symbolic import WeightedLayer, describe_model
from pipeline.tasks import Task


def describe_architecture(config: Config, task: Task) -> tuple[str, list[WeightedLayer]]:
    """Return the model's architecture JSON, and its weighted layers in the order in which a file must store them."""
    if get_backbone(config).needs_keras:
        from pipeline.models.keras.network import build_model, list_weighted_layers, serialize_architecture

        model = build_model(config, task)
        return serialize_architecture(model), list_weighted_layers(model)
    _, output = build_layers(symbolic, config, task)
    return describe_model(output, layer_names.MODEL)


def build_frozen_model(config: Config, task: Task, weights: Weights | None = None) -> tuple[str, Weights]:
    """Return the architecture JSON and weights: the backbone of `weights` or `model.weights`, and an unfitted head."""
    if weights is not None:
        architecture, weighted_layers = describe_architecture(config, task)
        return architecture, _add_unfitted_head(weights, weighted_layers)
    path = find_weights_file(config)
    if path is None or not is_safetensors_source(path, config) or get_backbone(config).needs_keras:
        from pipeline.models.keras.network import build_model, serialize_architecture
        from pipeline.models.keras.weights.initialization import initialize_weights

        model = build_model(config, task)
        return serialize_architecture(model), initialize_weights(model, config)
    architecture, weighted_layers = describe_architecture(config, task)
    return architecture, _add_unfitted_head(convert_safetensors(path, weighted_layers, config), weighted_layers)


def _add_unfitted_head(weights: Weights, weighted_layers: list[WeightedLayer]) -> Weights:
    """Return the backbone layers of `weights`, and a head of constant weights that gives every class equal logits."""
    return {
        layer.name: weights[layer.name]
        if layer_names.is_backbone_layer(layer.name)
        else _create_constant_weights(layer)
        for layer in weighted_layers
    }


def _create_constant_weights(layer: WeightedLayer) -> list[np.ndarray]:
    value = 1 if layer.name == layer_names.STANDARDIZE else 0  # a variance must be positive
    return [np.full(shape, value, np.float32) for shape in layer.weight_shapes]
