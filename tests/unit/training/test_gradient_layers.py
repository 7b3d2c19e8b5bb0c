import keras
import numpy as np
import pytest

from pipeline.training.gradient.layers import ExplicitPaddingConv2D, is_kernel_larger_than_input


@pytest.mark.parametrize(("side", "kernel", "expected"), [(2, 3, True), (4, (1, 7), True), (3, 4, True), (3, 3, False)])
def test_padding_first_gives_the_same_convolution(side, kernel, expected):
    layer = keras.layers.Conv2D(3, kernel, padding="same", bias_initializer="ones")
    layer(keras.Input((side, side, 2)))
    assert is_kernel_larger_than_input(layer) == expected
    clone = ExplicitPaddingConv2D.from_config(layer.get_config())
    clone.build((None, side, side, 2))
    clone.set_weights(layer.get_weights())
    x = np.random.default_rng(0).normal(size=(2, side, side, 2)).astype("float32")
    np.testing.assert_allclose(clone(x), layer(x), atol=1e-5)
