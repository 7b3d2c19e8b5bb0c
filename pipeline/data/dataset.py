"""Loading of a data source as a dataset of readable, labelled images."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.common.cache import Cache
from pipeline.common.errors import Setting, UserError, format_list
from pipeline.config import Config, DataConfig
from pipeline.data.anomalies import check_normal_images, merge_anomaly_labels
from pipeline.data.bit_depth import choose_bit_depth
from pipeline.data.corrections import LabelChange, apply_corrections, read_corrections
from pipeline.data.duplicates import find_near_duplicates
from pipeline.data.manifest import ExcludedSample, Manifest, Sample
from pipeline.data.readers.layouts import read_manifest
from pipeline.data.scan import ImageMetadata, describe_ignored_pages, scan_images
from pipeline.tasks import LABEL_SEPARATOR, Task, create_task

_HELD_OUT_SPLITS = ("val", "test")
_TRAINING_COPY_REASON = "a training copy of a validation or test image"


@dataclass
class Dataset(Manifest):
    """A manifest whose samples are readable, have one label each and are sorted by path."""

    image_metadata: list[ImageMetadata] = field(default_factory=list)
    """Parallel to `samples`."""
    near_duplicate_pairs: list[tuple[int, int]] | None = None
    """The cached result of `get_near_duplicates`."""
    label_changes: list[LabelChange] = field(default_factory=list)

    @property
    def task(self) -> Task:
        return create_task(self.choices["task"], [sample.label for sample in self.samples], self.target_name)

    def get_near_duplicates(self) -> list[tuple[int, int]]:
        """Return the index pairs of near-duplicate samples."""
        if self.near_duplicate_pairs is None:
            self.near_duplicate_pairs = find_near_duplicates(self.image_metadata)
        return self.near_duplicate_pairs

    def exclude_samples(self, reason_by_index: Mapping[int, str]) -> Dataset:
        """Return a copy without the samples at these indices. They do not count towards `data.max_lost_fraction`."""
        remaining_indices = [index for index in range(len(self.samples)) if index not in reason_by_index]
        index_map = {old_index: new_index for new_index, old_index in enumerate(remaining_indices)}
        pairs = self.near_duplicate_pairs
        if pairs:
            pairs = [(index_map[left], index_map[right]) for left, right in pairs if {left, right} <= index_map.keys()]
        newly_excluded = [
            ExcludedSample(self.samples[index].path, reason, labelled=False)
            for index, reason in sorted(reason_by_index.items())
        ]
        return replace(
            self,
            samples=[self.samples[index] for index in remaining_indices],
            image_metadata=[self.image_metadata[index] for index in remaining_indices],
            near_duplicate_pairs=pairs,
            excluded=self.excluded + newly_excluded,
        )


def load_dataset(source: Path, config: Config, cache: Cache, strict: bool = True) -> Dataset:
    """Return the readable images of `source`, with only the splits that `source` itself defines.

    Decodes every file that `cache` has no metadata for. Unless `strict`, the settings may name absent classes.
    """
    corrections = read_corrections(config.data.corrections)
    manifest = read_manifest(source, config.data, config.task, strict, corrections.keys())
    label_changes, corrected_labels = apply_corrections(manifest, corrections, config.data)
    apply_split_settings(manifest, config.data)
    if manifest.choices["task"] == "anomaly":
        merge_anomaly_labels(manifest, config.data, strict)
        corrected_labels = {sample.path: sample.label for sample in manifest.samples if sample.path in corrected_labels}
    listed_samples = sorted(set(manifest.samples))
    dataset = Dataset(**vars(replace(manifest, samples=[])), label_changes=label_changes)
    scan_results = scan_images(manifest.root, [sample.path for sample in listed_samples], cache)
    _add_readable_samples(dataset, listed_samples, scan_results, corrected_labels)
    _summarize_decoding(dataset, config.data)
    if dataset.samples and not dataset.target_name:
        listed_classes = create_task(dataset.choices["task"], [sample.label for sample in listed_samples]).classes
        if empty_classes := sorted(set(listed_classes) - set(dataset.task.classes)):
            dataset.notes.append(
                f"Every image of {format_list(map(repr, empty_classes))} is left out, so there is no such class."
            )
    return dataset


def apply_split_settings(manifest: Manifest, config: DataConfig) -> None:
    """Apply `data.predefined_splits` and `data.group_pattern` to the samples of `manifest`, in place."""
    if config.predefined_splits == "ignore" and any(sample.split for sample in manifest.samples):
        manifest.samples = [sample._replace(split="") for sample in manifest.samples]
        manifest.notes.append("The data's own splits are discarded, because data.predefined_splits is 'ignore'.")
    if config.group_pattern:
        pattern = re.compile(config.group_pattern)
        manifest.samples = [sample._replace(group=_match_group(pattern, sample.path)) for sample in manifest.samples]


def _match_group(pattern: re.Pattern[str], path: str) -> str:
    """Return the capture group of `pattern` in the file's name or, if `pattern` has a slash, in its path; or ""."""
    match = pattern.search(path if "/" in pattern.pattern else path.rpartition("/")[2])
    return (match and match[1]) or ""


