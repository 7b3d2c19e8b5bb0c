"""Inference of the task from the labels (one class, several classes or a number), and conversion of the labels."""

import functools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from pipeline.common.errors import Setting, UserError, format_list
from pipeline.config import DataConfig
from pipeline.data.labels import select_classes, select_multi_labels
from pipeline.data.manifest import ExcludedSample, Manifest, Sample
from pipeline.data.readers.locate import LocatedTable
from pipeline.data.readers.name_patterns import are_integers, normalize_name
from pipeline.tasks import LABEL_SEPARATOR
from pipeline.tasks.anomaly import find_normal_class

_CANDIDATE_SEPARATORS = "|;,+ "
_NUMBER_PATTERN = re.compile(
    r"([$€£]?)([-+]?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?) ?([^\W\d]{0,4}|%|°[CF]?)", re.IGNORECASE
)
_DIGIT_GROUPS_PATTERN = re.compile(
    r"(?<![\d.,])[1-9]\d{0,2}(?:(?:[ '’]\d{3})+|(?:,\d{3})+(?=\.)|(?:\.\d{3})+(?=,)|(?:,\d{3}){2,})(?!\d)"
)
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MIN_NUMERIC_FRACTION = 0.8
_MAX_INTEGER_CLASSES = 100  # with more, and few images for each, integer labels may be amounts
_MIN_IMAGES_PER_CLASS = 5
_SINGLE_HINT = Setting("task", "single")
_MULTI_HINT = Setting("task", "multi")

type _Locator = Callable[[Sample], str]
"""Returns the table row or the file that a sample came from, for an error message."""


class _Quantity(NamedTuple):
    currency: str
    digits: str  # with a decimal point or a decimal comma
    unit: str

    @property
    def value(self) -> float:
        return float(self.digits.replace(",", "."))


def infer_task(
    manifest: Manifest, tables: list[LocatedTable], config: DataConfig, requested_task: str, strict: bool
) -> None:
    """Choose the task and convert the labels of `manifest` in place. Applies data.classes, exclude and rename."""
    locate = functools.partial(_locate_sample, manifest, tables)
    column_lists = [located.table.label_columns for located in tables]
    label_columns = list(dict.fromkeys(name for names in column_lists for name in names))
    indicator_columns = [name for names in column_lists if len(names) > 1 for name in names]
    has_label_sets = any(located.table.has_label_sets for located in tables)
    _drop_unlabelled_splits(manifest)
    label_counts = Counter(sample.label for sample in manifest.samples if sample.label not in config.exclude)
    task = requested_task
    separator = LABEL_SEPARATOR if has_label_sets else config.label_separator
    if requested_task == "auto" and tables:
        task, separator = _detect_task(manifest, label_counts, label_columns, has_label_sets, separator)
    elif requested_task == "auto":
        task = "single"
    elif requested_task == "multi":
        separator = separator or _detect_separator(label_counts, label_columns, "any") or LABEL_SEPARATOR
    listed_samples = manifest.samples
    if task == "multi":
        if tables and not has_label_sets and not config.label_separator:
            manifest.choices["data.label_separator"] = separator
        _check_column_names(indicator_columns, tables)
        merged_samples = _convert_to_label_sets(listed_samples, separator or LABEL_SEPARATOR, locate)
        manifest.samples = select_multi_labels(merged_samples, indicator_columns, config, strict)
        manifest.merges_labels = not tables
    else:
        if has_label_sets:
            _check_single_labels(listed_samples, task, locate)
        manifest.unlabelled |= {sample.path: sample for sample in listed_samples if not sample.label}
        manifest.samples = select_classes([sample for sample in listed_samples if sample.label], config, strict)
        if empty_classes := sorted(set(indicator_columns) - {sample.label for sample in listed_samples}):
            names = format_list(map(repr, empty_classes))
            manifest.notes.append(f"No image is marked as {names}, so there is no such class.")
    if task == "number":
        manifest.target_name = label_columns[0] if label_columns else "value"
        manifest.samples = _convert_to_numbers(manifest.samples, manifest.target_name, locate)
    selected_paths = {sample.path for sample in manifest.samples}
    for path in manifest.unlabelled:
        if path not in selected_paths:
            manifest.excluded.append(ExcludedSample(path, "a row without a label", labelled=False))
    manifest.unlabelled |= {sample.path: sample for sample in listed_samples if sample.path not in selected_paths}
    manifest.choices["task"] = task
    if requested_task == "auto":
        manifest.notes += _describe_task_choice(task, label_counts, from_table=bool(tables))
        if task == "single" and strict:
            _detect_anomaly_task(manifest, config)


def _detect_anomaly_task(manifest: Manifest, config: DataConfig) -> None:
    """Choose the task anomaly if only one class can be trained on, and the data shows that it is the normal one."""
    labels = {sample.label for sample in manifest.samples}
    train_labels = {sample.label for sample in manifest.samples if sample.split in ("", "train")}
    if config.predefined_splits == "ignore":
        train_labels = labels
    if len(train_labels) != 1 or not (len(labels) > 1 or find_normal_class(labels)):
        return
    (normal_class,) = train_labels
    manifest.choices |= {"task": "anomaly", "data.normal_class": config.normal_class or normal_class}
    note = f"Every training image is {normal_class!r}, so the task is anomaly."
    if len(labels) > 1:
        note += " data.predefined_splits=ignore trains a classifier on all the classes."
    manifest.notes.append(note)


