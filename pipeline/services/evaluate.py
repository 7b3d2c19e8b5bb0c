"""`stagefit evaluate`: scores a saved model on its run's images, or on another labelled dataset."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pipeline.analysis.scoring import compute_outputs, find_seen_splits, score_unseen_groups
from pipeline.common.cache import open_cache
from pipeline.common.errors import Argument, UserError, format_command, format_list
from pipeline.common.logging import logger
from pipeline.config.loading import ConfigOverrides, build_config
from pipeline.data.dataset import check_lost_fraction, load_dataset
from pipeline.data.groups import find_group_ids
from pipeline.data.manifest import SPLIT_NAMES, Sample
from pipeline.data.readers.layouts import get_data_root
from pipeline.inference.predictor import OVERRIDABLE_KEYS, Predictor
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.tasks.scores import Scores

_LEARNED_SPLITS = ("train", "val")


class _EvaluationData(NamedTuple):
    root: Path
    samples: list[Sample]
    group_ids: list[int]
    learned_group_ids: set[int]
    """The groups in which the model learned from some image."""


def evaluate_model(model_path: Path, source: Path | None, overrides: ConfigOverrides, split: str | None) -> Scores:
    """Score the model on `split` of `source`, and log a warning if it has seen some of the images.

    `source` defaults to the run's data. `split` defaults to "test" if there is one, and otherwise to "all".
    """
    if split not in (None, "all", *SPLIT_NAMES):
        raise UserError(f"Unknown split {split!r}: expected {', '.join(SPLIT_NAMES)} or all.")
    predictor = Predictor(model_path, {key: value for key, value in overrides.items() if key in OVERRIDABLE_KEYS})
    predictor.check_thresholds()
    data = _load_run_data(predictor) if source is None else _load_source_data(predictor, source, overrides)
    if split is None:
        split = "test" if _has_test_split(data.samples) else "all"
    indices = [index for index, sample in enumerate(data.samples) if split in ("all", sample.split)]
    samples = [data.samples[index] for index in indices]
    if not samples:
        raise UserError(t"There are no {split} images. Use {Argument('split', 'all')}.")
    _check_classes(predictor, samples)

    seen_splits = find_seen_splits(predictor, data.root, samples)
    seen_counts = Counter(seen_splits)
    for seen_split, verb in ("train", "trained"), ("val", "chosen"):
        if seen_counts[seen_split]:
            logger.warning(
                f"The model was {verb} on {seen_counts[seen_split]:,} of these {len(samples):,} images, "
                "so its scores are inflated."
            )
    group_ids = [data.group_ids[index] for index in indices]
    learned_group_ids = data.learned_group_ids | _select_learned_groups(group_ids, seen_splits)
    outputs = compute_outputs(predictor, data.root, samples)
    scores, unseen_scores = score_unseen_groups(predictor, samples, outputs, group_ids, learned_group_ids)
    return {
        "split": split,
        "trained_on": seen_counts["train"],
        "validated_on": seen_counts["val"],
        **scores,
        "unseen_groups": unseen_scores,
    }


def _select_learned_groups(group_ids: list[int], splits: list[str]) -> set[int]:
    return {group_id for group_id, split in zip(group_ids, splits) if split in _LEARNED_SPLITS}


def load_run_samples(predictor: Predictor) -> tuple[Path, list[Sample]]:
    """Return the data root and the samples of the run whose directory contains the model file."""
    root, checkpoint = _read_run(predictor)
    return root, checkpoint.samples


def _load_run_data(predictor: Predictor) -> _EvaluationData:
    root, checkpoint = _read_run(predictor)
    learned_group_ids = _select_learned_groups(checkpoint.group_ids, [sample.split for sample in checkpoint.samples])
    return _EvaluationData(root, checkpoint.samples, checkpoint.group_ids, learned_group_ids)


def _read_run(predictor: Predictor) -> tuple[Path, Checkpoint]:
    run_directory = RunDirectory(predictor.path.parent)
    hint = f"Add the labelled images to the command: {format_command('evaluate', predictor.path, 'DATA')}"
    if not run_directory.last_path.exists():
        raise UserError(f"{predictor.path} is not in a run directory, so its data is not known. {hint}")
    checkpoint = run_directory.read_trained_checkpoint()
    source = run_directory.get_data_source() or Path(checkpoint.state.source)
    if not source.exists():
        raise UserError(f"The run's data is no longer at {source}. {hint}")
    return get_data_root(source), checkpoint


def _has_test_split(samples: list[Sample]) -> bool:
    return any(sample.split == "test" for sample in samples)


def _check_classes(predictor: Predictor, samples: list[Sample]) -> None:
    class_names = {name for sample in samples for name in predictor.task.split_label(sample.label)}
    if unknown_names := sorted(class_names - set(predictor.classes)):
        raise UserError(
            f"The model has no class {format_list(map(repr, unknown_names))}. "
            f"Its classes are {format_list(predictor.classes, 5)}.\n"
            "Exclude them with data.exclude, or map them with data.rename."
        )


def _load_source_data(predictor: Predictor, source: Path, overrides: ConfigOverrides) -> _EvaluationData:
    """If `source` is the model's own dataset, its samples get the run's splits."""
    run_source = RunDirectory(predictor.path.parent).get_data_source()
    reader_overrides: ConfigOverrides = {}
    if not run_source or run_source.resolve() != source.resolve():
        reader_overrides["data.corrections"] = []
    config = build_config(predictor.config.flatten(), reader_overrides, overrides, {"task": predictor.task.name})
    with open_cache(config) as cache:
        try:
            dataset = load_dataset(source, config, cache, strict=False)
        except UserError:
            if not config.data.group_column or "data.group_column" in overrides:
                raise
            # Other data need not have the training table's group column. Its groups are then inferred.
            config = build_config(config.flatten(), {"data.group_column": None})
            dataset = load_dataset(source, config, cache, strict=False)
    check_lost_fraction(dataset, config.data)
    if dataset.notes:
        logger.info(" ".join(dataset.notes))
    if dataset.excluded:
        descriptions = (f"{entry.path} ({entry.reason})" for entry in dataset.excluded)
        logger.warning(f"Left out {len(dataset.excluded):,}: {format_list(descriptions)}")
    samples = dataset.samples
    provenance = predictor.artifact.provenance
    match_near_duplicates = predictor.config.data.near_duplicates == "together"
    if not _has_test_split(samples) and 2 * len(samples) > len(provenance.digests):
        splits = provenance.find_splits(dataset.image_metadata, match_near_duplicates)
        if all(splits):
            samples = [sample._replace(split=split) for sample, split in zip(samples, splits)]
    group_ids = find_group_ids(dataset, config)
    seen_splits = predictor.artifact.seen_images.find_splits(dataset.image_metadata, match_near_duplicates)
    return _EvaluationData(dataset.root, samples, group_ids, _select_learned_groups(group_ids, seen_splits))
