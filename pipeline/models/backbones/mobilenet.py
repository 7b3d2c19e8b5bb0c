"""MobileNetV3-Large (Howard et al., 2019) in timm's form, up to its last feature map."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.models.backbones.weight_conversion import build_conv_norm, convert_weights

__all__ = ["build_blocks", "convert_weights"]


class _BlockGroup(NamedTuple):
    stride: int
    activation: str
    use_squeeze_excite: bool
    channels: int
    blocks: tuple[tuple[int, int], ...]
    """The kernel size and the expanded channel count of each block."""


_GROUPS = (
    _BlockGroup(2, "relu", False, 24, ((3, 64), (3, 72))),
    _BlockGroup(2, "relu", True, 40, ((5, 72), (5, 120), (5, 120))),
    _BlockGroup(2, "hard_silu", False, 80, ((3, 240), (3, 200), (3, 184), (3, 184))),
    _BlockGroup(1, "hard_silu", True, 112, ((3, 480), (3, 672))),
    _BlockGroup(2, "hard_silu", True, 160, ((5, 672), (5, 960), (5, 960))),
)


def build_blocks(layers: Any, x: Any) -> Iterator[Any]:
    x = layers.Activation("hard_silu", name="act1")(build_conv_norm(layers, x, "conv_stem", "bn1", 16, 3, 2))
    y = layers.ReLU(name="blocks_0_0_act1")(build_conv_norm(layers, x, "blocks_0_0_conv_dw", "blocks_0_0_bn1", None, 3))
    x = layers.Add(name="blocks_0_0_add")(
        [build_conv_norm(layers, y, "blocks_0_0_conv_pw", "blocks_0_0_bn2", 16, 1), x]
    )
    yield x
    for group, (stride, activation, use_squeeze_excite, channels, blocks) in enumerate(_GROUPS, 1):
        for block, (kernel_size, expanded_channels) in enumerate(blocks):
            name = f"blocks_{group}_{block}"
            y = build_conv_norm(layers, x, f"{name}_conv_pw", f"{name}_bn1", expanded_channels, 1)
            y = layers.Activation(activation, name=f"{name}_act1")(y)
            y = build_conv_norm(layers, y, f"{name}_conv_dw", f"{name}_bn2", None, kernel_size, 1 if block else stride)
            y = layers.Activation(activation, name=f"{name}_act2")(y)
            if use_squeeze_excite:
                y = _build_squeeze_excite(layers, y, f"{name}_se")
            y = build_conv_norm(layers, y, f"{name}_conv_pwl", f"{name}_bn3", channels, 1)
            x = layers.Add(name=f"{name}_add")([y, x]) if block else y
            yield x
    x = build_conv_norm(layers, x, "blocks_6_0_conv", "blocks_6_0_bn1", 960, 1)
    yield layers.Activation("hard_silu", name="blocks_6_0_act1")(x)


def _build_squeeze_excite(layers: Any, x: Any, name: str) -> Any:
    channels = x.shape[-1]
    y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_pool")(x)
    reduced_channels = (channels // 4 + 7) // 8 * 8  # a quarter, rounded up to a multiple of 8
    y = layers.Conv2D(reduced_channels, 1, activation="relu", name=f"{name}_conv_reduce")(y)
    y = layers.Conv2D(channels, 1, activation="hard_sigmoid", name=f"{name}_conv_expand")(y)
    return layers.Multiply(name=name)([x, y])
