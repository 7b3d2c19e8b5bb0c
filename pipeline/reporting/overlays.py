"""A heatmap drawn on its photo, and the files of `stagefit explain`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from pipeline.analysis.explanations import Explanation, explain_patch_scores
from pipeline.analysis.scoring import compute_results
from pipeline.common.atomic import write_atomic
from pipeline.data.manifest import Sample
from pipeline.inference.predictor import Predictor
from pipeline.reporting.page import ThumbnailAnnotator, encode_image

_MAX_OPACITY = 0.55
_HEAT_COLOR = (255, 40, 0)
_OUTLINE_COLOR = (255, 230, 0)
_PIXELS_PER_OUTLINE_WIDTH = 350


def draw_overlay(explanation: Explanation) -> Image.Image:
    """Return the photo, tinted where the heatmap is high, with the outline of the mask. It has no metadata."""
    photo = explanation.photo
    opacity = Image.fromarray((explanation.heatmap * (255 * _MAX_OPACITY)).astype(np.uint8))
    pixels = np.array(Image.composite(Image.new("RGB", photo.size, _HEAT_COLOR), photo, opacity))
    if explanation.mask is not None:
        contours, _ = cv2.findContours(explanation.mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(pixels, contours, -1, _OUTLINE_COLOR, 1 + max(photo.size) // _PIXELS_PER_OUTLINE_WIDTH)
    return Image.fromarray(pixels)


def create_map_annotator(model_path: Path, root: Path, samples: Sequence[Sample]) -> ThumbnailAnnotator:
    """Return a function that draws a model's patch scores on the thumbnails of `samples`, and leaves others alone."""
    predictor = Predictor(model_path)
    results = dict(zip((root / sample.path for sample in samples), compute_results(predictor, root, samples)))

    def annotate(path: Path, thumbnail: Image.Image) -> Image.Image:
        if path not in results:
            return thumbnail
        return draw_overlay(explain_patch_scores(predictor, path, thumbnail, results[path]))

    return annotate


def save_explanations(explanations: Iterable[Explanation], output_directory: Path) -> Iterator[Path]:
    """Write each explanation's PNG files, the overlay first, and yield their paths. A repeated name gets a number."""
    stem_counts: Counter[str] = Counter()
    for explanation in explanations:
        stem = explanation.path.stem
        stem_counts[stem.casefold()] += 1
        if (occurrence := stem_counts[stem.casefold()]) > 1:
            stem = f"{stem}.{occurrence}"
        yield _save_image(draw_overlay(explanation), output_directory / f"{stem}.overlay.png")
        if explanation.mask is not None:
            mask = Image.fromarray(explanation.mask).convert("L")
            yield _save_image(mask, output_directory / f"{stem}.mask.png")
        if explanation.grad_cam:
            from pipeline.reporting.figures import save_figure
            from pipeline.reporting.image_grids import plot_activations

            yield save_figure(plot_activations(explanation), output_directory / f"{stem}.explained.png")


def _save_image(image: Image.Image, path: Path) -> Path:
    write_atomic(path, encode_image(image, "png"))
    return path
