import functools

import keras
import numpy as np
import onnxruntime
import pytest
import tiny
from keras import layers
from random_models import build_random_model, perturb_weights

from pipeline import UserError
from pipeline.graph.architecture import parse_architecture
from pipeline.graph.backends.onnx import create_onnx_session, serialize_onnx
from pipeline.graph.backends.tensorflow import load_saved_model, write_saved_model
from pipeline.graph.ir import DEFAULT_OUTPUT
from pipeline.graph.lowering import lower_layers
from pipeline.graph.runner import GraphRunner
from pipeline.graph.winograd import apply_winograd
from pipeline.inference.quantization import compute_mean_cosine
from pipeline.models import layer_names
from pipeline.models.keras.network import serialize_architecture
from pipeline.models.registry import BACKBONES


def lower_model(model, weights, output_layer=None):
    specs = parse_architecture(serialize_architecture(model), weights)
    return lower_layers(specs, [specs[0].name], {DEFAULT_OUTPUT: [output_layer or specs[-1].name]})


def run_onnx(graph, pixels):
    return onnxruntime.InferenceSession(serialize_onnx(graph)).run(None, {"pixels": pixels})[0]


def assert_close(actual, expected, tolerance=1e-4):
    """`tolerance` is relative to the range over images, so a network with constant outputs cannot pass."""
    expected = np.reshape(expected, actual.shape)
    assert np.abs(actual - expected).max() < tolerance * np.ptp(expected, axis=0).max()


@pytest.mark.parametrize("name", BACKBONES)
def test_each_backbone_agrees_with_keras(name):
    size = max(BACKBONES[name].min_size, 28)
    _, model = build_random_model(name, size)
    pixels = np.array([tiny.generate_image(n, n, size) for n in range(4)], np.float32)
    for layer in model.layers:  # so that a random network's activations neither vanish nor explode
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0
    features = keras.Model(model.input, model.get_layer(layer_names.POOL_DROPOUT).input)
    features(np.array([tiny.generate_image(n % 7, n, size) for n in range(12)], np.float32), training=True)
    weights = perturb_weights(model)
    expected = features(pixels).numpy()
    graph = lower_model(model, weights, features.layers[-1].name)
    assert_close(GraphRunner(graph).compute_output(pixels), expected, 1e-3)
    assert_close(run_onnx(graph, pixels), expected, 1e-3)
    quantized = GraphRunner(graph, int8=True).compute_output(pixels)
    assert 0.99 < compute_mean_cosine(quantized, expected) < 1


def chain_layers(*steps):
    return lambda x: functools.reduce(lambda x, step: step(x), steps, x)


def apply_shared_tensor(x):
    x = layers.Conv2D(4, 3)(x)
    return layers.Add()([layers.ReLU()(layers.BatchNormalization()(x)), x])


def apply_kernel_head(x):
    x = layers.LayerNormalization(center=False, scale=False)(layers.Reshape((-1, 6))(x))
    x = layers.Subtract()([x, layers.GlobalAveragePooling1D(keepdims=True)(x)])
    x = layers.GlobalAveragePooling1D()(layers.Multiply()([x, x]))
    x = layers.UnitNormalization()(layers.BatchNormalization(center=False, scale=False)(x))
    return layers.Dense(3, "sigmoid")(layers.Dense(5, "exponential")(x))


def apply_attention(x):
    x = layers.EinsumDense("abc,cd->abd", (14, 8), bias_axes="bd")(
        layers.ZeroPadding1D((2, 0))(layers.Reshape((12, -1))(x))
    )
    x = layers.MultiHeadAttention(2, 4)(*[layers.LayerNormalization()(x)] * 2)
    return layers.Dense(4, "gelu")(layers.Cropping1D((1, 2))(layers.Permute((2, 1))(x)))


