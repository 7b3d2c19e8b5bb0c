"""Randomly initialized models for tests of lowering and feature extraction."""

import numpy as np
import tiny

from pipeline.config.loading import build_config
from pipeline.models.keras.network import build_model, get_layer_weights


def perturb_weights(model):
    """Move biases off 0 and scales off 1, where incorrect folding would not show, and return the weights."""
    rng = np.random.default_rng(0)
    for variable in model.weights:
        if variable.name == "moving_variance":
            variable.assign(variable.numpy() * rng.uniform(1, 1.5, variable.shape) + np.mean(variable) / 2)
        elif len(variable.shape) == 1 or variable.name == "bias":
            variable.assign(variable.numpy() + rng.uniform(-0.1, 0.1, variable.shape))
    return get_layer_weights(model.layers)


def build_random_model(name, size, **overrides):
    config = build_config({"model.backbone": name, "model.weights": "random", "data.size": size} | overrides)
    return config, build_model(config, tiny.TASK)
