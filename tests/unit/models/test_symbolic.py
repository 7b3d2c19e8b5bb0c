"""The symbolic description of a model is the one that Keras gives."""

import json

import keras
import numpy as np
import pytest
import tiny

from pipeline.config.loading import build_config
from pipeline.graph.architecture import parse_architecture
from pipeline.inference.engine import InferenceEngine
from pipeline.models.frozen import describe_architecture
from pipeline.models.hdf5 import serialize_hdf5
from pipeline.models.keras.network import build_model, list_weighted_layers, serialize_architecture
from pipeline.tasks import create_task

CASES = {
    "dinov2": {"model.backbone": "dinov2_small", "model.taps": [1, 2], "model.pooling": "token_avg"},
    "resnet": {"model.backbone": "resnet50", "model.taps": [1, 4], "model.normalization": "samplewise"},
    "mobilenet": {"model.backbone": "mobilenet_v3", "model.taps": [5], "model.head": "kernel", "model.centres": 5},
    "patch": {"model.backbone": "dinov2_small", "model.taps": [1, 2], "model.head": "patch"},
    "anomaly": {"model.backbone": "plain_cnn", "model.taps": [2], "task": "anomaly", "model.centres": 7},
    "multi": {"model.backbone": "plain_cnn", "model.l2": 0.1},
    "number": {"model.backbone": "small_resnet", "model.pooling": "avg"},
}


@pytest.mark.parametrize("case", CASES)
def test_description_matches_keras_and_loads_in_keras(case, tmp_path):
    config = build_config({"data.size": [42, 56]}, CASES[case])
    task = create_task(case, ["1", "3"]) if case in ("multi", "number") else tiny.TASK
    architecture, weighted_layers = describe_architecture(config, task)
    model = build_model(config, task)
    assert weighted_layers == list_weighted_layers(model)
    actual_layers = parse_architecture(architecture, {})
    expected_layers = parse_architecture(serialize_architecture(model), {})
    for actual, expected in zip(actual_layers, expected_layers, strict=True):
        assert (actual.name, actual.inputs, actual.input_shapes) == (
            expected.name,
            expected.inputs,
            expected.input_shapes,
        )

    weights = {layer.name: model.get_layer(layer.name).get_weights() for layer in weighted_layers}
    (tmp_path / "model.hdf5").write_bytes(serialize_hdf5(architecture, weights, lambda group: None))
    loaded = keras.models.load_model(tmp_path / "model.hdf5", compile=False)
    assert json.loads(serialize_architecture(loaded)) == json.loads(serialize_architecture(model))
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 42, 56, 3)).astype(np.float32)
    engine = InferenceEngine(architecture, weights)
    np.testing.assert_allclose(engine.compute_outputs(engine.embed(pixels)), loaded(pixels), atol=1e-4)
