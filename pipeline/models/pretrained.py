"""The backbone's pretrained weights, from Hugging Face or a local file."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from pipeline.common.errors import UserError
from pipeline.config import Config
from pipeline.models.definition import import_backbone_module
from pipeline.models.download import HUB_FILE_NAME, download_weights
from pipeline.models.hdf5 import Weights
from pipeline.models.layer_names import is_backbone_layer
from pipeline.models.registry import get_backbone, get_backbone_name
from pipeline.models.symbolic import WeightedLayer

KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")


def find_weights_file(config: Config) -> Path | None:
    """Return the file that `model.weights` specifies, downloading it if needed, or None for random weights."""
    source = config.model.weights
    hub_source = get_backbone(config).hub_source
    if source.lower() == "random":
        return None
    if source.lower() == "pretrained":
        return download_weights(*hub_source) if hub_source else None
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"model.weights is {source!r}, but there is no such file. Give a file, pretrained or random.")
    return path


def is_safetensors_source(path: Path, config: Config) -> bool:
    """Return whether `path` is read as PyTorch tensors. Any other file is read as a Keras file."""
    return get_backbone(config).hub_source is not None and path.suffix.lower() not in KERAS_SUFFIXES


def convert_safetensors(path: Path, layers: list[WeightedLayer], config: Config) -> Weights:
    """Return float32 weights in Keras's layout for those of `layers` that belong to the backbone."""
    convert_weights = import_backbone_module(config).convert_weights
    weights = {}
    try:
        tensors = load_file(path)
        for layer in layers:
            if is_backbone_layer(layer.name):
                arrays = convert_weights(layer, tensors, config.data.shape)
                if [array.shape for array in arrays] != layer.weight_shapes:
                    raise ValueError(f"the shapes for {layer.name} differ")
                weights[layer.name] = [np.ascontiguousarray(array, np.float32) for array in arrays]
    except (SafetensorError, KeyError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        repository, _ = get_backbone(config).hub_source or ("", "")
        raise UserError(
            f"{path} is not weights for {get_backbone_name(config)}: {cause}. Use {repository}'s {HUB_FILE_NAME}."
        ) from None
    return weights
