"""A run before its first step: the data, read and split in view of what the initial weights have seen."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.common.cache import Cache, open_cache
from pipeline.common.errors import Argument, Setting, UserError
from pipeline.common.logging import logger
from pipeline.config import STAGE_INDICES, Config, ConfigScope, filter_keys_by_scope
from pipeline.config.loading import ConfigOverrides, build_config, read_config_file
from pipeline.data.audit import AuditReport, audit_dataset, format_audit_summary, list_audit_problems
from pipeline.data.dataset import Dataset, check_lost_fraction, check_trainable, load_dataset
from pipeline.data.groups import GroupHistory
from pipeline.data.manifest import SPLIT_NAMES, ExcludedSample, Sample
from pipeline.data.provenance import SplitProvenance
from pipeline.data.readers.layouts import get_data_root
from pipeline.data.sampler import should_skip_augmentation
from pipeline.data.scan import THUMBNAIL_SIDE, ImageMetadata, scan_images
from pipeline.data.splits import split_dataset
from pipeline.models.artifact import read_model_artifact, read_model_metadata
from pipeline.models.hdf5 import Weights
from pipeline.models.registry import check_model_config
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.config_diff import filter_split_keys
from pipeline.runs.correction_history import replace_correction_tables
from pipeline.runs.dataset_diff import compute_dataset_fingerprint
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import RunState, StageState
from pipeline.tasks import create_task

_SPLIT_SIZE_TOLERANCE = 0.2


class UntrainableDataError(UserError):
    def __init__(self, cause: UserError, source: Path, excluded: list[ExcludedSample]) -> None:
        super().__init__(t"{cause}")
        self.source = source
        self.excluded = excluded


@dataclass(frozen=True)
class RunSetup:
    """A run that has its data and splits, but no model yet."""

    state: RunState
    samples: list[Sample]
    group_ids: list[int]
    audit_report: AuditReport
    provenance: SplitProvenance
    weights_path: Path | None
    """The model file to start from. None means pretrained or random weights."""
    inherited_provenance: SplitProvenance
    """The images that the weights in that file have seen."""

    def create_checkpoint(self, choices: dict[str, Any], architecture: str, weights: Weights) -> Checkpoint:
        state = self.state.replace_fields(choices=self.state.choices | choices)
        return Checkpoint(
            state, self.samples, self.group_ids, self.audit_report, self.provenance, architecture, weights
        )


def set_up_run(
    config: Config,
    overrides: ConfigOverrides,
    source: Path,
    weights_path: Path | None,
    previous_splits: SplitProvenance | None,
    correction_tables: list[Path],
) -> RunSetup:
    """Read, split and audit the data at `source`. It writes only to the cache.

    `overrides` are the settings that the command itself gives. `previous_splits` are kept wherever the data names none.
    """
    metadata = read_model_metadata(weights_path) if weights_path else None
    weights_config = metadata.config if metadata else config
    inherited_choices = _inherit_choices(config, weights_config)
    reading_config = replace_correction_tables(config.replace_settings(inherited_choices), correction_tables)
    with open_cache(config) as cache:
        unsplit_dataset = load_dataset(source, reading_config, cache)
        seen = SplitProvenance()
        history = GroupHistory()
        if model_path := weights_path if metadata else _find_backbone_model_file(config):
            seen = _read_provenance(model_path, unsplit_dataset, cache)
            history = _read_group_history(model_path, seen, unsplit_dataset, cache)
    if unsplit_dataset.choices["task"] == "anomaly":
        config = _apply_anomaly_preset(config, overrides)
    try:
        check_lost_fraction(unsplit_dataset, config.data)
        dataset, group_ids, group_summary = split_dataset(unsplit_dataset, config, seen, previous_splits, history)
        if seen.digests:
            _check_split_settings(config, weights_config, overrides, unsplit_dataset, dataset)
        check_trainable(dataset, config.data)
    except UserError as error:
        raise UntrainableDataError(error, source, unsplit_dataset.excluded) from None
    audit_report = audit_dataset(dataset, group_summary)
    logger.info("\n  ".join([format_audit_summary(audit_report), *list_audit_problems(audit_report)]))
    test_labels = [sample.label for sample in dataset.samples if sample.split == "test"]
    fit_labels = [sample.label for sample in dataset.samples if sample.split != "test"]
    choices = inherited_choices | dataset.choices
    train_count = sum(sample.split == "train" for sample in dataset.samples)
    if should_skip_augmentation(config, train_count):
        logger.info("So many images need no augmentation for so few epochs. augment.views=2 turns it on.")
        choices["augment.views"] = 0
    state = RunState(
        config=config,
        task=create_task(dataset.choices["task"], fit_labels, dataset.target_name, test_labels),
        source=str(source),
        choices=choices,
        stages={0: StageState(finished=True)} if weights_path else {},
        started_fine_tuned=bool(metadata and metadata.tuned),
        data_fingerprint=compute_dataset_fingerprint(unsplit_dataset),
    )
    provenance = seen.add_images(dataset.image_metadata, [sample.split for sample in dataset.samples])
    return RunSetup(state, dataset.samples, group_ids, audit_report, provenance, weights_path, seen)


def _apply_anomaly_preset(config: Config, overrides: ConfigOverrides) -> Config:
    """Return a config with one solved stage. Where the stages are the default ones, it is that of `anomaly`."""

    def is_one_solved_stage(candidate: Config) -> bool:
        stages = [candidate.get_stage(index) for index in STAGE_INDICES]
        return [stage.method for stage in stages if stage.epochs] == ["ridge"]

    if is_one_solved_stage(config):
        return config
    preset = {key: value for key, value in read_config_file("anomaly").items() if key not in overrides}
    config = build_config(config.flatten(), preset)
    if not is_one_solved_stage(config):
        raise UserError(
            t"The task is anomaly, which is solved in a single stage without gradient descent, but the settings ask "
            t"for other stages. Use {Argument('config', 'anomaly')}, and leave its stages unchanged."
        )
    check_model_config(config)
    return config


def _inherit_choices(config: Config, weights_config: Config) -> dict[str, Any]:
    """Return the initial weights' values of the model settings that `config` leaves to `auto`."""
    values = config.flatten()
    weights_values = weights_config.flatten()
    choices = {
        key: weights_values[key]
        for key in filter_keys_by_scope(values, ConfigScope.MODEL)
        if values[key] == "auto" and weights_values[key] != "auto"
    }
    settings = [
        str(Setting(key, choices[key])) for key in ("model.backbone", "data.size", "model.taps") if key in choices
    ]
    if settings:
        logger.info(f"Keeping what the starting weights were made for: {', '.join(settings)}.")
    return choices


