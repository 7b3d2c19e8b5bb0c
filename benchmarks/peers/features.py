"""Pooled features by timm or transformers: python features.py REPOSITORY PIXELS.npy FEATURES.npy"""

import functools
import sys

import numpy as np
import timm
import torch
import transformers

# Only InceptionV3 calls this. Keras, like the network that its weights come from, leaves the padding out of an average.
torch.nn.functional.avg_pool2d = functools.partial(torch.nn.functional.avg_pool2d, count_include_pad=False)


def load_reference_model(repository, pretrained=True):
    if repository.startswith("timm/"):
        return timm.create_model(repository.removeprefix("timm/"), pretrained=pretrained, num_classes=0).eval()
    return transformers.AutoModel.from_pretrained(repository).eval()


@torch.inference_mode()
def compute_features(model, repository, pixels):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if "inception" in repository:  # these weights were trained on -1 to 1
        mean = std = (0.5, 0.5, 0.5)
    images = ((torch.from_numpy(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    if repository.startswith("timm/"):
        return model.forward_features(images).mean((2, 3)).numpy()
    return model(images).last_hidden_state[:, 1:].mean(1).numpy()


if __name__ == "__main__":
    repository, input_path, output_path = sys.argv[1:]
    np.save(output_path, compute_features(load_reference_model(repository), repository, np.load(input_path)))
