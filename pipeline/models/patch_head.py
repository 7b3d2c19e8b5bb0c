"""The layers that score each patch and pool the scores: a memory bank, or a trained patch scorer.

Both pool by attention, with weights softmax(scores), which is a smooth form of the mean of the highest scores.
"""

import math
from typing import Any

from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.registry import get_backbone

_MIN_BANK_SIZE = 2
"""The size of a bank that has not been fitted."""


def build_patch_summary(layers: Any, feature_maps: list[Any], config: Config) -> Any:
    """Return (batch, features), whose last feature is the image's score."""
    patches, grid_shape = _build_patch_features(layers, feature_maps, config)
    patch_count = math.prod(grid_shape)
    if config.task == "anomaly":
        bank_size = _MIN_BANK_SIZE if config.model.centres == "auto" else config.model.centres
        scorer_inputs = _build_nearest_similarity(layers, patches, bank_size)
    else:
        distances = _build_mahalanobis_distance(layers, patches)
        scorer_inputs = layers.Concatenate(name="head_patch_scorer_inputs")([patches, distances])
    scores = layers.Dense(1, name=layer_names.PATCH_SCORER)(scorer_inputs)
    patch_map = layers.Reshape(grid_shape, name=layer_names.PATCH_MAP)(scores)
    flat_scores = layers.Flatten(name=layer_names.PATCH_SCORES)(patch_map)
    attention = layers.Softmax(name="head_patch_attention")(flat_scores)
    attention = layers.Reshape((patch_count, 1), name="head_patch_attention_column")(attention)
    values = layers.Reshape((patch_count, 1), name="head_patch_score_column")(flat_scores)
    if config.task != "anomaly":
        values = layers.Concatenate(name="head_patch_values")([patches, values])
    weighted_values = layers.Multiply(name="head_patch_weighted")([values, attention])
    mean = layers.GlobalAveragePooling1D(name="head_patch_mean")(weighted_values)
    return layers.Rescaling(float(patch_count), 0.0, name=layer_names.PATCH_SUMMARY)(mean)


def _build_patch_features(layers: Any, feature_maps: list[Any], config: Config) -> tuple[Any, tuple[int, int]]:
    """Return (batch, patches, channels) and the grid's shape: a transformer's last two taps, or a CNN's last."""
    patch_size = get_backbone(config).patch_size
    if patch_size:
        height, width = config.data.shape
        grid_shape = height // patch_size, width // patch_size
    else:
        grid_shape = feature_maps[-1].shape[1:3]
    if patch_size and len(feature_maps) > 1:
        return layers.Concatenate(name=layer_names.PATCH_FEATURES)(feature_maps[-2:]), grid_shape
    shape = math.prod(grid_shape), feature_maps[-1].shape[-1]
    return layers.Reshape(shape, name=layer_names.PATCH_FEATURES)(feature_maps[-1]), grid_shape


def _build_nearest_similarity(layers: Any, patches: Any, bank_size: int) -> Any:
    """Return (batch, patches, 1): the cosine between each patch and the nearest patch of the bank."""
    x = layers.UnitNormalization(name="head_patch_unit")(patches)
    x = layers.Dense(bank_size, use_bias=False, name=layer_names.PATCH_BANK)(x)
    x = layers.Permute((2, 1), name="head_patch_by_bank")(x)
    x = layers.GlobalMaxPooling1D(name="head_patch_nearest")(x)
    return layers.Reshape((patches.shape[1], 1), name="head_patch_nearest_column")(x)


def _build_mahalanobis_distance(layers: Any, patches: Any) -> Any:
    """Return (batch, patches, 1). No built-in layer takes a square root, so the norm of x is x . (x / |x|)."""
    whitened = layers.Dense(patches.shape[-1], name=layer_names.PATCH_WHITENING)(patches)
    directions = layers.UnitNormalization(name="head_patch_unit")(whitened)
    terms = layers.Multiply(name="head_patch_norm_terms")([whitened, directions])
    return layers.Dense(1, name=layer_names.PATCH_DISTANCE)(terms)