def _add_readable_samples(
    dataset: Dataset, samples: list[Sample], scan_results: list[ImageMetadata | str], corrected_labels: dict[str, str]
) -> None:
    """Append each of `samples` to `dataset.samples` or to `dataset.excluded`.

    Identical files must have one label. A correction of one of them, in `corrected_labels` by path, applies to all.
    """
    digest_by_path = {
        sample.path: result.digest for sample, result in zip(samples, scan_results) if isinstance(result, ImageMetadata)
    }
    corrected_by_digest = {
        digest_by_path[path]: label for path, label in corrected_labels.items() if path in digest_by_path
    }
    label_by_digest = dict(corrected_by_digest)
    conflicts_by_digest: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        digest = digest_by_path.get(sample.path)
        if digest and digest not in corrected_by_digest:
            first_label = label_by_digest.setdefault(digest, sample.label)
            if first_label != sample.label:
                conflicts_by_digest[digest] |= {first_label, sample.label}
    for sample, result in zip(samples, scan_results):
        if isinstance(result, str):
            dataset.excluded.append(ExcludedSample(sample.path, result))
            continue
        conflicting_labels = conflicts_by_digest.get(result.digest)
        if conflicting_labels and not dataset.merges_labels:
            reason = f"one picture under two labels ({format_list(sorted(conflicting_labels))})"
            dataset.excluded.append(ExcludedSample(sample.path, reason))
            continue
        label = _merge_labels(conflicting_labels) if conflicting_labels else label_by_digest[result.digest]
        if result.digest in corrected_by_digest and label != sample.label:
            dataset.label_changes.append(LabelChange(sample.path, sample.label, label, sample.split))
        aspect = round(result.width / result.height, 4)
        dataset.samples.append(Sample(sample.path, label, sample.split, sample.group, result.digest, aspect))
        dataset.image_metadata.append(result)


def _merge_labels(labels: set[str]) -> str:
    return LABEL_SEPARATOR.join(sorted({name for label in labels for name in label.split(LABEL_SEPARATOR)} - {""}))


def _summarize_decoding(dataset: Dataset, config: DataConfig) -> None:
    """Choose the scale of 16-bit files, and note what decoding omits."""
    metadata_by_path = {sample.path: metadata for sample, metadata in zip(dataset.samples, dataset.image_metadata)}
    used_bits_by_path = {path: metadata.used_bits for path, metadata in metadata_by_path.items()}
    bit_depth, notes = choose_bit_depth(used_bits_by_path, config.bit_depth)
    if bit_depth:
        dataset.choices["data.bit_depth"] = bit_depth
    dataset.notes += notes + describe_ignored_pages(metadata_by_path)


def find_training_copies(dataset: Dataset, config: DataConfig) -> tuple[dict[int, str], list[str]]:
    """Find duplicates of the images that the data source holds out.

    Returns the exclusion reason by sample index, and notes for the user.
    """
    samples = dataset.samples
    held_out_digests = {sample.digest for sample in samples if sample.split in _HELD_OUT_SPLITS}
    if config.training_copies == "keep" or config.train_per_class or not held_out_digests:
        return {}, []
    held_out_paths = _find_original_paths(dataset, config, _HELD_OUT_SPLITS)
    test_paths = _find_original_paths(dataset, config, ("test",))
    reason_by_index = {}
    for index, sample in enumerate(samples):
        if sample.split not in _HELD_OUT_SPLITS and sample.digest in held_out_paths:
            reason_by_index[index] = f"{_TRAINING_COPY_REASON} ({held_out_paths[sample.digest]})"
        elif sample.split == "val" and sample.digest in test_paths:  # a linear probe is fitted on these too
            reason_by_index[index] = f"a validation copy of a test image ({test_paths[sample.digest]})"
    near_duplicate_count = sum(samples[index].digest not in held_out_digests for index in reason_by_index)
    notes = []
    if near_duplicate_count > (len(samples) - len(held_out_digests)) / 10:
        notes.append(
            f"{near_duplicate_count:,} training images are left out as near copies of held-out ones. If they are "
            "distinct images that only look alike, keep them with data.near_duplicates=ignore."
        )
    return reason_by_index, notes


