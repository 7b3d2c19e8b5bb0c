import keras
import numpy as np
import pytest
import tiny

import pipeline
from pipeline.analysis.explanations import explain_images
from pipeline.models.registry import BACKBONES


@pytest.mark.parametrize("name", {backbone.module: name for name, backbone in reversed(BACKBONES.items())}.values())
def test_each_family_is_split_trained_saved_reloaded_and_explained(name, data_directory, tmp_path):
    overrides = {"model.backbone": name, "model.weights": "random", "data.size": max(BACKBONES[name].min_size, 28)}
    overrides |= {"stage1.epochs": 0, "stage2.epochs": 1, "stage3.epochs": 0, "stage2.learning_rate": 1e-3}
    if name in ("mobilenet_v3", "dinov2_small"):  # quicker, and a whole MobileNet passes no signal at random
        overrides |= {"model.taps": [1, 3], "data.size": [42, 56]}
    checkpoint_path = tiny.train_run(data_directory, tmp_path / "run", overrides).run / "last.hdf5"
    predictor = pipeline.load(checkpoint_path)
    files = sorted(data_directory.glob("*/*_0.png"))
    keras_model = keras.models.load_model(checkpoint_path, compile=False)
    expected = keras_model(np.stack([predictor.load_pixels(file) for file in files]).astype("float32"))
    explanations = list(explain_images(checkpoint_path, files))
    np.testing.assert_allclose(
        [explanation.prediction.probability for explanation in explanations], np.max(expected, 1), atol=1e-5
    )
    assert np.ptp(expected, axis=0).max() > 0
    heatmaps = [explanation.grad_cam.heatmap for explanation in explanations]
    assert all(len(heatmap) > 1 and np.isfinite(heatmap).all() for heatmap in heatmaps)
