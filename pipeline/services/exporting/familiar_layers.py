"""The out-of-distribution detector of `inference.ood`, as built-in Keras layers that every format can hold."""

from typing import Any

import numpy as np

from pipeline.graph.architecture import LayerSpec
from pipeline.inference.ood import OodStatistics

FAMILIAR_LAYER = "head_familiar"
FAMILIAR_THRESHOLD = 0.5
_SIGMOID_GAIN = 4


def build_familiar_layers(embedding_layer: str, statistics: OodStatistics) -> list[LayerSpec]:
    """Return layers whose last, `FAMILIAR_LAYER`, gives sigmoid(gain * (1 - distance / limit)), shape (batch, 1)."""
    layers: list[LayerSpec] = []

    def add_layer(class_name: str, inputs: list[str], weights: list[Any] | None = None, **config: Any) -> str:
        name = config.pop("name", f"{FAMILIAR_LAYER}_{len(layers)}")
        arrays = [np.asarray(array, np.float32) for array in weights or []]
        layers.append(LayerSpec(name, class_name, config, inputs, [], arrays))
        return name

    def add_dense(source: str, kernel: np.ndarray, bias: Any = 0, activation: str = "linear", **config: Any) -> str:
        units = kernel.shape[1]
        weights = [kernel, np.broadcast_to(bias, units)]
        return add_layer("Dense", [source], weights, units=units, activation=activation, **config)

    component_count, width = statistics["directions"].shape
    centers = statistics["centres"]
    normalized = add_layer("UnitNormalization", [embedding_layer], axis=-1)
    centered = add_layer("Rescaling", [normalized], scale=1.0, offset=(-statistics["mean"]).tolist())
    coordinates = add_dense(centered, statistics["directions"].T)
    whitened = add_dense(coordinates, statistics["whitening"])
    vectors = add_layer("Concatenate", [centered, coordinates, whitened], axis=-1)
    squares = add_layer("Multiply", [vectors, vectors])
    # min |w - c|^2 over the centers c is |w|^2 - max(2 w.c - |c|^2).
    similarities = add_dense(whitened, 2 * centers.T, -np.square(centers).sum(1))
    column = add_layer("Reshape", [similarities], target_shape=(len(centers), 1))
    nearest = add_layer("GlobalMaxPooling1D", [column], keepdims=False)
    terms = add_layer("Concatenate", [squares, nearest], axis=-1)
    precision = 1 / float(statistics["rest_variance"])
    coefficients = np.repeat([precision, -precision, 1, -1], [width, component_count, component_count, 1])
    kernel = -_SIGMOID_GAIN / _get_limit(statistics) * coefficients[:, None]
    add_dense(terms, kernel, _SIGMOID_GAIN, "sigmoid", name=FAMILIAR_LAYER)
    return layers


def convert_distances(statistics: OodStatistics, distances: np.ndarray) -> np.ndarray:
    """Return what `FAMILIAR_LAYER` must give for the result of `compute_ood_distances`."""
    logits = _SIGMOID_GAIN * (1 - distances[:, None] / _get_limit(statistics))
    return (1 + np.tanh(logits / 2)) / 2


def _get_limit(statistics: OodStatistics) -> float:
    return max(float(statistics["limit"]), 1e-12)
