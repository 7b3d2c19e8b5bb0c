"""Grad-CAM (Selvaraju et al., 2017) and activation maps, for any backbone and task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from pipeline.inference.predictor import Predictor
from pipeline.models import layer_names
from pipeline.tasks import Prediction

_MAX_CHANNEL_COUNT = 16


@dataclass(frozen=True)
class GradCamResult:
    pixels: np.ndarray
    """The model's input."""
    output_name: str
    """The first class of the prediction, or the regression target."""
    heatmap: np.ndarray
    """(rows, columns) over `pixels`, in [0, 1]: what raises that output."""
    activations: dict[str, np.ndarray]
    """By layer name, its channels with the highest variance, as (channels, rows, columns)."""


class GradCam:
    """Creating one imports TensorFlow."""

    def __init__(self, predictor: Predictor) -> None:
        from pipeline.models.keras.feature_maps import get_feature_map_names

        self._classes = predictor.classes
        names = get_feature_map_names(predictor.model, predictor.artifact.metadata.config)
        self._early_layer, self._late_layer, self._tap_layers = names
        self._trace = _create_trace_function(predictor.model, [self._early_layer, self._late_layer, *self._tap_layers])

    def explain(self, pixels: np.ndarray, prediction: Prediction) -> GradCamResult:
        output_index = self._classes.index(prediction.top[0].label) if prediction.top else 0
        feature_maps, gradients = (
            {name: _reshape_to_grid(tensor.numpy()[0], pixels.shape) for name, tensor in tensors.items()}
            for tensors in self._trace(pixels[None].astype(np.float32), np.array(output_index))
        )
        layers = (self._early_layer, self._late_layer)
        return GradCamResult(
            pixels=pixels,
            output_name=self._classes[output_index],
            heatmap=_compute_heatmap(feature_maps, gradients, self._late_layer, self._tap_layers),
            activations={name: _select_top_channels(feature_maps[name]) for name in layers},
        )


def _create_trace_function(model: Any, names: list[str]) -> Callable[[np.ndarray, np.ndarray], Any]:
    """Return a function of (pixels, output index) to the named layers' outputs and that logit's gradients.

    The first layer in `names` gets no gradient.
    """
    import tensorflow as tf

    from pipeline.models.keras.subgraph import Subgraph, call_layer

    @tf.function(autograph=False)
    def trace_model(pixels: tf.Tensor, output_index: tf.Tensor) -> list[dict[str, tf.Tensor]]:
        outputs = {}

        def record_output(layer: Any, inputs: list[tf.Tensor]) -> tf.Tensor:
            outputs[layer.name] = call_layer(layer, inputs)
            return outputs[layer.name]

        Subgraph(model, 1, len(model.layers)).run([pixels], record_output)
        logit = tf.gather(outputs[layer_names.LOGITS], output_index, axis=1)
        gradients = tf.gradients(logit, [outputs[name] for name in names[1:]])
        return [{name: outputs[name] for name in names}, dict(zip(names[1:], gradients))]

    return trace_model


def _reshape_to_grid(values: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Return (rows, columns, channels), from that shape or from square patch tokens after an optional class token."""
    if values.ndim == 3:
        return values
    height, width, _ = image_shape
    divisors = (size for size in range(math.gcd(height, width), 0, -1) if not height % size and not width % size)
    patch_size = next(size for size in divisors if len(values) - (height // size) * (width // size) in (0, 1))
    row_count = height // patch_size
    column_count = width // patch_size
    return values[-row_count * column_count :].reshape(row_count, column_count, -1)


def _compute_heatmap(
    feature_maps: dict[str, np.ndarray], gradients: dict[str, np.ndarray], late_layer: str, tap_layers: list[str]
) -> np.ndarray:
    """Sum the layers' contributions on the finest grid, preserving each one's total, and scale to [0, 1]."""
    # A tap measures spatial variation, so each position needs its own gradient, as in HiResCAM.
    contributions = [
        ((feature_maps[name] - feature_maps[name].mean((0, 1))) * gradients[name]).sum(2) for name in tap_layers
    ]
    if late_layer not in tap_layers:
        contributions.append(feature_maps[late_layer] @ gradients[late_layer].mean((0, 1)))
    finest = max(contributions, key=np.size)
    resized = [cv2.resize(grid, finest.shape[::-1]) * grid.size / finest.size for grid in contributions]
    heatmap = np.maximum(np.sum(resized, 0), 0)
    return heatmap / (heatmap.max() or 1)


def _select_top_channels(feature_map: np.ndarray) -> np.ndarray:
    channel_indices = np.argsort(-feature_map.std((0, 1)), kind="stable")[:_MAX_CHANNEL_COUNT]
    return feature_map.transpose(2, 0, 1)[channel_indices]
