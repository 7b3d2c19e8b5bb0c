"""Seeded weights and images, shared by the tests and by the script that records the reference outputs."""

import math
import zlib

import numpy as np

SHAPE = (84, 112)


def generate_tensor(name, shape):
    """Return weights whose scale preserves the signal at any depth. No bias is 0 and no scale is 1."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - np.float32(0.5)
    if len(shape) > 1 and name.endswith("weight"):
        return noise * np.float32(math.sqrt(18 / math.prod(shape[1:])))
    return 1 + noise if name.endswith(("weight", "running_var", "lambda1")) else noise / 4


def generate_pixels():
    return np.random.default_rng(0).integers(0, 256, (2, *SHAPE, 3), np.uint8)


def summarize_features(features):
    """Return a few random projections, to which every feature contributes."""
    return features @ np.random.default_rng(1).standard_normal((features.shape[1], 8))
