"""How well a model's patch scores locate defects, by the data's own masks. Masks are never trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.analysis.explanations import get_normal_class
from pipeline.analysis.scoring import compute_results
from pipeline.config import DataConfig
from pipeline.data.decode import ImageDecodeError, decode_image, locate_input
from pipeline.data.manifest import Sample
from pipeline.inference.predictor import Predictor
from pipeline.tasks.scores import MapScores

_MASK_SIDE = 1024


def score_maps(
    predictor: Predictor, root: Path, samples: Sequence[Sample], mask_paths: Mapping[str, str]
) -> MapScores | None:
    """Count the defects that are found, and those whose highest patch overlaps the mask. `mask_paths` is by image."""
    if not predictor.has_maps:
        return None
    normal_class = get_normal_class(predictor)
    defects = [sample for sample in samples if sample.label != normal_class and sample.path in mask_paths]
    hits = []
    for sample, result in zip(defects, compute_results(predictor, root, defects), strict=True):
        assert result.patch_map is not None
        if predictor.decode_answers(result.outputs[None]) == [normal_class]:
            continue
        with suppress(ImageDecodeError):
            if (mask := read_mask(root / mask_paths[sample.path])).any():
                hits.append(is_peak_on_mask(result.patch_map, mask, predictor.config.data))
    return MapScores(images=len(hits), peak_on_mask=sum(hits)) if hits else None


def read_mask(path: Path) -> np.ndarray:
    """Return Boolean (height, width): where the color is far from the commonest, which is the background's."""
    image, _ = decode_image(path, _MASK_SIDE, 8)
    pixels = np.asarray(image).astype(np.int16)
    distances = np.abs(pixels - np.median(pixels[::4, ::4], (0, 1))).max(2)
    return distances > distances.max() / 2


def is_peak_on_mask(patch_map: np.ndarray, mask: np.ndarray, config: DataConfig) -> bool:
    left, top, right, bottom = locate_input((mask.shape[1], mask.shape[0]), config)
    row, column = np.unravel_index(patch_map.argmax(), patch_map.shape)
    x_edges = np.linspace(left, right, patch_map.shape[1] + 1).round().clip(0).astype(int)
    y_edges = np.linspace(top, bottom, patch_map.shape[0] + 1).round().clip(0).astype(int)
    return bool(mask[y_edges[row] : y_edges[row + 1], x_edges[column] : x_edges[column + 1]].any())
