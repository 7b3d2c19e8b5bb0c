"""Checks that labels from paths have not won only because the real labels could not be read."""

import re
from collections.abc import Collection
from pathlib import Path

from pipeline.common.errors import UserError, format_list
from pipeline.data.readers.directories import PathAnnotations
from pipeline.data.readers.name_patterns import are_shard_or_subject_names
from pipeline.data.readers.walk import get_basename

_MAX_SCANNED_BYTES = 2**22
_MIN_NAMED_COUNT = 5
_MANY_NAMED_COUNT = 1000  # enough whatever the number of images, since only the start of a file is scanned
_TOKEN_PATTERN = re.compile(r"[\w.\-/\\]+")
_CHECKSUM_PATTERN = re.compile(r"[0-9a-f]{32,}")


def find_image_mentions(file: Path, path_by_name: dict[str, str], min_count: float) -> dict[str, set[str]]:
    """Return the other words on each image's line, by path; or {} if `file` names under `min_count` images."""
    try:
        with file.open("rb") as stream:
            text = stream.read(_MAX_SCANNED_BYTES).decode(errors="replace")
    except OSError:
        return {}
    words_by_path: dict[str, set[str]] = {}
    for line in text.splitlines():
        tokens = set(_TOKEN_PATTERN.findall(line))
        names = {token: get_basename(token.replace("\\", "/")) for token in tokens}
        words = {token for token in tokens if not (names[token] in path_by_name or _CHECKSUM_PATTERN.fullmatch(token))}
        words_by_path |= {path_by_name[name]: words for name in names.values() if name in path_by_name}
    return words_by_path if len(words_by_path) >= min_count else {}


def check_unread_files(root: Path, files: Collection[str], annotations: PathAnnotations) -> None:
    """Raise if one of `files` says something about many of the images, and does not repeat their labels."""
    path_by_name = {get_basename(path): path for path in annotations.labels}
    class_names = set(annotations.labels.values())
    has_unique_names = len(path_by_name) == len(annotations.labels)
    min_count = max(_MIN_NAMED_COUNT, min(len(path_by_name) / 2, _MANY_NAMED_COUNT))
    for file in files:
        words_by_path = find_image_mentions(root / file, path_by_name, min_count)
        disagreeing_count = sum(
            bool(words) and (annotations.labels[path] not in words if has_unique_names else not words & class_names)
            for path, words in words_by_path.items()
        )
        if disagreeing_count > len(words_by_path) / 10:
            raise UserError(
                t"{root / file} names {len(words_by_path):,} of the images, but cannot be read as a label table. If it "
                t"has the labels, save them as 'CSV UTF-8' with the columns path,label. To use the "
                t"{annotations.source} ({format_list(sorted(class_names))}), add {annotations.get_layout_setting()}."
            )


def check_class_names(root: Path, annotations: PathAnnotations) -> None:
    """Raise if the classes are named like shards or subjects."""
    class_names = annotations.get_class_names()
    if are_shard_or_subject_names(class_names):
        raise UserError(
            t"In {root}, the {annotations.source} {format_list(class_names)} look like shards or subjects, not "
            t"classes. Add a label table, or use them as the classes with {annotations.get_layout_setting()}."
        )
