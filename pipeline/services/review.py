"""Build the review page: the disputed labels, and the new images that are most informative to label."""

from pathlib import Path, PurePath

import numpy as np

from pipeline.analysis.active_learning import project_features, select_labelling_order
from pipeline.common.cache import Cache, open_cache
from pipeline.common.errors import UserError, format_command, format_list
from pipeline.common.logging import logger, track_progress
from pipeline.common.parallel import CPU_COUNT, split_into_batches
from pipeline.data.corrections import read_corrections
from pipeline.data.manifest import Sample
from pipeline.data.readers.layouts import check_outside_data, get_data_root
from pipeline.data.scan import ImageMetadata, scan_images
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.inference.predictor import InferenceResult, Predictor, expand_image_paths
from pipeline.reporting.formatting import format_count, get_display_root
from pipeline.reporting.label_issues import LABEL_ISSUES_FILE, read_disputed_labels
from pipeline.reporting.page import check_replaceable
from pipeline.reporting.review import ReviewItem, ReviewQueue, write_review_page
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.correction_history import list_correction_tables
from pipeline.runs.directory import RunDirectory

TOP_CLASS_COUNT = 5


def create_review_page(
    run_path: Path, image_paths: list[Path], limit: int = 200, output_path: Path | None = None
) -> Path:
    """Write a page with up to `limit` images per queue, and return its path: by default review.html in the run."""
    output_path = output_path or run_path / "review.html"
    run_directory = RunDirectory(run_path)
    checkpoint = run_directory.read_trained_checkpoint()
    source = run_directory.get_data_source() or Path(checkpoint.state.source)
    if not source.exists():
        command = format_command("train", "DATA", "--run", run_path)
        raise UserError(f"The run's data is no longer at {source}. Give its new path first: {command}")
    check_outside_data(output_path, source, "out")
    check_replaceable(output_path)
    has_label_issues = (run_path / LABEL_ISSUES_FILE).exists()
    if not image_paths and not has_label_issues:
        command = format_command("report", run_path)
        raise UserError(f"{run_path} has no {LABEL_ISSUES_FILE} yet. Write it with: {command}")

    root = get_data_root(source)
    table_paths = [str(path) for path in list_correction_tables(run_directory.path, checkpoint.state.config)]
    decided_paths = {(root / path).resolve() for path in read_corrections(table_paths)}
    queues = []
    if image_paths:
        queues.append(_create_new_image_queue(Predictor(run_path), checkpoint, image_paths, decided_paths, limit))
    if has_label_issues:
        disputed_rows = read_disputed_labels(run_path)
        queues.append(_create_label_issue_queue(disputed_rows, checkpoint, source, root, decided_paths, limit))
    write_review_page(output_path, run_path, checkpoint, queues)
    queue_sizes = ", ".join(f"{queue.title}: {len(queue.items):,}" for queue in queues)
    logger.info(f"Open the page in a browser. {queue_sizes}.")
    return output_path


def _create_label_issue_queue(
    rows: list[dict[str, str]], checkpoint: Checkpoint, source: Path, root: Path, decided_paths: set[Path], limit: int
) -> ReviewQueue:
    """Images that were decided in an earlier round come last."""
    title = "Labels to check"
    if not rows:
        return ReviewQueue(title, "The model disagrees with no label.", [])
    test_paths = {sample.path for sample in checkpoint.samples if sample.split == "test"}
    reviewed_paths = {row["path"] for row in rows if decided_paths and (root / row["path"]).resolve() in decided_paths}
    items = []
    for row in sorted(rows, key=lambda row: row["path"] in reviewed_paths)[:limit]:
        path = row["path"]
        notes = []
        if path in test_paths:
            notes.append("Test image.")
        if path in reviewed_paths:
            notes.append("Decided in an earlier round.")
        items.append(ReviewItem(path, root / path, path, row["label"], row["suggested"], note=" ".join(notes)))
    description = (
        f"The model disagrees with {len(rows):,} of the {len(checkpoint.samples):,} labels. The likeliest wrong labels "
        "come first, so stop when you find mostly the model's own mistakes. "
    )
    if len(rows) > limit:
        description += f"These are the first {limit:,}; --limit shows more, and {LABEL_ISSUES_FILE} has all. "
    description += f"Paths start from {get_display_root(source)}."
    return ReviewQueue(title, description, items)


