"""Record what timm and transformers compute from seeded weights, for tests/unit/models/test_weight_conversion.py.

PYTHONPATH=tests python benchmarks/peers/record_ports.py REPOSITORY... > tests/fixtures/ports.jsonl
"""

import json
import sys
import tempfile

import seeded
import torch
import transformers
from features import compute_features, load_reference_model
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

for repository in sys.argv[1:]:
    with safe_open(hf_hub_download(repository, "model.safetensors"), "numpy") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    shapes = {name: shape for name, shape in shapes.items() if not name.endswith("num_batches_tracked")}
    if repository.startswith("timm/"):
        model = load_reference_model(repository, pretrained=False)
        shapes = {name: shape for name, shape in shapes.items() if name in model.state_dict()}
        model.load_state_dict(
            {name: torch.from_numpy(seeded.generate_tensor(name, shape)) for name, shape in shapes.items()}
        )
    else:
        with tempfile.TemporaryDirectory() as directory:  # transformers may rename what it loads
            transformers.AutoConfig.from_pretrained(repository).save_pretrained(directory)
            save_file(
                {name: seeded.generate_tensor(name, shape) for name, shape in shapes.items()},
                f"{directory}/model.safetensors",
            )
            model = load_reference_model(directory)
    summary = seeded.summarize_features(compute_features(model, repository, seeded.generate_pixels()))
    print(json.dumps({"repository": repository, "summary": summary.tolist(), "shapes": shapes}, separators=",:"))
