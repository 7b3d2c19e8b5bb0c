"""Export of a model to another runtime. The export is run there, and kept only if it agrees with the checkpoint."""

import json
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.common.atomic import write_atomic
from pipeline.common.cache import open_cache
from pipeline.common.errors import Argument, UserError
from pipeline.common.logging import track_progress
from pipeline.common.parallel import split_into_batches
from pipeline.config import STAGE_INDICES
from pipeline.data.decode import describe_preprocessing
from pipeline.data.image_loader import read_verified_bytes
from pipeline.data.manifest import Sample
from pipeline.graph.ir import DEFAULT_OUTPUT, RunFunction
from pipeline.inference.predictor import ImageInput, Predictor, expand_image_paths
from pipeline.reporting.export_text import ExportResult
from pipeline.services.evaluate import load_run_samples
from pipeline.services.exporting.disclosure import check_disclosures
from pipeline.services.exporting.formats import ExportJob, get_export_format
from pipeline.services.exporting.full_int8 import CALIBRATION_IMAGE_COUNT, PixelLoader, check_full_int8_support
from pipeline.services.exporting.outputs import compute_expected_outputs, describe_export_outputs, lower_export_graph
from pipeline.services.exporting.verification import verify_export, verify_extra_output

# A fault in a float export shows on any image, but int8 changes a fraction of answers, which takes more to measure.
_FLOAT_IMAGE_COUNT = 24
_INT8_IMAGE_COUNT = 200
_KERAS_IMAGE_COUNT = 4
_BATCH_SIZE = 12
_NOT_INCLUDED = {"familiar": "Whether an image is like those that the model was trained on. It is exported on request."}
_FULL_INT8_ENCODING = {"input": "uint8", "output": "uint8", "output_scale": 1 / 256}


class _VerificationSet(NamedTuple):
    """The images that an export is verified on, with the checkpoint's features of them."""

    description: str
    loaders: list[PixelLoader]
    features: np.ndarray
    labels: list[str] | None = None


