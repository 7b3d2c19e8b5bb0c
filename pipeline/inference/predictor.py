"""Prediction with a saved model. Every reported test metric is computed through this module too."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.common.errors import Setting, UserError, format_command
from pipeline.common.parallel import map_parallel, split_into_batches
from pipeline.config.loading import build_config
from pipeline.data.decode import ImageDecodeError, ImageSource, copy_pil_image, load_pixels
from pipeline.data.manifest import Sample
from pipeline.data.readers.walk import list_images
from pipeline.inference.engine import InferenceEngine
from pipeline.inference.ood import predict_familiar
from pipeline.models import layer_names
from pipeline.models.artifact import is_keras_export, read_model_artifact, read_model_metadata
from pipeline.tasks import Prediction

if TYPE_CHECKING:
    from pipeline.common.cache import Cache
    from pipeline.inference.feature_store import FeatureExtractor

OVERRIDABLE_KEYS = ("predict.flip", "predict.recall", "predict.false_alarm_rate")
"""The settings that can be overridden when a saved model is loaded."""
ImageInput = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray | Image.Image
ImageInputs = ImageInput | Iterable[ImageInput]


class InferenceResult(NamedTuple):
    """The result of one forward pass for one image."""

    outputs: np.ndarray
    features: np.ndarray
    familiar: bool | None
    patch_map: np.ndarray | None = None
    """(rows, columns), for a model with `has_maps`."""


def resolve_model_path(path: Path) -> Path:
    """Return `path` if it is a file, or the best checkpoint of the run directory `path`."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Expected a run directory or a checkpoint.")
    if not path.is_dir():
        return path
    checkpoint_path = path / "best.hdf5"
    if not checkpoint_path.exists():
        raise UserError(f"{path} has no best.hdf5. Expected the directory of a trained run, or a checkpoint.")
    return checkpoint_path


def expand_image_paths(paths: list[Path]) -> Iterator[Path]:
    """Return `paths` with each directory replaced by the images at any depth in it. Existence is checked at once."""
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Expected image files, or directories of images.")

    def iterate_files() -> Iterator[Path]:
        for path in paths:
            if path.is_dir():
                yield from (path / name for name in list_images(path))
            else:
                yield path

    return iterate_files()


