"""The initial weights of a new run."""

from pathlib import Path

import keras

from pipeline.common.errors import UserError, format_list
from pipeline.common.logging import logger
from pipeline.config import Config
from pipeline.models.hdf5 import Weights
from pipeline.models.keras.network import get_layer_weights, list_weighted_layers
from pipeline.models.keras.weights.keras_files import find_mismatch_by_name, match_keras_weights
from pipeline.models.layer_names import LOGITS, is_backbone_layer
from pipeline.models.pretrained import convert_safetensors, find_weights_file, is_safetensors_source


def initialize_weights(model: keras.Model, config: Config) -> Weights:
    """Return the weights of `model`, with the backbone's replaced as `model.weights` specifies."""
    return get_layer_weights(model.layers) | load_backbone_weights(model, config)


def load_backbone_weights(model: keras.Model, config: Config) -> Weights:
    """Return the backbone weights that `model.weights` specifies, downloading them if needed. Empty if random."""
    path = find_weights_file(config)
    if path is None:
        return {}
    if is_safetensors_source(path, config):
        return convert_safetensors(path, list_weighted_layers(model), config)
    return match_keras_weights(
        path, [layer for layer in model.layers if layer.weights and is_backbone_layer(layer.name)]
    )


def load_native_weights(
    model: keras.Model, classes: list[str], file: Path, weights: Weights, old_classes: list[str]
) -> Weights:
    """Return weights for `model` from the `weights` of a stagefit `file`, whose outputs are `old_classes`."""
    layers = [layer for layer in model.layers if layer.weights]
    model_layer_names = {layer.name for layer in layers}
    unexpected_names = [name for name in weights if name not in model_layer_names]
    mismatch = find_mismatch_by_name(layers, weights)
    if mismatch or unexpected_names:
        reason = mismatch or f"it has a layer {unexpected_names[0]!r}"
        raise UserError(f"{file} does not fit this model: {reason}.\nLeave the model's settings as the file has them.")
    if new_classes := sorted(set(classes) - set(old_classes)):
        logger.info(f"New classes, whose outputs are newly initialized: {format_list(new_classes, 10)}.")
    return _align_outputs(model, classes, weights, old_classes)


def load_external_weights(model: keras.Model, classes: list[str], file: Path) -> Weights:
    """Return weights for `model` from any Keras checkpoint, which has no class names."""
    weights = match_keras_weights(file, [layer for layer in model.layers if layer.weights])
    if LOGITS not in weights:
        logger.info(f"{file} has no head, so the head is newly initialized.")
        return get_layer_weights(model.layers) | weights
    _, bias = weights[LOGITS]
    if len(bias) != len(classes):
        logger.info(
            f"{file} has {len(bias)} outputs for {len(classes)} classes, so the last layer is newly initialized."
        )
        return _align_outputs(model, classes, weights, old_classes=[])
    logger.info(f"{file} holds no class names. Assuming that its outputs are in sorted order: {format_list(classes)}.")
    return _align_outputs(model, classes, weights, old_classes=classes)


def _align_outputs(model: keras.Model, classes: list[str], weights: Weights, old_classes: list[str]) -> Weights:
    """Return `weights` with outputs matched to `classes` by name. New classes keep the initial values of `model`."""
    initial_weights = get_layer_weights(model.layers)
    kernel, bias = initial_weights[LOGITS]
    old_kernel, old_bias = weights[LOGITS]
    old_indices = {name: index for index, name in enumerate(old_classes)}
    for index, name in enumerate(classes):
        if name in old_indices:
            kernel[:, index] = old_kernel[:, old_indices[name]]
            bias[index] = old_bias[old_indices[name]]
    return initial_weights | weights | {LOGITS: [kernel, bias]}
