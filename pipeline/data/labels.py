"""Selection, exclusion, renaming and merging of classes."""

import re
import unicodedata
from collections.abc import Collection

from pipeline.common.errors import Setting, UserError, format_list, suggest_closest
from pipeline.config import DataConfig
from pipeline.data.manifest import Sample
from pipeline.tasks import LABEL_SEPARATOR


def normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent as a separate code point


def fold_class_name(name: str) -> str:
    """Return a key that ignores letter case, full-width forms, zero-width spaces, outer spaces and a final period."""
    return unicodedata.normalize("NFKC", name).replace("\u200b", "").casefold().strip().removesuffix(".")


def select_classes(samples: list[Sample], config: DataConfig, strict: bool = True) -> list[Sample]:
    """Apply data.classes, data.exclude and data.rename. Unless `strict`, they may name absent classes."""
    class_map = _build_class_map({sample.label for sample in samples}, config, strict)
    return [
        sample if class_map[sample.label] == sample.label else sample._replace(label=class_map[sample.label])
        for sample in samples
        if sample.label in class_map
    ]


def select_multi_labels(
    samples: list[Sample], indicator_columns: Collection[str], config: DataConfig, strict: bool
) -> list[Sample]:
    """Like `select_classes` for sets of labels. Excluding a class removes it from the labels and keeps the images."""
    labels = {sample.label for sample in samples}
    names_by_label = {label: label.split(LABEL_SEPARATOR) if label else [] for label in labels}
    used_names = {name for names in names_by_label.values() for name in names}
    class_map = _build_class_map({*used_names, *indicator_columns}, config, strict)
    for name in class_map.values():
        if LABEL_SEPARATOR in name:
            raise UserError(f"data.rename gives the label {name!r}, but a label cannot contain {LABEL_SEPARATOR!r}.")
    empty_classes = sorted(set(class_map.values()) - {class_map.get(name) for name in used_names})
    if strict and empty_classes:
        raise UserError(
            t"No image has the label {format_list(map(repr, empty_classes))}, so it cannot be learned. "
            t"Add images with it, or exclude it with {Setting('data.exclude', empty_classes)}."
        )
    label_map = {
        label: LABEL_SEPARATOR.join(sorted({class_map[name] for name in names if name in class_map}))
        for label, names in names_by_label.items()
    }
    return [sample._replace(label=label_map[sample.label]) for sample in samples]


def _build_class_map(raw_names: Collection[str], config: DataConfig, strict: bool) -> dict[str, str]:
    """Map each of `raw_names` that is not excluded to its final class name."""
    normalized_names = {raw_name: normalize_unicode(raw_name) for raw_name in raw_names}
    names = set(normalized_names.values())
    names_by_stem: dict[str, list[str]] = {}  # `001.cat` also matches `cat`
    for name in sorted(names):
        names_by_stem.setdefault(re.sub(r"^\d+\.(?!\d+$)", "", name), []).append(name)

    def find_matches(query: str, setting_name: str) -> list[str]:
        query = normalize_unicode(query)
        matches = [query] if query in names else names_by_stem.get(query, [])
        if strict and not matches:
            suggestion = suggest_closest(query, sorted(names))
            raise UserError(f"data.{setting_name} names {query!r}, but the data has no such class. {suggestion}")
        return matches

    class_map = {name: name for name in names}
    if config.classes:
        class_map = {
            name: normalize_unicode(query) for query in config.classes for name in find_matches(query, "classes")
        }
    for query in config.exclude:
        for name in find_matches(query, "exclude"):
            class_map.pop(name, None)
    for query, new_name in config.rename.items():
        class_map |= {name: normalize_unicode(new_name) for name in find_matches(query, "rename") if name in class_map}
    if strict:
        _check_distinct_spellings(set(class_map.values()) - {*config.rename.values(), *config.classes}, config)
    return {raw_name: class_map[name] for raw_name, name in normalized_names.items() if name in class_map}


def _check_distinct_spellings(names: set[str], config: DataConfig) -> None:
    """Raise if `names` differ only in their typing. The hint has every rename, since a setting replaces the last."""
    target_by_folded_name: dict[str, str] = {}
    renames = {}
    for name in sorted(names, key=lambda name: (name.casefold() == fold_class_name(name), name), reverse=True):
        target = target_by_folded_name.setdefault(fold_class_name(name), name)
        if target != name and len(name) > 1:  # in an alphabet, `a` and `A` are distinct classes
            renames[name] = target
    if renames:
        pairs = format_list(f"{name!r} and {target!r}" for name, target in renames.items())
        raise UserError(
            t"The classes {pairs} differ only in letter case, width, spaces or a final period. Merge them with "
            t"{Setting('data.rename', config.rename | renames)}, or rename one to keep them distinct."
        )