def export_model(
    model_path: Path,
    format_name: str,
    int8: bool,
    output_path: Path,
    image_directory: Path | None,
    max_image_count: int | None = None,
    *,
    with_provenance: bool = False,
    familiar: bool = False,
    full_int8: bool = False,
) -> ExportResult:
    """Write the model to `output_path`, and its metadata to that path plus ".json". Nothing is overwritten.

    The export is verified on up to `max_image_count` images from `image_directory`, or else from the run's data.
    With `with_provenance`, a `.keras` file keeps the run's settings and its record of images.
    `familiar` adds an output that tells whether an image is like the training images.
    `full_int8` quantizes the input, the output and every operator, calibrated on the run's training images.
    """
    export_format = get_export_format(format_name, int8, full_int8)
    predictor = Predictor(model_path)
    if full_int8:
        if familiar:
            raise UserError(t"{Argument('full_int8')} supports only one output. Omit {Argument('familiar')}.")
        check_full_int8_support(lower_export_graph(predictor), predictor.config.model.backbone)
    if familiar and not predictor.artifact.ood_statistics:
        raise UserError(
            t"{predictor.path} cannot tell whether an image is familiar: it is an anomaly model, has too few "
            t"training images, is unfinished, or is from stagefit 0.2. Omit {Argument('familiar')}."
        )
    disclosures = check_disclosures(predictor, format_name, with_provenance, familiar)
    if format_name == "keras" and output_path.suffix != ".keras":
        suggestion = Argument("out", output_path.parent / f"{output_path.stem or 'model'}.keras")
        raise UserError(t"Keras opens this format only under a name that ends in .keras. Use {suggestion}.")
    metadata = predictor.describe_outputs() | describe_preprocessing(predictor.config.data)
    metadata |= {"flip": predictor.config.predict.flip, "outputs": describe_export_outputs(predictor, familiar)}
    metadata["not_included"] = {} if familiar else _NOT_INCLUDED
    if full_int8:
        metadata["quantization"] = _FULL_INT8_ENCODING
    metadata_path = Path(f"{output_path}.json")
    metadata_content = f"{json.dumps(metadata, indent=1)}\n".encode()
    _check_no_overwrite(output_path, metadata_path, metadata_content)

    calibration_loaders = _list_calibration_loaders(predictor) if full_int8 else []
    job = ExportJob(predictor, metadata, familiar, with_provenance, calibration_loaders)
    is_quantized = int8 or full_int8
    default_count = _INT8_IMAGE_COUNT if is_quantized else _FLOAT_IMAGE_COUNT
    images = _load_verification_set(predictor, image_directory, max_image_count or default_count)
    expected_outputs = compute_expected_outputs(predictor, images.features, familiar)
    expected = expected_outputs.pop(DEFAULT_OUTPUT)
    if format_name != "keras" and _is_trained_in_keras(predictor):
        # The export is written from the graph that `predict` runs, so it would share a fault in the lowering.
        keras_outputs = np.asarray(predictor.model(_load_batch(images.loaders[:_KERAS_IMAGE_COUNT])))
        verify_export(predictor, keras_outputs, expected[:_KERAS_IMAGE_COUNT], int8=False)

    batch_size = export_format.batch_size or min(_BATCH_SIZE, len(expected))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_path.parent, prefix=".export") as temporary_directory:
        temporary_path = Path(temporary_directory, f"model{export_format.suffix}")
        export_format.write(job, temporary_path)
        actual_outputs, seconds_per_image = _run_export(export_format.load(temporary_path), batch_size, images.loaders)
        actual = actual_outputs[DEFAULT_OUTPUT]
        agreement = verify_export(predictor, expected, actual, is_quantized, full_int8)
        extra_differences = {
            name: verify_extra_output(name, values, actual_outputs[name], int8)
            for name, values in expected_outputs.items()
        }
        _check_no_overwrite(output_path, metadata_path, metadata_content)
        write_atomic(metadata_path, metadata_content)
        temporary_path.rename(output_path)
    return ExportResult(
        path=output_path,
        metadata_path=metadata_path,
        size_bytes=sum(path.stat().st_size for path in (output_path, *output_path.rglob("*")) if path.is_file()),
        input_shape=(export_format.batch_size, *predictor.config.data.shape, 3),
        full_int8=full_int8,
        decision_rule=metadata["rule"],
        seconds_per_image=seconds_per_image,
        batch_size=batch_size,
        image_source=images.description,
        agreement=agreement,
        extra_differences=extra_differences,
        task=predictor.task,
        export_score=_score_outputs(predictor, actual, images.labels),
        checkpoint_score=_score_outputs(predictor, expected, images.labels),
        disclosures=disclosures,
    )


def _is_trained_in_keras(predictor: Predictor) -> bool:
    """Return False for a solved head on a frozen backbone, which was fitted to the lowered graph's features."""
    stages = map(predictor.config.get_stage, STAGE_INDICES)
    return predictor.artifact.metadata.tuned or {stage.method for stage in stages if stage.epochs} != {"ridge"}


def _check_no_overwrite(output_path: Path, metadata_path: Path, metadata_content: bytes) -> None:
    """Raise if either path exists, except for identical metadata, which an earlier export left."""
    has_same_metadata = (
        metadata_path.is_file()
        and metadata_path.stat().st_size == len(metadata_content)
        and metadata_path.read_bytes() == metadata_content
    )
    paths = [output_path] if has_same_metadata else [output_path, metadata_path]
    for path in paths:
        if os.path.lexists(path):
            raise UserError(t"{path} exists already. Remove it, or pass another {Argument('out')}.")


def _score_outputs(predictor: Predictor, outputs: np.ndarray, labels: list[str] | None) -> float | None:
    if not labels:
        return None
    answers = predictor.decode_answers(predictor.task.objective.add_output_offset(outputs))
    return float(predictor.task.score_answers(answers, labels).mean())


