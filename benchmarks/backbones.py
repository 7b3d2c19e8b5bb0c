"""Check each pretrained backbone against timm or transformers, and let InceptionV3's own classifier label images.

python benchmarks/backbones.py CALTECH101_CLASS_FOLDERS PYTHON_WITH_TORCH
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from pipeline.config.loading import build_config
from pipeline.data.decode import load_pixels
from pipeline.models.download import download_weights
from pipeline.models.keras.network import assign_weights, build_model
from pipeline.models.keras.subgraph import Subgraph, get_index_after
from pipeline.models.keras.weights.initialization import load_backbone_weights
from pipeline.models.registry import BACKBONES
from pipeline.tasks import SingleLabel

# The classes of Caltech-101 that ImageNet has too.
IMAGENET_INDEX_BY_CLASS = {
    "accordion": 401,
    "flamingo": 130,
    "llama": 355,
    "panda": 388,
    "pizza": 963,
    "scorpion": 71,
    "starfish": 327,
}
LABELLED_IMAGES = [
    (Path(sys.argv[1], name, f"image_{index:04}.jpg"), label)
    for name, label in IMAGENET_INDEX_BY_CLASS.items()
    for index in range(1, 11)
]


def compute_features(name: str, size: int, paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    config = build_config({"model.backbone": name, "model.pooling": "avg", "data.size": size})
    model = build_model(config, SingleLabel(classes=["a", "b"]))
    assign_weights(model, load_backbone_weights(model, config))
    pixels = np.stack([load_pixels(path, config.data) for path in paths])
    return pixels, Subgraph(model, 1, get_index_after(model, "head_pool")).run([pixels.astype("float32")])[0].numpy()


for name, backbone in BACKBONES.items():
    if backbone.hub_source:
        pixels, actual = compute_features(name, 224, [path for path, _ in LABELLED_IMAGES[::20]])
        with tempfile.TemporaryDirectory() as directory:
            input_path = f"{directory}/pixels.npy"
            np.save(input_path, pixels)
            script = Path(__file__).parent / "peers/features.py"
            subprocess.run(
                [sys.argv[2], script, backbone.hub_source[0], input_path, f"{directory}/out.npy"], check=True
            )
            expected = np.load(f"{directory}/out.npy")
        print(
            f"{name}: relative difference {np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}",
            flush=True,
        )

tensors = load_file(download_weights(*BACKBONES["inception_v3"].hub_source or ()))
logits = (
    compute_features("inception_v3", 299, [path for path, _ in LABELLED_IMAGES])[1] @ tensors["fc.weight"].T
    + tensors["fc.bias"]
)
correct_count = (logits.argmax(1) == [label for _, label in LABELLED_IMAGES]).sum()
print(
    f"InceptionV3's own classifier is correct on {correct_count} of {len(LABELLED_IMAGES)} images, out of 1,000 classes"
)
