"""Where in a photo a model finds its answer: its own patch scores if it has any, and Grad-CAM otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.analysis.grad_cam import GradCam, GradCamResult
from pipeline.common.errors import UserError
from pipeline.data.decode import decode_image
from pipeline.inference.maps import compute_mask, project_map
from pipeline.inference.predictor import InferenceResult, Predictor, expand_image_paths
from pipeline.tasks import Prediction, Task
from pipeline.tasks.anomaly import find_normal_class

_FULL_SIZE = 2**31
_TOP_CLASS_COUNT = 5
# Patch scores have one scale for all images, so that a normal image stays nearly clear.
_COLD_SCORE = -1
_MIN_HOT_SCORE = 3


@dataclass(frozen=True)
class Explanation:
    task: Task
    path: Path
    photo: Image.Image
    """Upright, uncropped and in RGB."""
    prediction: Prediction
    heatmap: np.ndarray
    """(height, width) of `photo`, in [0, 1]."""
    mask: np.ndarray | None = None
    """Boolean (height, width) of `photo`, from a model that scores patches. It is empty if the answer is normal."""
    grad_cam: GradCamResult | None = None
    """From any other model."""


def explain_images(model_path: Path, paths: list[Path]) -> Iterator[Explanation]:
    """Yield an explanation of each image in `paths`, which are files or directories. Grad-CAM imports TensorFlow."""
    predictor = Predictor(model_path)
    image_paths = list(expand_image_paths(paths))
    if not image_paths:
        raise UserError(f"Found no image in {paths[0]}.")
    config = predictor.config.data
    grad_cam = None
    for path, result in predictor.stream_results(image_paths, predictor.load_pixels):
        photo, _ = decode_image(path, _FULL_SIZE, config.bit_depth)
        if predictor.has_maps:
            yield explain_patch_scores(predictor, path, photo, result)
            continue
        grad_cam = grad_cam or GradCam(predictor)
        prediction = predictor.create_prediction(str(path), result, _TOP_CLASS_COUNT)
        gradients = grad_cam.explain(predictor.load_pixels(path), prediction)
        heatmap = project_map(gradients.heatmap, photo.size, config).clip(0, 1)
        yield Explanation(predictor.task, path, photo, prediction, heatmap, grad_cam=gradients)


def explain_patch_scores(predictor: Predictor, path: Path, photo: Image.Image, result: InferenceResult) -> Explanation:
    """`photo` may have any scale."""
    assert result.patch_map is not None
    prediction = predictor.create_prediction(str(path), result, _TOP_CLASS_COUNT)
    scores = project_map(result.patch_map, photo.size, predictor.config.data)
    heatmap = ((scores - _COLD_SCORE) / (max(scores.max(), _MIN_HOT_SCORE) - _COLD_SCORE)).clip(0, 1)
    mask = compute_mask(scores) & (prediction.label != get_normal_class(predictor))
    return Explanation(predictor.task, path, photo, prediction, heatmap, mask)


def get_normal_class(predictor: Predictor) -> str | None:
    return predictor.config.data.normal_class or find_normal_class(predictor.classes)
