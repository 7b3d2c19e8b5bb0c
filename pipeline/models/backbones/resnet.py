"""Residual networks (He et al., 2015) in torchvision's form, and a small one for 32 px images."""

from collections.abc import Iterator
from typing import Any

from pipeline.models.backbones.weight_conversion import build_conv_norm, convert_weights

__all__ = ["build_blocks", "convert_weights"]


def build_blocks(
    layers: Any, x: Any, depths: tuple[int, ...], bottleneck: bool = False, width: int = 64, small: bool = False
) -> Iterator[Any]:
    """Yield the output of each residual block. With `small`, the stem does not downsample."""
    x = build_conv_norm(layers, x, "conv1", "bn1", width, kernel_size=3 if small else 7, stride=1 if small else 2)
    x = layers.ReLU(name="relu1")(x)
    if not small:
        x = layers.ZeroPadding2D(1, name="maxpool_pad")(x)  # after a ReLU, zero padding cannot change a maximum
        x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    for group, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if group > 0 and block == 0 else 1
            x = _build_residual_block(layers, x, f"layer{group + 1}_{block}", width * 2**group, stride, bottleneck)
            yield x


def _build_residual_block(layers: Any, x: Any, name: str, width: int, stride: int, bottleneck: bool) -> Any:
    if bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    y = x
    for index, (filters, kernel_size, conv_stride) in enumerate(convolutions, 1):
        y = build_conv_norm(layers, y, f"{name}_conv{index}", f"{name}_bn{index}", filters, kernel_size, conv_stride)
        if index < len(convolutions):
            y = layers.ReLU(name=f"{name}_relu{index}")(y)
    if x.shape != y.shape:
        x = build_conv_norm(layers, x, f"{name}_downsample_0", f"{name}_downsample_1", y.shape[-1], 1, stride)
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([y, x]))