BatchNorm = layers.BatchNormalization
CASES = {
    "bias": lambda: chain_layers(layers.Conv2D(4, 3, 2, "same"), BatchNorm(), layers.ReLU()),
    "activation": lambda: chain_layers(layers.Conv2D(4, 3, activation="relu"), BatchNorm(scale=False)),
    "dilation": lambda: chain_layers(
        layers.Conv2D(4, (3, 2), padding="same", dilation_rate=(2, 3)), BatchNorm(center=False)
    ),
    "depthwise": lambda: chain_layers(
        layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2), BatchNorm(), layers.ReLU(6)
    ),
    "pooled": lambda: chain_layers(
        layers.AveragePooling2D(3, 1, "same"), layers.Conv2D(2, 1), BatchNorm(), layers.ReLU(0.3)
    ),
    "one pixel": lambda: chain_layers(
        layers.MaxPooling2D((12, 10)), layers.Conv2D(4, (3, 2), padding="same"), BatchNorm()
    ),
    "samplewise": lambda: chain_layers(layers.GroupNormalization(1), layers.Conv2D(3, 1, activation="hard_sigmoid")),
    "squeezed": lambda: chain_layers(layers.Activation("hard_silu"), layers.GlobalMaxPooling2D(), layers.Softmax()),
    "used twice": lambda: apply_shared_tensor,
    "kernel head": lambda: apply_kernel_head,
    "attention": lambda: apply_attention,
}


@pytest.mark.parametrize("case", CASES)
def test_folded_layers_agree_with_keras_in_every_runtime(case):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((12, 10, 3))
    model = keras.Model(inputs, CASES[case]()(inputs))
    pixels = np.random.default_rng(0).normal(size=(3, 12, 10, 3)).astype(np.float32)
    graph = lower_model(model, perturb_weights(model))
    for actual in (
        GraphRunner(graph).compute_output(pixels),
        GraphRunner(graph, gpu=True).compute_output(pixels),
        run_onnx(graph, pixels),
    ):
        assert_close(actual, model(pixels))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (1, 7), (7, 1), (4, 3)])
def test_winograd_reduces_mac_count_and_preserves_outputs(kernel, padding):
    inputs = keras.Input((19, 22, 128))
    model = keras.Model(inputs, layers.Conv2D(144, kernel, padding=padding, activation="relu")(inputs))
    graph = lower_model(model, perturb_weights(model))
    maps = np.random.default_rng(0).random((3, 19, 22, 128), np.float32)
    runner = GraphRunner(graph)
    assert apply_winograd(graph, runner.batch_size).mac_count < 0.75 * graph.mac_count
    assert_close(runner.compute_output(maps), model(maps))
    assert runner.compute_output(maps[::-1])[::-1].tobytes() == runner.compute_output(maps).tobytes()


def test_named_outputs_of_any_rank_agree_with_keras_in_every_runtime(tmp_path):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((12, 10, 3))
    feature_map = layers.Conv2D(4, 3, name="conv")(inputs)
    patch_map = layers.Reshape((10, 8), name="map")(layers.Conv2D(1, 1)(layers.ReLU()(feature_map)))
    embedding = layers.GlobalAveragePooling2D(name="pool")(feature_map)
    scores = layers.Dense(3, "softmax", name="scores")(embedding)
    model = keras.Model(inputs, {"outputs": scores, "embedding": embedding, "patch_map": patch_map, "raw": feature_map})
    specs = parse_architecture(serialize_architecture(model), perturb_weights(model))
    outputs = {"outputs": "scores", "embedding": "pool", "patch_map": "map", "raw": "conv", "alias": "pool"}
    graph = lower_layers(specs, [specs[0].name], outputs)
    pixels = np.random.default_rng(0).normal(size=(3, 12, 10, 3)).astype(np.float32)
    expected = {name: tensor.numpy() for name, tensor in model(pixels).items()}
    expected["alias"] = expected["embedding"]
    write_saved_model(graph, tmp_path)
    for run_batch in (
        GraphRunner(graph).compute_outputs,
        GraphRunner(graph, gpu=True).compute_outputs,
        create_onnx_session(serialize_onnx(graph), 1),
        load_saved_model(tmp_path),
    ):
        actual = run_batch(pixels)
        assert actual.keys() == expected.keys()
        for name, values in actual.items():
            assert values.shape == expected[name].shape
            assert_close(values, expected[name])
    other_graph = lower_layers(specs, [specs[0].name], outputs | {"alias": "conv"})
    assert other_graph.compute_digest() != graph.compute_digest()


def test_unsupported_layer_raises():
    inputs = keras.Input((4,))
    with pytest.raises(UserError, match="never writes"):
        lower_model(keras.Model(inputs, layers.ReLU(negative_slope=0.1)(inputs)), {})
