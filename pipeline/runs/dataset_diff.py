"""Differences between the data as it is now and the data that a run began with."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.common.cache import Cache, compute_fingerprint, open_cache
from pipeline.common.errors import UserError, format_command, format_list
from pipeline.common.logging import logger
from pipeline.data.dataset import Dataset, load_dataset
from pipeline.data.manifest import Sample
from pipeline.data.scan import ImageMetadata, scan_images
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.correction_history import list_correction_tables, replace_correction_tables
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import InheritedFit

_MAX_INHERITED_CHANGE_FRACTION = 0.05


class DatasetDiff(NamedTuple):
    current_dataset: Dataset
    altered_paths: list[str]
    """The run's images that were removed, changed, relabelled or moved to a held-out split."""
    added_paths: list[str]
    has_changes: bool
    """Whether anything differs that a split or a label depends on."""


def compute_dataset_fingerprint(dataset: Dataset) -> str:
    rows = [(sample.path, sample.label, sample.split, sample.group, sample.digest) for sample in dataset.samples]
    return compute_fingerprint(rows).hex()


def compute_dataset_diff(
    checkpoint: Checkpoint, source: Path, run_directory: RunDirectory, requested_tables: Sequence[str] = ()
) -> DatasetDiff:
    """Read the data at `source`, with the corrections that `run_directory` keeps, and compare it with the run's."""
    state = checkpoint.state
    config = state.resolve_config()
    config = replace_correction_tables(config, list_correction_tables(run_directory.path, config, requested_tables))
    with open_cache(config) as cache:
        dataset = load_dataset(source, config, cache, strict=False)
        if compute_dataset_fingerprint(dataset) == state.data_fingerprint:
            return DatasetDiff(dataset, [], [], has_changes=False)
        current_splits = {(sample.path, sample.label, sample.digest): sample.split for sample in dataset.samples}
        missing_samples = []
        moved_samples = []
        for sample in checkpoint.samples:
            split = current_splits.get((sample.path, sample.label, sample.digest))
            if split is None:
                missing_samples.append(sample)
            elif split not in ("", "train", sample.split) and not config.data.train_per_class:
                moved_samples.append(sample)
        intact_samples = _find_skipped_but_intact(missing_samples, dataset, cache)
    altered_paths = sorted(sample.path for sample in missing_samples + moved_samples if sample not in intact_samples)
    known_paths = {sample.path for sample in checkpoint.samples}
    known_paths |= {entry["path"] for entry in checkpoint.audit_report["left_out"]}
    added_paths = [sample.path for sample in dataset.samples if sample.path not in known_paths]
    has_changes = bool(state.data_fingerprint or altered_paths or added_paths)
    return DatasetDiff(dataset, altered_paths, added_paths, has_changes)


def _find_skipped_but_intact(samples: list[Sample], dataset: Dataset, cache: Cache) -> set[Sample]:
    """Return the unchanged files that a new run would skip, for instance as masks. A begun run keeps using them."""
    skipped_paths = {entry.path for entry in dataset.excluded if not entry.labelled}
    skipped_samples = [sample for sample in samples if sample.path in skipped_paths]
    scan_results = scan_images(dataset.root, [sample.path for sample in skipped_samples], cache)
    return {
        sample
        for sample, metadata in zip(skipped_samples, scan_results)
        if isinstance(metadata, ImageMetadata) and metadata.digest == sample.digest
    }


def find_inherited_fit(previous: Checkpoint, samples: list[Sample]) -> InheritedFit | None:
    """Return what a run on `samples` need not compute again, if it has the settings and the classes of `previous`."""
    diagnosis = previous.state.diagnosis
    if not diagnosis or not diagnosis.hyperparameters:
        return None
    old_rows, new_rows = (
        {(sample.digest, sample.label) for sample in run_samples if sample.split != "test"}
        for run_samples in (previous.samples, samples)
    )
    changed_count = len({digest for digest, _ in old_rows ^ new_rows})
    if previous.state.inherited_fit:
        changed_count += previous.state.inherited_fit.changed_count
    if changed_count > _MAX_INHERITED_CHANGE_FRACTION * len(new_rows):
        return None
    return InheritedFit(
        hyperparameters=diagnosis.hyperparameters, learning_curve=diagnosis.learning_curve, changed_count=changed_count
    )


def load_unchanged_dataset(
    checkpoint: Checkpoint, source: Path, run_directory: RunDirectory, requested_tables: Sequence[str] = ()
) -> Dataset:
    """Return the data as it is now, or raise if one of the run's images was altered."""
    diff = compute_dataset_diff(checkpoint, source, run_directory, requested_tables)
    arguments = ["--from", run_directory.path, "--run", run_directory.get_next_free_path()]
    if requested_tables:
        arguments += ["--set", f"data.corrections={json.dumps(list(requested_tables))}"]
    retrain_command = format_command("train", source, *arguments)
    if diff.altered_paths:
        raise UserError(
            f"{len(diff.altered_paths):,} of the run's images have been changed, relabelled, moved or removed: "
            f"{format_list(diff.altered_paths)}.\n"
            f"Restore them, or train on the current data from this run's best weights: {retrain_command}"
        )
    if diff.added_paths:
        logger.warning(
            f"{len(diff.added_paths):,} images were added since the run began and are not used. "
            f"To use them: {retrain_command}"
        )
    return diff.current_dataset
