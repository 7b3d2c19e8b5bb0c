"""A saved model as two functions, from pixels to the embedding and from the embedding to the outputs."""

import math
from importlib.util import find_spec

import numpy as np

from pipeline.common.parallel import CPU_COUNT
from pipeline.graph import hardware
from pipeline.graph.architecture import (
    get_embedding_layers,
    get_head_input_layers,
    get_output_shapes,
    parse_architecture,
)
from pipeline.graph.ir import DEFAULT_OUTPUT, EMBEDDING_OUTPUT
from pipeline.graph.lowering import lower_layers
from pipeline.graph.runner import MAX_BATCH_SIZE, GraphRunner, Inputs
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights

_UNBATCHED_COST = 1.5  # of an image that runs alone, relative to one in a full batch on every core
_MAX_UNBATCHED_COUNT = 8


class InferenceEngine:
    """Runs a model in float32. It is thread-safe, and takes any number of images."""

    def __init__(self, architecture: str, weights: Weights, max_gpu_batch_size: int = MAX_BATCH_SIZE) -> None:
        layers = parse_architecture(architecture, weights)
        self.head_input_layers = get_head_input_layers(layers)
        shapes = get_output_shapes(layers)
        self.embedding_width = sum(math.prod(shapes[name]) for name in get_embedding_layers(layers))
        self.map_shape = shapes.get(layer_names.PATCH_MAP)
        backbone = lower_layers(layers, [layers[0].name], {EMBEDDING_OUTPUT: self.head_input_layers})
        gpu = find_spec("tensorflow") is not None and hardware.has_gpu()  # the prediction-only installation has none
        self._backbone = GraphRunner(backbone, gpu=gpu, max_gpu_batch_size=max_gpu_batch_size)
        self._head = GraphRunner(lower_layers(layers, self.head_input_layers, {DEFAULT_OUTPUT: [layers[-1].name]}))
        self.batch_size = self._backbone.batch_size
        break_even_count = int(self.batch_size * CPU_COUNT / _UNBATCHED_COST)
        self.max_unbatched_count = 1 if self._backbone.on_gpu else min(max(break_even_count, 1), _MAX_UNBATCHED_COUNT)
        """Up to this many images finish sooner one at a time than in padded batches."""
        self.width = backbone.outputs[EMBEDDING_OUTPUT].size

    def embed(self, pixels: Inputs, unbatched: bool = False) -> np.ndarray:
        """Return (images, width) from RGB pixels of 0 to 255.

        Batches run on one core, and are padded to `batch_size`. With `unbatched`, each image runs alone on all cores.
        """
        return self._backbone.compute_output(pixels, EMBEDDING_OUTPUT, unbatched)

    def split_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the pooled embeddings in `embed`'s rows, and the (images, rows, columns) maps of a patch head."""
        embeddings, rest = np.split(features, [self.embedding_width], axis=1)
        if self.map_shape is None:
            return embeddings, None
        return embeddings, rest[:, : math.prod(self.map_shape)].reshape(-1, *self.map_shape)

    def compute_outputs(self, features: np.ndarray, unbatched: bool = False) -> np.ndarray:
        """Return (images, outputs) from (images, width), after the temperature and the final activation."""
        return self._head.compute_output(features, unbatched=unbatched)
