"""Scoring a saved model on labelled images."""

from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any, cast

import numpy as np

from pipeline.analysis.paired_comparison import compare_paired_answers
from pipeline.common.cache import open_cache
from pipeline.common.logging import track_progress
from pipeline.common.parallel import CPU_COUNT, split_into_batches
from pipeline.data.manifest import Sample
from pipeline.data.scan import ImageMetadata, scan_images
from pipeline.inference.predictor import InferenceResult, Predictor
from pipeline.tasks import Task
from pipeline.tasks.intervals import GroupIds
from pipeline.tasks.scores import CrossValidationScores, Scores
from pipeline.tasks.scoring import score_outputs

_CROSS_VALIDATION_KEYS = (
    *("metric", "value", "interval", "images", "groups", "trivial"),
    *("mean_class_accuracy", "finds_small_classes", "roc_auc"),
)
_CROSS_VALIDATION_CLASS_KEYS = ("class", "images", "groups", "found")


def compute_results(predictor: Predictor, root: Path, samples: Sequence[Sample]) -> Iterator[InferenceResult]:
    """Yield the results of `predictor.stream_results`, using the feature cache."""
    with open_cache(predictor.config) as cache:
        extractor = predictor.create_feature_extractor(root, cache)
        for batch in split_into_batches(samples, 64 * CPU_COUNT):
            yield from predictor.infer_samples(extractor, batch)


def compute_outputs(predictor: Predictor, root: Path, samples: Sequence[Sample]) -> np.ndarray:
    """Return the same (images, outputs) array as `predictor.outputs`, using the feature cache."""
    outputs = np.zeros((len(samples), len(predictor.classes)), predictor.task.objective.output_dtype)
    with track_progress("Evaluating", len(samples)) as advance:
        for index, result in enumerate(compute_results(predictor, root, samples)):
            outputs[index] = result.outputs
            advance(1)
    return outputs


def compute_scores(
    predictor: Predictor, samples: Sequence[Sample], outputs: np.ndarray, group_ids: GroupIds | None = None
) -> Scores:
    targets = predictor.task.encode_targets([sample.label for sample in samples])
    recalls = predictor.config.predict.recall
    return score_outputs(predictor.task, outputs, targets, predictor.calibration, recalls, group_ids)


def score_unseen_groups(
    predictor: Predictor,
    samples: Sequence[Sample],
    outputs: np.ndarray,
    group_ids: Sequence[int],
    seen_group_ids: Set[int],
) -> tuple[Scores, Scores | None]:
    """Return the scores of all `samples` and, if only some are in `seen_group_ids`, those of the others."""
    scores = compute_scores(predictor, samples, outputs, group_ids)
    unseen_indices = [index for index, group_id in enumerate(group_ids) if group_id not in seen_group_ids]
    scores["shared_group_images"] = len(samples) - len(unseen_indices)
    if len(unseen_indices) in (0, len(samples)):
        return scores, None
    unseen_samples = [samples[index] for index in unseen_indices]
    unseen_group_ids = [group_ids[index] for index in unseen_indices]
    return scores, compute_scores(predictor, unseen_samples, outputs[unseen_indices], unseen_group_ids)


def score_out_of_fold(
    task: Task, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None
) -> CrossValidationScores:
    """Score out-of-fold `logits`, ignoring `predict.recall`."""
    calibration = task.objective.calibrate(logits, targets, group_ids)
    outputs = task.objective.compute_outputs(logits, calibration.temperature)
    scores = score_outputs(task, outputs, targets, calibration, {}, group_ids, is_out_of_fold=True)
    keys = (*_CROSS_VALIDATION_KEYS, task.metric, f"{task.metric}_interval")
    summary = {key: scores.get(key) for key in keys if key in scores}
    if class_rows := scores.get("per_class"):
        summary["per_class"] = [{key: row[key] for key in _CROSS_VALIDATION_CLASS_KEYS} for row in class_rows]
    summary["never_found"] = [
        {"class": row["class"], "images": row["images"]}
        for row in scores.get("per_class", [])
        if row["images"] and not row["found"]
    ]
    return cast(CrossValidationScores, summary)


def find_seen_splits(predictor: Predictor, root: Path, samples: Sequence[Sample]) -> list[str]:
    """Return the split in which the model saw each image or a duplicate of it: "train", "val", "test" or ""."""
    with open_cache(predictor.config) as cache:
        scan_results = scan_images(root, [sample.path for sample in samples], cache)
    readable_images = [result for result in scan_results if isinstance(result, ImageMetadata)]
    match_near_duplicates = predictor.config.data.near_duplicates == "together"
    splits = iter(predictor.artifact.seen_images.find_splits(readable_images, match_near_duplicates))
    return [next(splits) if isinstance(result, ImageMetadata) else "" for result in scan_results]


def compare_with_previous(
    previous: Predictor, current: Predictor, root: Path, test_samples: Sequence[Sample], group_ids: Sequence[int]
) -> dict[str, Any] | None:
    """Compare on the test groups that `previous` did not learn from. Return None if there is none or tasks differ."""
    seen_splits = find_seen_splits(previous, root, test_samples)
    seen_group_ids = {group_id for group_id, split in zip(group_ids, seen_splits) if split in ("train", "val")}
    samples = [sample for sample, group_id in zip(test_samples, group_ids) if group_id not in seen_group_ids]
    if not samples or previous.task.name != current.task.name:
        return None
    old_answers = previous.decode_answers(compute_outputs(previous, root, samples))
    new_answers = current.decode_answers(compute_outputs(current, root, samples))
    labels = [sample.label for sample in samples]
    unseen_group_ids = [group_id for group_id in group_ids if group_id not in seen_group_ids]
    comparison = compare_paired_answers(current.task, labels, old_answers, new_answers, unseen_group_ids)
    return comparison | {"left_out": len(test_samples) - len(samples)}
