"""Each pretrained backbone against what its reference computed from the same seeded weights, on a rectangle."""

import json

import numpy as np
import pytest
import seeded
import tiny
from safetensors.numpy import save_file

from pipeline.config.loading import build_config
from pipeline.inference.engine import InferenceEngine
from pipeline.models.keras.network import build_model, get_layer_weights, serialize_architecture
from pipeline.models.keras.subgraph import get_split_index
from pipeline.models.keras.weights.initialization import load_backbone_weights
from pipeline.models.registry import BACKBONES

RECORDS = {
    record["repository"]: record for record in map(json.loads, (tiny.FIXTURES / "ports.jsonl").read_text().split())
}


@pytest.mark.parametrize("name", [name for name, backbone in BACKBONES.items() if backbone.hub_source])
def test_converted_weights_reproduce_the_reference_output(name, tmp_path):
    record = RECORDS[BACKBONES[name].hub_source[0]]
    file = tmp_path / "model.safetensors"
    save_file({key: seeded.generate_tensor(key, shape) for key, shape in record["shapes"].items()}, file)
    overrides = {"model.backbone": name, "model.weights": str(file), "model.pooling": "avg", "data.size": seeded.SHAPE}
    config = build_config(overrides)
    model = build_model(config, tiny.TASK)
    weights = get_layer_weights(model.layers) | load_backbone_weights(model, config)
    file.unlink()
    actual = seeded.summarize_features(
        InferenceEngine(serialize_architecture(model), weights).embed(seeded.generate_pixels())
    )
    expected = record["summary"]
    # Measured against the difference between two images, so that an output which ignores its input cannot pass.
    assert np.abs(actual - expected).max() < 0.01 * np.ptp(expected, axis=0).mean()
    block_starts = [
        get_split_index(model, config.replace_settings({"stage2.train_from": block}), 2)
        for block in BACKBONES[name].blocks
    ]
    assert block_starts == sorted(set(block_starts))
    assert get_split_index(model, config, 2) < get_split_index(model, config, 3)
