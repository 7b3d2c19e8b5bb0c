"""Feature extraction for a labelling session, which yields a growing embedding."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from pipeline.common.cache import Cache, open_cache
from pipeline.common.parallel import split_into_batches
from pipeline.config import Config
from pipeline.data.dataset import Dataset
from pipeline.data.duplicates import find_connected_components
from pipeline.data.groups import find_group_ids
from pipeline.data.image_loader import ImageLoader
from pipeline.data.manifest import Sample
from pipeline.data.scan import ImageMetadata, scan_images
from pipeline.graph.architecture import get_embedding_layers, get_output_shapes, parse_architecture
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.inference.predictor import Predictor
from pipeline.models.frozen import build_frozen_model
from pipeline.models.registry import get_backbone_name, get_tap_blocks
from pipeline.services.labelling.bursts import find_burst_pairs
from pipeline.services.labelling.embedding import (
    MAX_FIT_COUNT,
    Embedding,
    Projection,
    compute_typicalities,
    fit_projections,
)
from pipeline.services.labelling.project import Project
from pipeline.tasks import SingleLabel
from pipeline.training.model_selection import compute_image_size

_CHUNK_SIZE = 32
_GROWTH_RATIO = 1.5  # between the image counts of two embeddings
_QUICK_SIDE = 140  # the first that `fast` tries, so training reuses these features


class ExtractionProgress(NamedTuple):
    image_count: int
    failures: dict[int, str]
    """By image index, why the file is unreadable."""
    config: Config
    embedding: Embedding | None
    """None if it is the same as before."""


def stream_embeddings(project: Project) -> Generator[ExtractionProgress]:
    """Compute the features of the project's images in order, and yield after each chunk."""
    config = project.config
    dataset = Dataset(project.root, "", [])  # the readable images so far
    readable_indices: list[int] = []
    failures: dict[int, str] = {}
    builder = None
    embedded_count = 0
    with open_cache(config) as cache:
        for indices in split_into_batches(range(len(project.samples)), _CHUNK_SIZE):
            start = len(readable_indices)
            results = scan_images(project.root, [project.samples[index].path for index in indices], cache)
            for index, result in zip(indices, results):
                if isinstance(result, str):
                    failures[index] = result
                    continue
                sample = project.samples[index]._replace(digest=result.digest, aspect=result.width / result.height)
                readable_indices.append(index)
                dataset.samples.append(sample)
                dataset.image_metadata.append(result)
            if new_samples := dataset.samples[start:]:
                if builder is None:
                    config = _resolve_config(config, dataset.image_metadata)
                    builder = _PointBuilder(*_create_extractor(project, config, cache))
                builder.add_samples(new_samples)
            image_count = indices[-1] + 1
            embedding = None
            if builder and (image_count >= _GROWTH_RATIO * embedded_count or image_count == len(project.samples)):
                embedding = _create_embedding(builder.get_point_sets(), dataset, config, readable_indices, image_count)
                embedded_count = image_count
            yield ExtractionProgress(image_count, dict(failures), config, embedding)


def _resolve_config(config: Config, image_metadata: list[ImageMetadata]) -> Config:
    """Replace `auto` with what training tries first. The first chunk of images stands for all of them."""
    config = config.replace_settings({"model.backbone": get_backbone_name(config)})
    choices: dict[str, object] = {"model.taps": get_tap_blocks(config)}
    if config.data.size == "auto":
        aspects = [metadata.width / metadata.height for metadata in image_metadata]
        choices["data.size"] = compute_image_size(config, aspects, _QUICK_SIDE)
    used_bits = max(metadata.used_bits for metadata in image_metadata)
    if config.data.bit_depth == "auto" and used_bits:
        choices["data.bit_depth"] = used_bits + used_bits % 2
    return config.replace_settings(choices)


def _create_extractor(project: Project, config: Config, cache: Cache) -> tuple[FeatureExtractor, int]:
    """Return the extractor, and the width of the last tap in its features."""
    if project.settings.extends_run:
        predictor = Predictor(project.run_path)
        architecture, weights = predictor.architecture, predictor.weights
    else:
        pooled_config = config.replace_settings({"task": "single", "model.head": "linear"})
        architecture, weights = build_frozen_model(pooled_config, SingleLabel(classes=["a", "b"]))
    extractor = FeatureExtractor(architecture, weights, ImageLoader(project.root, config, cache), cache)
    layers = parse_architecture(architecture, {})
    last_layer = next(layer for layer in layers if layer.name == get_embedding_layers(layers)[-1])
    last_tap_name = last_layer.inputs[-1] if len(get_tap_blocks(config)) > 1 else last_layer.name
    return extractor, get_output_shapes(layers)[last_tap_name][-1]


class _PointBuilder:
    """Holds whole features only until the projections are final, so that memory use stays small."""

    def __init__(self, extractor: FeatureExtractor, last_tap_width: int) -> None:
        self._extractor = extractor
        self._last_tap_width = last_tap_width
        self._features: list[np.ndarray] = []
        self._projections: list[Projection] = []
        self._point_chunks: list[list[np.ndarray]] = []

    def add_samples(self, samples: list[Sample]) -> None:
        features = self._extractor.compute_features(samples)
        if not self._projections:
            self._features.append(features)
            if sum(map(len, self._features)) < MAX_FIT_COUNT:
                return
            features = np.concatenate(self._features)
            self._projections = fit_projections(features, self._last_tap_width)
            self._features = []
        self._point_chunks.append([projection.transform(features) for projection in self._projections])

    def get_point_sets(self) -> list[np.ndarray]:
        if self._projections:
            return [np.concatenate(chunks) for chunks in zip(*self._point_chunks)]
        features = np.concatenate(self._features)
        return [projection.transform(features) for projection in fit_projections(features, self._last_tap_width)]


def _create_embedding(
    point_sets: list[np.ndarray], dataset: Dataset, config: Config, readable_indices: list[int], image_count: int
) -> Embedding:
    """`point_sets` and `dataset` have the readable images only. The others get rows of zeros."""
    order = sorted(range(len(dataset.samples)), key=lambda row: dataset.samples[row].path)
    samples = [dataset.samples[row]._replace(label="", split="") for row in order]
    sorted_dataset = Dataset(dataset.root, "", samples, image_metadata=[dataset.image_metadata[row] for row in order])
    group_keys = [""] * len(order)
    for row, group_id in zip(order, find_group_ids(sorted_dataset, config)):
        group_keys[row] = str(group_id)
    group_ids = np.arange(image_count)
    indices = np.array(readable_indices)
    for rows in find_connected_components(len(order), find_burst_pairs(point_sets[0]), group_keys):
        group_ids[indices[rows]] = indices[rows[0]]

    def expand_rows(rows: np.ndarray) -> np.ndarray:
        expanded = np.zeros((image_count, *rows.shape[1:]), np.float32)
        expanded[indices] = rows
        return expanded

    typicalities = expand_rows(compute_typicalities(point_sets[-1]))
    return Embedding([expand_rows(points) for points in point_sets], typicalities, group_ids)
