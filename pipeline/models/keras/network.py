"""Building, serializing and loading the model in Keras."""

import json
from collections.abc import Iterable

import keras
from keras.src.legacy.saving import json_utils, saving_options, saving_utils
from keras.src.saving import serialization_lib

from pipeline.common.errors import UserError
from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.definition import build_layers
from pipeline.models.hdf5 import Weights
from pipeline.models.symbolic import WeightedLayer
from pipeline.tasks import Task

_ALLOWED_LAYER_CLASSES = {
    "InputLayer", "Rescaling", "GroupNormalization", "BatchNormalization", "LayerNormalization", "UnitNormalization",
    "Conv2D", "DepthwiseConv2D", "Dense", "EinsumDense", "MultiHeadAttention", "Activation", "ReLU", "Softmax",
    "Dropout", "Add", "Subtract", "Multiply", "Concatenate", "Reshape", "Permute", "Flatten", "Cropping1D",
    "ZeroPadding1D", "ZeroPadding2D", "MaxPooling2D", "AveragePooling2D", "GlobalMaxPooling1D", "GlobalMaxPooling2D",
    "GlobalAveragePooling1D", "GlobalAveragePooling2D",
}  # fmt: skip


def build_model(config: Config, task: Task) -> keras.Model:
    """Return a model with random weights. Its input is float32 RGB from 0 to 255, (batch, height, width, 3).

    It seeds the global random generators with `config.seed`. Blocks after the last tap are not built.
    """
    keras.utils.set_random_seed(config.seed)
    model = keras.Model(*build_layers(keras.layers, config, task), name=layer_names.MODEL)
    for layer in model.layers:
        if layer.name == layer_names.HIDDEN and config.model.centre_hidden:
            kernel, bias = layer.get_weights()
            layer.set_weights([kernel - kernel.mean(0), bias])
    return model


def list_weighted_layers(model: keras.Model) -> list[WeightedLayer]:
    return [
        WeightedLayer(layer.name, type(layer).__name__, [tuple(variable.shape) for variable in layer.weights])
        for layer in model.layers
        if layer.weights
    ]


def serialize_architecture(model: keras.Model) -> str:
    """Return the JSON from which Keras's `.hdf5` loader builds `model`."""
    with saving_options.keras_option_scope(use_legacy_config=True):
        model_config = saving_utils.model_metadata(model, include_optimizer=False)["model_config"]
        return json.dumps(model_config, default=json_utils.get_json_type)


def get_layer_weights(model_layers: Iterable[keras.Layer]) -> Weights:
    """Return copies of the weights of the layers that have any."""
    return {layer.name: layer.get_weights() for layer in model_layers if layer.weights}


def assign_weights(model: keras.Model, weights: Weights) -> None:
    """Set the weights of the layers that `weights` names, and leave the others unchanged."""
    for layer in model.layers:
        if layer.name in weights:
            layer.set_weights(weights[layer.name])


def deserialize_model(architecture: str, weights: Weights) -> keras.Model:
    """Build a stored model as Keras's loader does. Only built-in layers are allowed, so the file cannot run code."""
    model_config = json_utils.decode(architecture)
    for layer in model_config["config"]["layers"]:
        if layer["class_name"] not in _ALLOWED_LAYER_CLASSES:
            raise UserError(
                f"The model has a {layer['class_name']} layer, which stagefit never writes, so it is refused."
            )
        # The weights are overwritten below, and zeros are faster to create than random values.
        layer["config"] |= {key: "zeros" for key in layer["config"] if key.endswith("_initializer")}
    with saving_options.keras_option_scope(use_legacy_config=True), serialization_lib.SafeModeScope(True):
        model = saving_utils.model_from_config(model_config | {"class_name": "Functional"})
    assign_weights(model, weights)
    return model