def _find_original_paths(dataset: Dataset, config: DataConfig, splits: tuple[str, ...]) -> dict[str, str]:
    """Map the digest of each image in `splits`, and of each of its near duplicates, to that image's path."""
    samples = dataset.samples
    exact_paths = {sample.digest: sample.path for sample in samples if sample.split in splits}
    original_paths = dict(exact_paths)
    if config.near_duplicates == "together":
        for pair in dataset.get_near_duplicates():
            for copy_index, original_index in (pair, pair[::-1]):
                if path := exact_paths.get(samples[original_index].digest):
                    original_paths.setdefault(samples[copy_index].digest, path)
    return original_paths


def check_lost_fraction(dataset: Dataset, config: DataConfig) -> None:
    """Raise `UserError` if more than `data.max_lost_fraction` of the labelled images are excluded."""
    lost_samples = [entry for entry in dataset.excluded if entry.labelled]
    total_count = len(lost_samples) + len(dataset.samples)
    examples = "".join(f"\n  {entry.path}: {entry.reason}" for entry in lost_samples[:3])
    if lost_samples and not dataset.samples:
        raise UserError(f"None of the {total_count:,} labelled images can be used:{examples}")
    if len(lost_samples) > config.max_lost_fraction * total_count:
        is_rest_trainable = dataset.target_name or len({sample.label for sample in dataset.samples}) >= 2
        alternative = t", or continue with {Setting('data.max_lost_fraction', 1)}" if is_rest_trainable else t""
        raise UserError(
            t"{len(lost_samples):,} of {total_count:,} labelled images cannot be used, which is over "
            t"{config.max_lost_fraction:.0%}:{examples}\n`stagefit inspect` lists them. Fix them" + alternative + t"."
        )


def check_trainable(dataset: Dataset, config: DataConfig) -> None:
    """Raise `UserError` unless `dataset` has two classes, training images for every class and validation images."""
    check_lost_fraction(dataset, config)
    if dataset.choices["task"] == "anomaly":
        check_normal_images(dataset.samples)
        return
    labels = sorted({sample.label for sample in dataset.samples})
    if len(labels) < 2 and not (labels and dataset.target_name):  # the task itself rejects a constant target
        description = f"only one class, {labels[0]!r}" if labels else "no class"
        raise UserError(f"The data has {description}. A classifier needs at least two: put each in its own directory.")
    task = dataset.task

    def get_classes(labels: Iterable[str]) -> set[str]:
        return {name for label in labels for name in task.split_label(label)}

    train_labels = {sample.label for sample in dataset.samples if sample.split == "train"}
    missing_classes = sorted(get_classes(labels) - get_classes(train_labels))
    if missing_classes or not train_labels:
        description = f"the class {format_list(map(repr, missing_classes))}" if missing_classes else "a label"
        message = (
            t"No training image has {description}. Add images, exclude the class with data.exclude, "
            t"or merge it into another with data.rename."
        )
        if config.predefined_splits == "keep" and not config.train_per_class:  # drawn splits never lack a class
            hint = Setting("data.predefined_splits", "ignore")
            message += t" The data's own splits hold out all of its images; {hint} draws new splits."
        if any(entry.reason.startswith(_TRAINING_COPY_REASON) for entry in dataset.excluded):
            hint = Setting("data.training_copies", "keep")
            message += t" Training copies of held-out images were left out; {hint} keeps them."
        raise UserError(message)
    if not any(sample.split == "val" for sample in dataset.samples):
        raise UserError(
            t"No image is left for validation: every class needs a training image, a group is never divided, and a "
            t"group that the initial weights were trained on stays in training. Add more images or groups. If distinct "
            t"images look nearly alike, allow them in different splits with "
            t"{Setting('data.near_duplicates', 'ignore')}."
        )