def _create_new_image_queue(
    predictor: Predictor, checkpoint: Checkpoint, image_paths: list[Path], decided_paths: set[Path], limit: int
) -> ReviewQueue:
    with open_cache(predictor.config) as cache:
        samples = _find_unlabelled_samples(image_paths, checkpoint.samples, decided_paths, cache)
        # Features are cached, so that the next review and the next training run do not recompute them.
        extractor = predictor.create_feature_extractor(Path(), cache)
        selected_samples = _select_informative_samples(predictor, extractor, samples, limit)
        results = predictor.infer_samples(extractor, selected_samples)
    root = find_common_directory([Path(sample.path) for sample in selected_samples])
    items = [_create_item(predictor, sample, result, root) for sample, result in zip(selected_samples, results)]
    description = (
        "Those most worth labelling come first: the model is unsure of them or has seen nothing like them, and they "
        "are unlike each other. So expect its suggestions to be wrong more often than usual. "
    )
    if len(samples) > limit:
        description += f"These are {limit:,} of {len(samples):,}; --limit shows more. "
    if root:
        description += f"Paths start from {root}."
    return ReviewQueue("New images", description, items)


def find_common_directory[P: PurePath](file_paths: list[P]) -> P | None:
    """Return the deepest directory that holds every file, or None if they are on different drives."""
    parents = file_paths[0].parents
    return next((parent for parent in parents if all(path.is_relative_to(parent) for path in file_paths)), None)


def _select_informative_samples(
    predictor: Predictor, extractor: FeatureExtractor, samples: list[Sample], limit: int
) -> list[Sample]:
    """Return up to `limit` samples in labelling order. Only projected features are held, to bound memory."""
    projections = []
    uncertainties = []
    is_unfamiliar = []
    with track_progress("Looking at new images", len(samples)) as advance:
        for batch in split_into_batches(samples, 64 * CPU_COUNT):
            results = predictor.infer_samples(extractor, batch)
            projections.append(project_features(np.array([result.features for result in results])))
            uncertainties.append(predictor.compute_uncertainties(np.array([result.outputs for result in results])))
            is_unfamiliar += [result.familiar is not None and not result.familiar for result in results]
            advance(len(batch))
    order = select_labelling_order(
        np.concatenate(projections), np.concatenate(uncertainties), np.array(is_unfamiliar), limit
    )
    return [samples[index] for index in order]


def _find_unlabelled_samples(
    image_paths: list[Path], run_samples: list[Sample], decided_paths: set[Path], cache: Cache
) -> list[Sample]:
    """Return one sample per readable image whose content the run neither has nor has excluded."""
    paths = [str(path.absolute()) for path in expand_image_paths([path.resolve() for path in image_paths])]
    scans = dict(zip(paths, scan_images(Path(), paths, cache)))
    metadata_by_path = {path: scan for path, scan in scans.items() if isinstance(scan, ImageMetadata)}
    if failures := [f"{path} ({reason})" for path, reason in scans.items() if path not in metadata_by_path]:
        logger.info(f"Skipped {format_count(len(failures), 'file')}: {format_list(failures)}")
    if not metadata_by_path:
        raise UserError(f"Found no readable image in {format_list(map(str, image_paths))}.")

    seen_digests = {sample.digest for sample in run_samples}
    seen_digests |= {scan.digest for path, scan in metadata_by_path.items() if Path(path).resolve() in decided_paths}
    samples = []
    for path, metadata in metadata_by_path.items():
        if metadata.digest not in seen_digests:
            seen_digests.add(metadata.digest)
            samples.append(Sample(path, "", digest=metadata.digest, aspect=metadata.width / metadata.height))
    if not samples:
        raise UserError(
            f"The run already has, or has excluded, every image in {format_list(map(str, image_paths))}. "
            "Give other images, or none to check the run's own labels."
        )
    if skipped_count := len(metadata_by_path) - len(samples):
        logger.info(
            f"Skipped {format_count(skipped_count, 'image')} that the run already has or has excluded, "
            "or that repeat another."
        )
    return samples


def _create_item(predictor: Predictor, sample: Sample, result: InferenceResult, root: Path | None) -> ReviewItem:
    prediction = predictor.create_prediction(None, result, TOP_CLASS_COUNT)
    file_path = Path(sample.path)
    return ReviewItem(
        path=sample.path,
        file_path=file_path,
        display_name=file_path.relative_to(root).as_posix() if root else sample.path,
        label=None,
        suggested_label=prediction.label,
        confidence_text="" if prediction.probability is None else f"{prediction.probability:.0%}",
        top_classes=[choice.label for choice in prediction.top],
        note="Unlike its training images." if prediction.familiar is False else "",
    )
