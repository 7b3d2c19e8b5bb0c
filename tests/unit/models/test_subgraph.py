import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from tiny import generate_image

from pipeline import UserError
from pipeline.config.loading import build_config, read_config_file
from pipeline.models.keras.network import build_model, get_layer_weights
from pipeline.models.keras.subgraph import Subgraph, get_split_index
from pipeline.runs.state import ComputePolicy
from pipeline.training.gradient.distributed import get_distributed_context
from pipeline.training.gradient.optimizers import create_optimizer
from pipeline.training.gradient.submodel import TrainableSubmodel

PIXELS = np.stack([generate_image(n % 3, n, 96) for n in range(6)])
LABELS = np.arange(6, dtype=np.int32) % 3


def build_recipe(**overrides):
    # With these, a step is the learning rate times the gradient.
    plain_step = {"model.dropout": 0, "model.centre_hidden": False}
    return build_config(read_config_file("food101"), plain_step | {f"stage1.{k}": v for k, v in overrides.items()})


@pytest.fixture(scope="module")
def inception():
    """An InceptionV3 whose BatchNorm statistics keep its activations from vanishing."""
    model = build_model(build_recipe(), tiny.TASK)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            beta, mean, variance = layer.get_weights()
            noise = np.random.default_rng(len(beta)).normal(0, 0.05, (2, len(beta)))
            layer.set_weights([beta + noise[0], mean + noise[1], variance * 0.6])
    return model


@pytest.mark.parametrize("train_from", ["head", 249, 290, "all"])
def test_submodel_matches_the_whole_models_loss_and_gradients(train_from, inception):
    # With six images on a 1x1 map, batch statistics magnify rounding; test_training covers them on a smaller network.
    config = build_recipe(train_from=train_from, momentum=0, batch_norm="frozen")
    split_index = get_split_index(inception, config, 1)
    weights = get_layer_weights(inception.layers)
    layers = [
        x for x in inception.layers[split_index:] if x.weights and not isinstance(x, keras.layers.BatchNormalization)
    ]
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(LABELS, inception(PIXELS.astype("float32"))))
    gradients = tape.gradient(loss, [layer.kernel for layer in layers])

    submodel = TrainableSubmodel(
        inception,
        config,
        1,
        ComputePolicy(first_cut=1, int8=False, precision="float32", xla=False),
        get_distributed_context(),
        tiny.TASK,
    )
    submodel.load_state(weights, [], 0)
    submodel.model.optimizer.learning_rate = rate = 1e4  # so that the step is far above the rounding error
    features = np.hstack(
        [np.reshape(x, (6, -1)) for x in Subgraph(inception, 1, split_index).run([PIXELS.astype("float32")])]
    )
    assert float(
        submodel.train_step(features, np.eye(3, dtype="float32")[LABELS], np.ones(6, "float32"))[0]
    ) == pytest.approx(float(loss), rel=1e-5)
    updated_weights = submodel.get_weights(weights)
    for layer, gradient in zip(layers, gradients):
        step = (weights[layer.name][0] - updated_weights[layer.name][0]) / rate
        assert np.linalg.norm(step - gradient) < 0.01 * np.linalg.norm(gradient), layer.name


def test_indices_are_those_of_the_standalone_backbone(inception):
    standalone = keras.applications.InceptionV3(weights=None, include_top=False, input_shape=(96, 96, 3))
    assert len(standalone.layers) == 311
    for index in (249, 290):
        split_index = get_split_index(inception, build_recipe(train_from=index), 1)
        assert sum(x.count_params() for x in inception.layers[:split_index]) == sum(
            x.count_params() for x in standalone.layers[:index]
        )
    default_config = build_config({"data.size": 96})
    assert [get_split_index(inception, default_config, n) for n in (2, 3)] == [
        get_split_index(inception, build_recipe(), n) for n in (2, 3)
    ]
    assert len(Subgraph(inception, 1, get_split_index(inception, build_recipe(), 3)).outputs) > 1
    with pytest.raises(UserError, match="Did you mean 'mixed8'"):
        get_split_index(inception, build_recipe(train_from="mixed88"), 1)


@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("sgd", lambda: keras.optimizers.SGD(momentum=0.9)),
        ("nesterov", lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True)),
        ("adam", keras.optimizers.Adam),
        ("adamw", lambda: keras.optimizers.AdamW(weight_decay=0.01)),
    ],
)
def test_fused_optimizers_match_the_keras_optimizers(name, create_reference):
    results = []
    for optimizer in (create_optimizer(build_recipe(optimizer=name).stage1), create_reference()):
        variable = keras.Variable(np.arange(4, dtype="float32"))
        optimizer.learning_rate = 0.1
        for _ in range(3):
            optimizer.apply([tf.square(variable) - 2], [variable])
        results.append(variable.numpy())
    np.testing.assert_allclose(*results, rtol=1e-4)