def _check_split_settings(
    config: Config, weights_config: Config, overrides: ConfigOverrides, unsplit_dataset: Dataset, dataset: Dataset
) -> None:
    """Raise if the command changes a split setting that the initial weights' splits keep from taking effect."""
    values = config.flatten()
    weights_values = weights_config.flatten()
    changed_keys = [key for key in filter_split_keys(list(overrides)) if values[key] != weights_values[key]]
    if not changed_keys:
        return
    actual_counts = Counter(sample.split for sample in dataset.samples)
    expected_counts = Counter(sample.split for sample in split_dataset(unsplit_dataset, config).dataset.samples)
    for split in ("test", "val"):
        if abs(actual_counts[split] - expected_counts[split]) > max(1, _SPLIT_SIZE_TOLERANCE * expected_counts[split]):
            settings = " and ".join(str(Setting(key, values[key])) for key in changed_keys)
            raise UserError(
                t"{settings} would give {expected_counts[split]:,} {split} images. Images that the initial weights "
                t"have seen keep their splits, which gives {actual_counts[split]:,}.\nLeave the setting unchanged, or "
                t"start from fresh weights, without {Argument('from_run')} or {Argument('weights')}."
            )


def _find_backbone_model_file(config: Config) -> Path | None:
    """Return the file that `model.weights` names, if stagefit wrote it."""
    path = Path(config.model.weights).expanduser()
    with suppress(UserError):  # other formats, such as safetensors, have no record
        if config.model.weights.lower() not in ("pretrained", "random") and read_model_metadata(path):
            return path
    return None


