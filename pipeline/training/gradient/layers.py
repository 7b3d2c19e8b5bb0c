"""Faster equivalents of Keras layers, for training.

Keras's unfused BatchNorm can cost as much as the convolutions. With AVX2 alone, oneDNN computes the kernel gradient
of a padded convolution with its slow reference code if the kernel exceeds the input; explicit padding avoids that.
"""

from typing import Any

import keras
import tensorflow as tf


class FusedBatchNorm(keras.layers.BatchNormalization):
    """BatchNormalization of (batch, height, width, channels) in one operation, with the same weights and results."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        gamma = tf.convert_to_tensor(self.gamma) if self.scale else tf.ones(self.beta.shape)
        beta = tf.convert_to_tensor(self.beta)
        if not (training and self.trainable):
            scale = gamma * tf.math.rsqrt(self.moving_variance + self.epsilon)
            return inputs * tf.cast(scale, inputs.dtype) + tf.cast(beta - self.moving_mean * scale, inputs.dtype)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=self.epsilon)
        sample_count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
        biased_variance = variance * tf.maximum(sample_count - 1, 1) / sample_count  # Keras averages this estimate
        for variable, batch_value in ((self.moving_mean, mean), (self.moving_variance, biased_variance)):
            variable.assign(variable * self.momentum + batch_value * (1 - self.momentum))
        return outputs


def is_kernel_larger_than_input(layer: keras.Layer) -> bool:
    """Return whether `ExplicitPaddingConv2D` should replace the layer."""
    return (
        type(layer) is keras.layers.Conv2D
        and (layer.padding, layer.strides, layer.dilation_rate) == ("same", (1, 1), (1, 1))
        and any(side < size for side, size in zip(layer.input.shape[1:3], layer.kernel_size))
    )


class ExplicitPaddingConv2D(keras.layers.Conv2D):
    """A convolution with stride 1 and "same" padding, computed as a padding and a "valid" convolution."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        paddings = [((size - 1) // 2, size // 2) for size in self.kernel_size]
        return tf.nn.conv2d(tf.pad(inputs, [(0, 0), *paddings, (0, 0)]), kernel, 1, "VALID")