def _locate_sample(manifest: Manifest, tables: list[LocatedTable], sample: Sample) -> str:
    for located in tables:
        for row, path in zip(located.table.rows, located.paths):
            if (path, row.label) == (sample.path, sample.label):
                return located.table.format_location(row.line_number)
    return str(manifest.root / sample.path)


def _drop_unlabelled_splits(manifest: Manifest) -> None:
    """Treat a held-out split whose labels are all empty as unlabelled, whatever the task."""
    labelled_splits = {sample.split for sample in manifest.samples if sample.label} | {"", "train"}
    manifest.unlabelled |= {sample.path: sample for sample in manifest.samples if sample.split not in labelled_splits}
    manifest.samples = [sample for sample in manifest.samples if sample.split in labelled_splits]


def _describe_task_choice(task: str, label_counts: Counter[str], from_table: bool) -> list[str]:
    if task == "multi":
        return ["An image may have several labels or none, so the task is multi."]
    if task == "number":
        return ["The labels are numbers with fractions, so the task is number; task=single takes them as classes."]
    if from_table and len(label_counts) > 2 and are_integers(filter(None, label_counts)):
        return ["The labels are whole numbers and are taken as classes; task=number predicts them as an amount."]
    return []


def _detect_task(
    manifest: Manifest, label_counts: Counter[str], columns: list[str], has_label_sets: bool, separator: str | None
) -> tuple[str, str | None]:
    """Return the task's name and the label separator. Raise `UserError` if the labels are ambiguous."""
    if has_label_sets:
        is_multi_label = any(not label or LABEL_SEPARATOR in label for label in label_counts)
        return "multi" if is_multi_label else "single", LABEL_SEPARATOR
    if separator:
        return "multi", separator
    nonempty_counts = Counter({label: count for label, count in label_counts.items() if label})
    separator = _detect_separator(nonempty_counts, columns, "strong")
    if _are_continuous_values(nonempty_counts):
        if separator == ",":
            example = next(label for label in nonempty_counts if "," in label)
            raise UserError(
                t"The label {example!r} could be a number or two labels. "
                t"Choose with {Setting('task', 'number')} or {_MULTI_HINT}."
            )
        return "number", None
    if separator:
        return "multi", separator
    class_count = len(nonempty_counts)
    if class_count > max(_MAX_INTEGER_CLASSES, nonempty_counts.total() / _MIN_IMAGES_PER_CLASS) or class_count > 1000:
        values = [value for label in nonempty_counts if (value := parse_number(label)) is not None]
        are_class_indices = values and min(values) in (0, 1) and max(values) <= class_count
        if len(values) >= _MIN_NUMERIC_FRACTION * class_count and not are_class_indices:
            raise UserError(
                t"The column {columns[0]!r} has {class_count:,} different whole numbers. "
                t"Choose with {Setting('task', 'number')} (they are amounts) or {_SINGLE_HINT} (each is a class)."
            )
    if possible_separator := _detect_separator(nonempty_counts, columns, "weak"):
        example = next(label for label in nonempty_counts if possible_separator in label)
        raise UserError(
            t"The column {columns[0]!r} has labels such as {example!r}, which could be one class or several labels. "
            t"Choose with {_SINGLE_HINT} or {_MULTI_HINT}."
        )
    path_label_pairs = {(sample.path, sample.label) for sample in manifest.samples if sample.label}
    label_count_by_path = Counter(path for path, _ in path_label_pairs)
    repeated_paths = [path for path, count in label_count_by_path.items() if count > 1]
    if len(repeated_paths) > max(2, len(label_count_by_path) / 10):
        raise UserError(
            t"{len(repeated_paths):,} images, such as {min(repeated_paths)}, have several rows with different labels. "
            t"Choose with {_MULTI_HINT} (each has all its labels) or {_SINGLE_HINT} (they are excluded)."
        )
    return "single", None


def _are_continuous_values(label_counts: Counter[str]) -> bool:
    """Return whether most labels are numbers, not all integers. With a unit (`2.5 mm`), most must also be distinct."""
    quantities = {label: quantity for label in label_counts if (quantity := _parse_quantity(label))}
    if len(quantities) <= max(9, label_counts.total() / 2):
        quantities = {
            label: quantity for label, quantity in quantities.items() if not quantity.currency + quantity.unit
        }
    if all(quantity.value.is_integer() for quantity in quantities.values()):
        return False
    covers_most_rows = sum(label_counts[label] for label in quantities) >= _MIN_NUMERIC_FRACTION * label_counts.total()
    return covers_most_rows or len(quantities) > max(2, len(label_counts) / 2)


