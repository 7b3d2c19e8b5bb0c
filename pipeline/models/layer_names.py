"""The names of the layers that stagefit adds around a backbone. Model files store them, so they never change."""

import re

MODEL = "stagefit"
INPUT = "pixels"
NORMALIZATION = "normalize"
OUTPUT = "probabilities"

HEAD_PREFIX = "head_"
"""Every layer between the backbone and `OUTPUT` has this prefix."""
TAP_PREFIX = "head_tap"
JOINED = "head_joined"
POOL_DROPOUT = "head_pool_dropout"
"""The first layer of the head. Its input is the embedding."""
HIDDEN = "head_hidden"
STANDARDIZE = "head_standardize"
UNIT_NORM = "head_unit"
KERNEL = "head_kernel"
DROPOUT = "head_dropout"
LOGITS = "head_logits"
TEMPERATURE = "head_temperature"
RANGE_FRACTION = "head_share_of_range"
CLIP = "head_clip"

PATCH_FEATURES = "head_patch_features"
"""(patches, channels), in row-major order."""
PATCH_BANK = "head_patch_bank"
PATCH_WHITENING = "head_patch_whitening"
PATCH_DISTANCE = "head_patch_distance"
PATCH_SCORER = "head_patch_scorer"
PATCH_MAP = "head_patch_map"
"""(rows, columns): how much each patch speaks for a defect. Only anomaly and patch heads have it."""
PATCH_SCORES = "head_patch_scores"
"""`PATCH_MAP`, flattened."""
PATCH_SUMMARY = "head_patch_summary"
"""The attention-weighted mean over the patches, whose last element is the image's score."""


def get_tap_name(block: int) -> str:
    """Return the name of the layer that holds the pooled features of `block`, counted from 1."""
    return f"{TAP_PREFIX}{block}"


def get_patches_name(block: int) -> str:
    """Return the name of the layer that holds a transformer tap's normalized tokens, without the class token."""
    return f"{get_tap_name(block)}_patches"


def get_mean_name(tap_name: str) -> str:
    """Return the name of the layer that averages the feature map which a tap reads."""
    return f"{tap_name}_mean"


def parse_auto_name(name: str) -> tuple[str, int]:
    """Split a name that Keras generated, such as `conv2d_3`, into its prefix and its index."""
    match = re.fullmatch(r"(.*)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def is_head_layer(name: str) -> bool:
    return name.startswith(HEAD_PREFIX)


def is_backbone_layer(name: str) -> bool:
    return not is_head_layer(name) and name not in (INPUT, NORMALIZATION, OUTPUT)