class Predictor:
    """A saved model. The file is read once, so a run that replaces it does not change this object.

    It is thread-safe, can be pickled, and on a CPU works in a forked child.
    """

    def __init__(self, model: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self.path = resolve_model_path(model)
        if is_keras_export(self.path) or read_model_metadata(self.path) is None:
            command = format_command("train", "DATA", "--run", f"runs/{self.path.stem}", "--weights", self.path)
            raise UserError(
                f"{self.path} is not a checkpoint of a stagefit run, so it names no classes. "
                f"Create a run from it and your images: {command}"
            )
        for key in overrides or {}:
            if key not in OVERRIDABLE_KEYS:
                raise UserError(f"{key} cannot change when predicting. Only {', '.join(OVERRIDABLE_KEYS)} can.")
        self.artifact = read_model_artifact(self.path)
        self.architecture = self.artifact.architecture
        self.weights = self.artifact.weights
        metadata = self.artifact.metadata
        self.config = build_config(metadata.config.flatten(), dict(overrides)) if overrides else metadata.config
        self.task = metadata.task.apply_settings(self.config.predict)
        self.classes = metadata.task.classes
        self.temperature = metadata.temperature
        self.calibration = metadata.calibration
        if not metadata.config.predict.calibrate:
            self.calibration = self.calibration.without_temperature()
        self.task.check_recall(self.config.predict.recall)
        self.thresholds = self.task.get_thresholds(self.calibration, self.config.predict.recall)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the runtime objects, which are created again on first use."""
        return {name: value for name, value in vars(self).items() if name not in ("engine", "model")}

    @functools.cached_property
    def model(self) -> Any:
        """The Keras model. It takes RGB pixels from 0 to 255, and returns what `outputs` does."""
        from pipeline.models.keras.network import deserialize_model

        return deserialize_model(self.architecture, self.weights)

    @functools.cached_property
    def engine(self) -> InferenceEngine:
        return InferenceEngine(self.architecture, self.weights, self.config.batch_size)

    def predict(self, images: ImageInputs, top: int = 5) -> list[Prediction]:
        """Return one prediction for each image.

        Images are paths of files or directories, a file's bytes, open files, PIL images, or RGB arrays from 0 to 255.
        """
        self.check_thresholds()
        return [
            self.create_prediction(str(source) if isinstance(source, Path) else None, result, top)
            for source, result in self.stream_results(_iterate_sources(images), self.load_pixels)
        ]

    def outputs(self, images: ImageInputs) -> np.ndarray:
        """Return float32 (images, outputs): probabilities in the order of `classes`, or the regression value.

        Regression values that are too far from 0 for float32 are float64.
        """
        rows = [result.outputs for _, result in self.stream_results(_iterate_sources(images), self.load_pixels)]
        return np.array(rows, self.task.objective.output_dtype).reshape(-1, len(self.classes))

    probabilities = outputs

    def embed(self, images: ImageInputs) -> np.ndarray:
        """Return float32 (images, width): the features that the head reads."""
        rows = [row for _, row in self._map_images(self.engine.embed, _iterate_sources(images), self.load_pixels)]
        embeddings, _ = self.engine.split_features(np.array(rows, np.float32).reshape(-1, self.engine.width))
        return embeddings

    @property
    def has_maps(self) -> bool:
        """Whether the model scores each patch, as anomaly and patch heads do."""
        return layer_names.PATCH_SCORER in self.weights

    def predict_maps(self, images: ImageInputs) -> np.ndarray:
        """Return float32 (images, rows, columns): a score for each patch of the input, positive at a defect."""
        if self.engine.map_shape is None:
            raise UserError(
                t"{self.path} scores whole images, so it has no maps. "
                t"Train with {Setting('task', 'anomaly')} or {Setting('model.head', 'patch')}."
            )
        maps = [result.patch_map for _, result in self.stream_results(_iterate_sources(images), self.load_pixels)]
        return np.array(maps, np.float32).reshape(-1, *self.engine.map_shape)

    def check_thresholds(self) -> None:
        """Raise if `predict.recall` names a class for which no threshold can be computed."""
        curves = self.calibration.curves
        for name in self.config.predict.recall:
            if not (curves and curves[self.classes.index(name)].positives):
                raise UserError(
                    t"{self.path} has no held-out scores of {name!r}, so no threshold gives that recall. "
                    t"Train a new run with more images of that class, or use {Setting('predict.recall', {})}."
                )

    def load_pixels(self, image: ImageInput) -> np.ndarray:
        """Return the model's input for one image: uint8 (height, width, 3)."""
        source: ImageSource
        if isinstance(image, str | os.PathLike):
            source = Path(image)
        else:
            (source,) = _iterate_sources([image])
        try:
            return load_pixels(source, self.config.data)
        except ImageDecodeError as error:
            raise ImageDecodeError(f"{source if isinstance(source, Path) else 'An image'}: {error}") from None

    def stream_results[T](
        self, items: Iterable[T], load: Callable[[T], np.ndarray | None]
    ) -> Iterator[tuple[T, InferenceResult]]:
        """Yield each item with its result, in order and in bounded memory. `load` returns None to skip an item."""
        return self._map_images(self.infer_pixels, items, load)

    def _map_images[T, R](
        self,
        compute: Callable[[list[np.ndarray], bool], Iterable[R]],
        items: Iterable[T],
        load: Callable[[T], np.ndarray | None],
    ) -> Iterator[tuple[T, R]]:
        """Call `compute(pixels, unbatched)` on a few images one at a time, or on many in a batch for each core."""

        def compute_batch(batch: list[T], unbatched: bool = False) -> list[tuple[T, R]]:
            loaded = [(item, pixels) for item in batch if (pixels := load(item)) is not None]
            results = compute([pixels for _, pixels in loaded], unbatched) if loaded else []
            return [(item, result) for (item, _), result in zip(loaded, results)]

        remaining_items = iter(items)
        first_items = list(itertools.islice(remaining_items, self.engine.max_unbatched_count + 1))
        if len(first_items) <= self.engine.max_unbatched_count:
            yield from compute_batch(first_items, unbatched=True)
            return
        batches = split_into_batches(itertools.chain(first_items, remaining_items), self.engine.batch_size)
        for batch_results in map_parallel(compute_batch, batches):
            yield from batch_results

    def infer_pixels(self, pixels: Sequence[np.ndarray], unbatched: bool = False) -> list[InferenceResult]:
        """Return a result for each output of `load_pixels`. `InferenceEngine.embed` describes `unbatched`."""
        features = self.engine.embed(pixels, unbatched)
        mirrored_pixels = [image[:, ::-1] for image in pixels]
        return self._compute_results(features, lambda: self.engine.embed(mirrored_pixels, unbatched), unbatched)

    def create_feature_extractor(self, root: Path, cache: Cache) -> FeatureExtractor:
        """Return an extractor of this model's features, for samples whose paths are relative to `root`."""
        # These import OpenCV, which the prediction-only installation lacks.
        from pipeline.data.image_loader import ImageLoader
        from pipeline.inference.feature_store import FeatureExtractor

        image_loader = ImageLoader(root, self.config, cache)
        return FeatureExtractor(
            self.architecture,
            self.weights,
            image_loader,
            cache,
            [self.engine.head_input_layers],
            max_gpu_batch_size=self.config.batch_size,
        )

    def infer_samples(self, extractor: FeatureExtractor, samples: Sequence[Sample]) -> list[InferenceResult]:
        """Return the results that `stream_results` would yield, with features from the cache where it has them."""
        features = extractor.compute_features(samples)
        return self._compute_results(features, lambda: extractor.compute_features(samples, mirrored=True))

    def _compute_results(
        self, features: np.ndarray, embed_mirrored: Callable[[], np.ndarray], unbatched: bool = False
    ) -> list[InferenceResult]:
        outputs = self.compute_head_outputs(features, embed_mirrored, unbatched)
        embeddings, maps = self.engine.split_features(features)
        familiar = predict_familiar(self.artifact.ood_statistics, embeddings)
        return list(
            map(InferenceResult, outputs, embeddings, familiar, [None] * len(outputs) if maps is None else maps)
        )

    def compute_head_outputs(
        self, features: np.ndarray, embed_mirrored: Callable[[], np.ndarray], unbatched: bool = False
    ) -> np.ndarray:
        """Return (images, outputs), as `outputs` does. `embed_mirrored` is called only if `predict.flip` is set."""
        outputs = self.engine.compute_outputs(features, unbatched)
        if self.config.predict.flip:
            outputs = (outputs + self.engine.compute_outputs(embed_mirrored(), unbatched)) / 2
        return self.task.objective.add_output_offset(outputs)

    def decode_answers(self, outputs: np.ndarray) -> list[str]:
        """Return the answer for each row of `outputs`, as a label table would hold it."""
        return self.task.decode_answers(outputs, self.thresholds)

    def compute_uncertainties(self, outputs: np.ndarray) -> np.ndarray:
        return self.task.compute_uncertainties(outputs, self.thresholds)

    def create_prediction(self, path: str | None, result: InferenceResult, top: int) -> Prediction:
        prediction = self.task.predict(result.outputs, self.thresholds, self.calibration, max(top, 1))
        return replace(prediction, path=path, familiar=result.familiar)

    def describe_outputs(self) -> dict[str, Any]:
        """Return what another runtime's caller needs to turn the outputs into the same answers."""
        self.check_thresholds()
        decision_rule = self.task.describe_decision_rule(self.thresholds, self.calibration)
        return {"task": self.task.name, "classes": self.classes} | decision_rule


def _iterate_sources(images: Any) -> Iterator[ImageSource]:
    if isinstance(images, str | os.PathLike):
        yield from expand_image_paths([Path(images)])
    elif isinstance(images, Image.Image):
        yield copy_pil_image(images)  # it may load lazily and be listed twice
    elif isinstance(images, np.ndarray) and images.dtype.kind not in "UO":
        yield from map(_convert_array, images if images.ndim == 4 else [images])
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif hasattr(images, "read"):
        if not isinstance(images.read(0), bytes):
            raise UserError("An image file is open as text. Open it with mode 'rb', or pass its path.")
        yield images.read()
    elif hasattr(images, "columns") or isinstance(images, Mapping):  # iteration would yield their keys
        raise UserError(f"Cannot classify a {type(images).__name__}. Pass its column of paths.")
    elif isinstance(images, Iterable):
        for image in images:
            yield from _iterate_sources(image)
    else:
        raise UserError(
            f"Cannot classify a {type(images).__name__}: expected paths, bytes, files, PIL images or arrays."
        )


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_color = array.ndim == 3 and array.shape[2] in (3, 4)
    if not array.size or not (array.ndim == 2 or is_color):
        raise UserError(
            f"Invalid image array shape {array.shape}: expected (height, width) or (height, width, 3), channels last."
        )
    if array.dtype != np.uint8:
        low = float(array.min())
        high = float(array.max())
        if not (low >= 0 and high <= 255) or 0 < high <= 1:
            raise UserError(
                f"An image array has values from {low:g} to {high:g}: "
                "expected pixels from 0 to 255, which the model normalizes."
            )
        array = np.rint(array).astype(np.uint8)
    return Image.fromarray(array)
