"""Editing a serialized architecture without loading Keras."""

import json
from typing import Any

from pipeline.models import layer_names


def index_layers(model_config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the layer entries of a parsed architecture, by name. They are not copies."""
    return {layer["config"]["name"]: layer for layer in model_config["config"]["layers"]}


def set_output_scale(architecture: str, scale: float, offset: float) -> str:
    """Return `architecture` with the affine map that calibrates logits, or converts them to a target's units."""
    model_config = json.loads(architecture)
    index_layers(model_config)[layer_names.TEMPERATURE]["config"].update(scale=scale, offset=offset)
    return json.dumps(model_config)
