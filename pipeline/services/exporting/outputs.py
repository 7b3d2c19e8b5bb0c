"""The outputs of an export: the task's first, then a patch model's map, then `familiar` on request."""

from typing import Any

import numpy as np

from pipeline.graph.architecture import LayerSpec, get_embedding_layers, parse_architecture
from pipeline.graph.ir import DEFAULT_OUTPUT, Graph
from pipeline.graph.lowering import lower_layers
from pipeline.inference.ood import compute_ood_distances
from pipeline.inference.predictor import Predictor
from pipeline.models import layer_names
from pipeline.services.exporting.familiar_layers import (
    FAMILIAR_LAYER,
    FAMILIAR_THRESHOLD,
    build_familiar_layers,
    convert_distances,
)

MAP_OUTPUT = "map"
FAMILIAR_OUTPUT = "familiar"
OUTPUT_BY_LAYER = {layer_names.PATCH_MAP: MAP_OUTPUT, FAMILIAR_LAYER: FAMILIAR_OUTPUT}

_MAP_MEANING = (
    "A score for each cell of a (rows, columns) grid that covers the prepared image, positive at a defect. "
    "It is not averaged with the mirror image's."
)
_FAMILIAR_MEANING = (
    f"At least {FAMILIAR_THRESHOLD} if the image is like those that the model was trained on. "
    "It is not a probability, and is not averaged with the mirror image's."
)


def lower_export_graph(predictor: Predictor, familiar: bool = False) -> Graph:
    layers = parse_architecture(predictor.architecture, predictor.weights)
    outputs: dict[str, str | list[str]] = {DEFAULT_OUTPUT: [layers[-1].name]}
    outputs |= {OUTPUT_BY_LAYER[name]: name for name in _list_extra_output_layers(predictor, familiar)}
    return lower_layers(layers + _build_extra_layers(predictor, familiar), [layers[0].name], outputs)


def build_keras_export(predictor: Predictor, familiar: bool) -> Any:
    """Return a Keras model with the outputs of `lower_export_graph`, as a list if there are several."""
    import keras

    model = predictor.model
    output_layers = _list_extra_output_layers(predictor, familiar)
    if not output_layers:
        return model
    tensors = {layer.name: layer.output for layer in model.layers}
    for spec in _build_extra_layers(predictor, familiar):
        layer = getattr(keras.layers, spec.class_name)(name=spec.name, **spec.config)
        inputs = [tensors[name] for name in spec.inputs]
        tensors[spec.name] = layer(inputs if len(inputs) > 1 else inputs[0])
        layer.set_weights(spec.weights)
    return keras.Model(model.inputs[0], [*model.outputs, *(tensors[name] for name in output_layers)], name=model.name)


def compute_expected_outputs(predictor: Predictor, features: np.ndarray, familiar: bool) -> dict[str, np.ndarray]:
    """Return what an export must give, by output name, from the rows of `InferenceEngine.embed`."""
    embeddings, maps = predictor.engine.split_features(features)
    expected = {DEFAULT_OUTPUT: predictor.engine.compute_outputs(features)}
    if maps is not None:
        expected[MAP_OUTPUT] = maps
    if familiar:
        statistics = predictor.artifact.ood_statistics
        expected[FAMILIAR_OUTPUT] = convert_distances(statistics, compute_ood_distances(statistics, embeddings))
    return expected


def describe_export_outputs(predictor: Predictor, familiar: bool) -> list[dict[str, Any]]:
    """Return an entry for each output, in order. Shapes exclude the batch axis."""
    outputs = [{"name": DEFAULT_OUTPUT, "shape": [len(predictor.classes)], "meaning": "See `classes` and `rule`."}]
    if map_shape := predictor.engine.map_shape:
        outputs.append({"name": MAP_OUTPUT, "shape": list(map_shape), "meaning": _MAP_MEANING})
    if familiar:
        outputs.append({"name": FAMILIAR_OUTPUT, "shape": [1], "meaning": _FAMILIAR_MEANING})
    return outputs


def _list_extra_output_layers(predictor: Predictor, familiar: bool) -> list[str]:
    return [layer_names.PATCH_MAP] * predictor.has_maps + [FAMILIAR_LAYER] * familiar


def _build_extra_layers(predictor: Predictor, familiar: bool) -> list[LayerSpec]:
    if not familiar:
        return []
    (embedding_layer,) = get_embedding_layers(parse_architecture(predictor.architecture, {}))
    return build_familiar_layers(embedding_layer, predictor.artifact.ood_statistics)