def _read_group_history(model_path: Path, seen: SplitProvenance, dataset: Dataset, cache: Cache) -> GroupHistory:
    """Return the groups of the run whose directory contains `model_path`, restricted to the images in `seen`.

    A file that is no longer readable gets a blank thumbnail, so only its path and its declared group can link it.
    """
    run_directory = RunDirectory(model_path.parent)
    checkpoint = None
    with suppress(UserError):
        checkpoint = run_directory.read_checkpoint(with_weights=False)
    if not checkpoint:
        return GroupHistory()
    split_by_digest = {digest: SPLIT_NAMES[role] for digest, role in zip(seen.digests, seen.roles.tolist())}
    history = GroupHistory()
    for sample, group_id in zip(checkpoint.samples, checkpoint.group_ids):
        if split := split_by_digest.get(sample.digest):
            history.samples.append(sample._replace(split=split))
            history.group_ids.append(group_id)
    present_digests = {sample.digest for sample in dataset.samples}
    absent_samples = [sample for sample in history.samples if sample.digest not in present_digests]
    for sample in absent_samples:
        history.absent_images[sample.digest] = ImageMetadata(sample.digest, 1, 1, bytes(THUMBNAIL_SIDE**2 * 3))
    source = run_directory.get_data_source() or Path(checkpoint.state.source)
    if absent_samples and source.exists():
        for result in scan_images(get_data_root(source), [sample.path for sample in absent_samples], cache):
            if isinstance(result, ImageMetadata) and result.digest in history.absent_images:
                history.absent_images[result.digest] = result
    return history


def _read_provenance(weights_path: Path, dataset: Dataset, cache: Cache) -> SplitProvenance:
    """Return the images that a model file has seen.

    Format 1 records only digests. Its run's own files, or else their names, also identify re-encoded images.
    """
    provenance = read_model_artifact(weights_path, with_weights=False).provenance.add_sketches(dataset.image_metadata)
    if not provenance.digests:
        logger.warning(
            f"{weights_path} has no record of the images that it was trained on. If some are in this data, the test "
            "scores may be too high. The run's best.hdf5 has that record, as does an export with provenance."
        )
    if not provenance.unsketched_digests:
        return provenance
    with suppress(UserError):
        run_directory = RunDirectory(weights_path.parent)
        if checkpoint := run_directory.read_checkpoint(with_weights=False):
            source = run_directory.get_data_source() or Path(checkpoint.state.source)
            if source.exists():
                paths = [sample.path for sample in _filter_unsketched(checkpoint.samples, provenance)]
                scan_results = scan_images(get_data_root(source), paths, cache)
                provenance = provenance.add_sketches([item for item in scan_results if isinstance(item, ImageMetadata)])
            provenance = _add_images_by_name(provenance, _filter_unsketched(checkpoint.samples, provenance), dataset)
    return provenance


def _filter_unsketched(samples: list[Sample], provenance: SplitProvenance) -> list[Sample]:
    digests = provenance.unsketched_digests
    return [sample for sample in samples if sample.digest in digests]


def _add_images_by_name(provenance: SplitProvenance, seen_samples: list[Sample], dataset: Dataset) -> SplitProvenance:
    split_by_stem = {PurePosixPath(sample.path).with_suffix(""): sample.split for sample in seen_samples}
    image_metadata = []
    splits = []
    for sample, metadata in zip(dataset.samples, dataset.image_metadata):
        if split := split_by_stem.get(PurePosixPath(sample.path).with_suffix("")):
            image_metadata.append(metadata)
            splits.append(split)
    return provenance.add_images(image_metadata, splits)
