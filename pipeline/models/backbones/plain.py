"""A plain CNN for small images: convolution, ReLU and max pooling, repeated until the map's shorter side is 1."""

from collections.abc import Iterator
from itertools import count
from typing import Any


def build_blocks(layers: Any, x: Any) -> Iterator[Any]:
    for block in count(1):
        if min(x.shape[1:3]) == 1:
            break
        filters = min(16 * 2 ** (block - 1), 128)
        x = layers.Conv2D(filters, 3, padding="same", kernel_initializer="he_normal", name=f"block{block}_conv")(x)
        x = layers.ReLU(name=f"block{block}_relu")(x)
        x = layers.MaxPooling2D(2, name=f"block{block}_pool")(x)
        yield x