def _load_batch(loaders: list[PixelLoader]) -> np.ndarray:
    return np.array([load() for load in loaders], np.float32)


def _run_export(run: RunFunction, batch_size: int, loaders: list[PixelLoader]) -> tuple[dict[str, np.ndarray], float]:
    """Return the outputs by name, and the median seconds per image."""
    outputs: list[dict[str, np.ndarray]] = []
    durations = []
    with track_progress("Checking the export", len(loaders)) as advance:
        for batch_loaders in split_into_batches(loaders, batch_size):
            pixels = _load_batch(batch_loaders)
            if not outputs:
                run(pixels)  # warm-up: the first call is slower
            start_time = time.perf_counter()
            outputs.append(run(pixels))
            durations.append((time.perf_counter() - start_time) / len(pixels))
            advance(len(pixels))
    outputs_by_name = {name: np.concatenate([batch[name] for batch in outputs]) for name in outputs[0]}
    return outputs_by_name, statistics.median(durations)


def _list_calibration_loaders(predictor: Predictor) -> list[PixelLoader]:
    try:
        root, samples = load_run_samples(predictor)
    except UserError as error:
        raise UserError(
            t"{Argument('full_int8')} calibrates on training images, but the data of {predictor.path} was not found. "
            t"Export from a run directory whose data is available, or use {Argument('int8')}."
        ) from error
    train_samples = sorted((sample for sample in samples if sample.split == "train"), key=lambda sample: sample.digest)
    return [partial(_load_sample, predictor, root, sample) for sample in train_samples[:CALIBRATION_IMAGE_COUNT]]


def _load_sample(predictor: Predictor, root: Path, sample: Sample) -> np.ndarray:
    return predictor.load_pixels(read_verified_bytes(root, sample))


def _load_verification_set(predictor: Predictor, image_directory: Path | None, max_count: int) -> _VerificationSet:
    if image_directory:
        paths: list[ImageInput] = list(islice(expand_image_paths([image_directory]), max_count))
        if not paths:
            raise UserError(
                t"Found no image in {image_directory}. Pass a directory of images, or omit {Argument('images')}."
            )
        return _embed_images(predictor, paths, f"images from {image_directory}")
    try:
        return _load_run_images(predictor, max_count)
    except UserError:
        from sklearn.datasets import load_sample_images

        crops = [crop for image in load_sample_images().images for crop in (image, *np.array_split(image, 3, 1))]
        return _embed_images(predictor, crops, "crops of two stock images, as the run's data is not available")


def _embed_images(predictor: Predictor, images: list[ImageInput], description: str) -> _VerificationSet:
    loaders: list[PixelLoader] = [partial(predictor.load_pixels, image) for image in images]
    batches = split_into_batches(loaders, predictor.engine.batch_size)
    features = np.concatenate([predictor.engine.embed([load() for load in batch]) for batch in batches])
    return _VerificationSet(description, loaders, features)


def _load_run_images(predictor: Predictor, max_count: int) -> _VerificationSet:
    root, all_samples = load_run_samples(predictor)
    split = next(name for name in ("test", "val", "train") if any(sample.split == name for sample in all_samples))
    split_samples = (sample for sample in all_samples if sample.split == split)
    samples = sorted(split_samples, key=lambda sample: sample.digest)[:max_count]
    for sample in samples:
        read_verified_bytes(root, sample)  # the file may be missing although its features are cached

    with open_cache(predictor.config) as cache:
        extractor = predictor.create_feature_extractor(root, cache)
        features = extractor.compute_features(samples, title="Running the checkpoint")
    loaders: list[PixelLoader] = [partial(_load_sample, predictor, root, sample) for sample in samples]
    return _VerificationSet(f"the run's {split} images", loaders, features, [sample.label for sample in samples])
