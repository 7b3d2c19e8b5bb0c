"""Inference of labels from file names."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from pipeline.common.errors import UserError, format_list
from pipeline.config import DataConfig
from pipeline.data.readers.directories import DIRECTORIES_LAYOUT, NAMES_LAYOUT, PathAnnotations
from pipeline.data.readers.name_patterns import could_be_class_name, parse_split, remove_split_words
from pipeline.data.readers.walk import get_basename, get_stem

_LABEL_PATTERN = re.compile(r"[\d\W_]*([^\d]*[^\W\d_])[\d\W_]*")  # cat.12, Great_Dane_3, 12_cat, cat (3)
# The default file names of cameras, phones and tools.
_GENERATED_NAME_PATTERN = re.compile(
    r"[a-z]|(mv)?img[a-z]?|imag|dsc[a-z]?|pxl|dji|gopr|pict?|cimg|sam|mg|wp|vid|frame|scan|tile|patch|crop|capture|"
    r"screen ?shot|untitled|download|copy|aug|snapshot|whatsapp.*"
)
_MIN_LABELLED_FRACTION = 0.95


def apply_file_name_labels(
    root: Path, images: list[str], annotations: PathAnnotations, data: DataConfig
) -> PathAnnotations:
    """Return the file names' annotations if `data` selects them or the directories give no classes.

    Otherwise return `annotations`, from the directories, extended in place with labels for held-out images.
    """
    if data.label_pattern:
        return _match_label_pattern(root, images, annotations.splits, data.label_pattern)
    if data.layout == "names":
        return _infer_name_labels(images, annotations.splits, force=True)
    class_names = set(annotations.labels.values())
    if data.layout == "auto":
        if len(class_names) > 1 or annotations.ambiguity_error:
            _record_name_conflict(root, annotations)
        elif (name_annotations := _infer_name_labels(images, annotations.splits)).labels:
            return name_annotations
    held_out_paths = [
        path for path, split in annotations.splits.items() if split != "train" and path not in annotations.labels
    ]
    labels = {
        path: label for path in held_out_paths if (label := remove_split_words(_parse_label(path))) in class_names
    }
    if labels and len(labels) >= _MIN_LABELLED_FRACTION * len(held_out_paths):
        annotations.labels |= labels
        annotations.notes.append(
            f"{len(labels):,} images outside the class directories are labelled by their file names."
        )
    return annotations


def _parse_label(path: str) -> str:
    match = _LABEL_PATTERN.fullmatch(get_stem(path))
    return match[1] if match else ""


def _match_label_pattern(root: Path, images: list[str], splits: dict[str, str], pattern: str) -> PathAnnotations:
    regex = re.compile(pattern)
    labels = {}
    for path in images:
        match = regex.search(path if "/" in pattern else get_basename(path))
        if match and match[1]:
            labels[path] = match[1]
    if images and not labels:
        raise UserError(f"data.label_pattern is {pattern!r}, which matches no image of {root}, such as {images[0]}.")
    return PathAnnotations(labels, splits, "file names")


def _infer_name_labels(images: list[str], splits: dict[str, str], force: bool = False) -> PathAnnotations:
    """Label each image with its file name, without the digits.

    Unless `force`, no labels are returned unless a few class names cover nearly all training images.
    """
    labels = {path: _parse_label(path) for path in images}
    split_by_label = {label: parse_split(label) for label in set(labels.values())}
    if len(set(split_by_label.values())) > 1 and all(split_by_label.values()):  # train_cat_1, test_cat_2
        splits = {path: split_by_label[label] for path, label in labels.items()} | splits
        base_names = {label: remove_split_words(label) for label in split_by_label}
        labels = {path: base_names[label] for path, label in labels.items()}
    counts = Counter(label for path, label in labels.items() if splits.get(path, "train") == "train")
    class_names = {label for label in counts if label}
    if not force:
        class_names = {label for label in class_names if counts[label] > 1 and _is_plausible_label(label)}
        labelled_count = sum(counts[label] for label in class_names)
        # A small data set may include two other images, such as a logo.
        min_count = min(_MIN_LABELLED_FRACTION * counts.total(), counts.total() - 2)
        if len(class_names) < 2 or labelled_count < max(min_count, 3 * len(class_names)):
            class_names = set()
    labels = {path: label for path, label in labels.items() if label in class_names}
    return PathAnnotations(labels, splits, "file names")


def _is_plausible_label(label: str) -> bool:
    return not _GENERATED_NAME_PATTERN.fullmatch(label.casefold()) and could_be_class_name(label)


def _record_name_conflict(root: Path, annotations: PathAnnotations) -> None:
    """If file name classes span several directories, add a note, or an error if the directories may be batches."""
    paths = list(annotations.labels)
    name_annotations = _infer_name_labels(paths[:: len(paths) // 2000 | 1], {})
    directories_by_label = defaultdict(set)
    for path, label in name_annotations.labels.items():
        directories_by_label[label].add(annotations.labels[path])
    spanning_count = sum(len(directories) > 1 for directories in directories_by_label.values())
    if spanning_count <= len(directories_by_label) / 2:
        return
    name_classes = format_list(name_annotations.get_class_names())
    if annotations.has_clear_classes():
        annotations.notes.append(
            f"The words in the file names ({name_classes}) are not used; {NAMES_LAYOUT} selects them."
        )
    elif not annotations.ambiguity_error:
        annotations.ambiguity_error = UserError(
            t"In {root}, the classes could be the directories ({format_list(annotations.get_class_names())}) or the "
            t"file names ({name_classes}). Choose with {DIRECTORIES_LAYOUT} or {NAMES_LAYOUT}."
        )