def _parse_quantity(text: str) -> _Quantity | None:
    """Parse `text`, dropping the characters that can only be thousands separators."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if digit_groups := _DIGIT_GROUPS_PATTERN.search(text):
        text = text.replace(digit_groups[0], re.sub(r"\D", "", digit_groups[0]))
    match = _NUMBER_PATTERN.fullmatch(text)
    return _Quantity(*match.groups()) if match else None


def _split_label(label: str, separator: str) -> set[str]:
    return {name.strip() for name in label.split(separator)} - {""}


def _detect_separator(
    labels: Collection[str], columns: list[str], evidence: Literal["strong", "weak", "any"]
) -> str | None:
    """Return the character that separates class names within `labels`, if the required `evidence` supports one."""
    plural_suffixes = ("labels", "tags", "classes", "categories")
    has_plural_header = bool(columns) and normalize_name(columns[0]).endswith(plural_suffixes)
    for separator in _CANDIDATE_SEPARATORS:
        name_sets = [_split_label(label, separator) for label in labels if label]
        compound_sets = [names for names in name_sets if len(names) > 1]
        if not compound_sets:
            continue
        name_counts = Counter(name for names in name_sets for name in names)
        standalone_names = {name for names in name_sets if len(names) == 1 for name in names}
        # `hot dog` beside `dog` is one class; `rust scab` beside both `rust` and `scab` is two labels.
        if sum(names <= standalone_names for names in compound_sets) >= len(compound_sets) / 2:
            return separator
        is_combinatorial = len(name_sets) > len(name_counts) and len(set(map(len, name_sets))) > 1
        looks_like_list = separator in "|;" or (has_plural_header and (is_combinatorial or separator == ","))
        if looks_like_list and max(name_counts.values()) > 1:
            return separator
        if evidence != "strong" and is_combinatorial:
            return separator
        if evidence == "any" and separator in "|;,":
            return separator
    return None


def _check_column_names(names: Iterable[str], tables: list[LocatedTable]) -> None:
    for name in names:
        if LABEL_SEPARATOR in name:
            raise UserError(
                f"{tables[0].table.title}: a label cannot contain {LABEL_SEPARATOR!r}. Rename the column {name!r}."
            )


def _convert_to_label_sets(samples: list[Sample], separator: str, locate: _Locator) -> list[Sample]:
    """Return one sample for each path, labelled with the union of the classes in its rows."""
    names_by_path: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        if separator != LABEL_SEPARATOR and LABEL_SEPARATOR in sample.label:
            raise UserError(
                f"{locate(sample)}: labels are separated by {separator!r}, so none can contain {LABEL_SEPARATOR!r}."
            )
        names_by_path[sample.path] |= _split_label(sample.label, separator)
    sample_by_path = {sample.path: sample for sample in samples}
    return [
        sample._replace(label=LABEL_SEPARATOR.join(sorted(names_by_path[path])))
        for path, sample in sample_by_path.items()
    ]


def _check_single_labels(samples: list[Sample], task: str, locate: _Locator) -> None:
    for sample in samples:
        if LABEL_SEPARATOR in sample.label:
            names = format_list(sample.label.split(LABEL_SEPARATOR))
            raise UserError(
                t"{locate(sample)} has the labels {names}, but the task is {task}. Fix the row, or use {_MULTI_HINT}."
            )


def parse_number(text: str) -> float | None:
    """Return the finite value of a text such as `1.5`, `1,5` or `1.5 kg`, or None."""
    quantity = _parse_quantity(text)
    return quantity.value if quantity and math.isfinite(quantity.value) else None


def _convert_to_numbers(samples: list[Sample], target_name: str, locate: _Locator) -> list[Sample]:
    """Rewrite each label as a float's text. All must have the most common unit and an unambiguous decimal mark."""
    quantities = {label: _parse_quantity(label) for label in {sample.label for sample in samples}}
    unit_counts = Counter(
        (quantity.currency, quantity.unit) for sample in samples if (quantity := quantities[sample.label])
    )
    expected_unit = max(unit_counts, key=unit_counts.__getitem__, default=None)
    digit_texts = [quantity.digits for quantity in quantities.values() if quantity]
    has_decimal_point = any("." in text for text in digit_texts)
    is_comma_ambiguous = has_decimal_point or all(
        _AMBIGUOUS_COMMA_PATTERN.fullmatch(text) for text in digit_texts if "," in text
    )
    converted_samples = []
    for sample in samples:
        quantity = quantities[sample.label]
        if not quantity or not math.isfinite(quantity.value) or (quantity.currency, quantity.unit) != expected_unit:
            raise UserError(
                t"{locate(sample)}: {target_name!r} is {sample.label!r}, which is not a number like the others. "
                t"Correct or clear the cell, list the value in data.exclude, or treat the labels as classes with "
                t"{_SINGLE_HINT}."
            )
        if is_comma_ambiguous and "," in quantity.digits:
            raise UserError(
                f"{locate(sample)}: the comma in {sample.label!r} could mark thousands or a fraction. "
                "Write the numbers as 1234.5."
            )
        converted_samples.append(sample._replace(label=str(quantity.value)))
    return converted_samples
