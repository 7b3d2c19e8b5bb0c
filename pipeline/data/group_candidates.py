"""Candidate groupings that the metadata suggests: directories, file names, table columns and capture times."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from pipeline.data.manifest import Sample
from pipeline.data.partitions import count_groups, encode_keys
from pipeline.data.readers.name_patterns import is_split_name, normalize_name

_SERIES_GAP = 100
_MAX_FIELD_COUNT = 6
_MAX_DIRECTORY_DEPTH = 6
_MIN_COVERAGE = 0.5  # of the images, for a naming convention to count as the data's
_TIME_GAPS = {"10 seconds": 10, "5 minutes": 300, "3 hours": 10_800}
_SUBJECT_WORDS = (
    "patient|subject|participant|person|individual|donor|case|study|lesion|slide|specimen|wafer"
    "|clip|video|vid|sequence|seq|burst|session"
)
_AMBIGUOUS_WORDS = "animal|plant|part|object|product|scene|series|track|exam|visit|group"
_ID_WORDS = "id|uid|no|nr|num|number"
_IDENTIFIER_COLUMN_PATTERN = re.compile(
    rf"({_SUBJECT_WORDS})({_ID_WORDS}|name)?|({_AMBIGUOUS_WORDS}|serial)({_ID_WORDS})"
)
_IDENTIFIER_PATH_PATTERN = re.compile(rf"(?<![a-z])({_SUBJECT_WORDS})[-_ ]?(?:id[-_ ]?)?(\d+)", re.IGNORECASE)
_FIELD_SEPARATOR_PATTERN = re.compile(r"[-_.\s()]+")
_LAST_RUN_PATTERN = re.compile(r"(\d+|[^\W\d_]+)$")
_NUMBER_PATTERN = re.compile(r"\d+")


class KeyKind(Enum):
    IDENTIFIER = auto()
    """Its name says that it identifies a subject or a sequence, as `patient_id` and `clip07` do."""
    SUBJECT_DIRECTORY = auto()
    """Directories with numbered, unique names that subdivide the classes."""
    CODE = auto()
    """Other values with digits."""
    WORD = auto()
    """Values without digits, which may name subclasses."""


@dataclass(frozen=True, eq=False)
class KeyCandidate:
    """Images with an equal key form a group."""

    origin: str
    """A phrase that completes "groups from"."""
    group_ids: np.ndarray
    kind: KeyKind

    @property
    def needs_confirmation(self) -> bool:
        return self.kind in (KeyKind.CODE, KeyKind.WORD)


@dataclass(frozen=True, eq=False)
class SequenceCandidate:
    """Images that are close in an order form a group, if they are also similar."""

    origin: str
    series_ids: np.ndarray
    positions: np.ndarray
    """Each image's position. Those of different series are at least `_SERIES_GAP` apart."""


@dataclass(frozen=True)
class _ParsedPath:
    directories: tuple[str, ...]
    """Without the names of splits."""
    stem: str


def list_candidates(
    samples: Sequence[Sample],
    class_ids: np.ndarray,
    attributes: Mapping[str, Mapping[str, str]],
    capture_times: Sequence[float | None],
) -> tuple[list[KeyCandidate], list[SequenceCandidate]]:
    """Return the distinct candidates, other than the classes. Keys are ordered from the finest to the coarsest."""
    paths = _parse_paths(samples)
    all_keys = itertools.chain(
        _list_column_keys(samples, attributes),
        _list_identifier_keys(samples),
        _list_directory_keys(samples, paths),
        _list_file_name_keys(paths),
        _list_time_keys(capture_times),
    )
    distinct_keys: dict[bytes, KeyCandidate] = {}
    for candidate in sorted(all_keys, key=lambda candidate: candidate.kind.value):
        if 1 < count_groups(candidate.group_ids) < len(samples) and not np.array_equal(candidate.group_ids, class_ids):
            distinct_keys.setdefault(candidate.group_ids.tobytes(), candidate)
    distinct_sequences: dict[bytes, SequenceCandidate] = {}
    for sequence in _list_sequences(paths, capture_times):
        distinct_sequences.setdefault(sequence.positions.tobytes(), sequence)
    keys = sorted(distinct_keys.values(), key=lambda candidate: -count_groups(candidate.group_ids))
    return keys, list(distinct_sequences.values())


def _parse_paths(samples: Sequence[Sample]) -> list[_ParsedPath]:
    names_by_directory: dict[str, tuple[str, ...]] = {}
    paths = []
    for sample in samples:
        directory, _, file_name = sample.path.rpartition("/")
        if directory not in names_by_directory:
            names_by_directory[directory] = tuple(name for name in directory.split("/") if not is_split_name(name))
        paths.append(_ParsedPath(names_by_directory[directory], file_name.rpartition(".")[0] or file_name))
    return paths


def _classify_values(values: Iterable[str]) -> KeyKind:
    has_digits = [bool(_NUMBER_PATTERN.search(value)) for value in set(values)]
    return KeyKind.CODE if 2 * sum(has_digits) >= len(has_digits) else KeyKind.WORD


def _list_column_keys(samples: Sequence[Sample], attributes: Mapping[str, Mapping[str, str]]) -> Iterator[KeyCandidate]:
    for name, value_by_path in attributes.items():
        is_identifier = bool(_IDENTIFIER_COLUMN_PATTERN.fullmatch(normalize_name(name)))
        if is_identifier:
            value_by_path = _fill_blank_cells(value_by_path)
        values = [value_by_path.get(sample.path, "") for sample in samples]
        kind = KeyKind.IDENTIFIER if is_identifier else _classify_values(values)
        yield KeyCandidate(f"the column {name!r}", encode_keys(values), kind)


def _fill_blank_cells(value_by_path: Mapping[str, str]) -> dict[str, str]:
    """Give each blank cell the value above it, which is what the cells of a merged range mean."""
    filled_values = {}
    current_value = ""
    for path, value in value_by_path.items():
        current_value = value or current_value
        filled_values[path] = current_value
    return filled_values


def _list_identifier_keys(samples: Sequence[Sample]) -> Iterator[KeyCandidate]:
    matches = [_IDENTIFIER_PATH_PATTERN.search(sample.path) for sample in samples]
    examples = [match[0] for match in matches if match]
    if len(examples) >= _MIN_COVERAGE * len(samples):
        group_ids = encode_keys(match and match[0].lower() for match in matches)
        yield KeyCandidate(f"names such as {examples[0]!r} in the paths", group_ids, KeyKind.IDENTIFIER)


def _list_directory_keys(samples: Sequence[Sample], paths: Sequence[_ParsedPath]) -> Iterator[KeyCandidate]:
    """Yield a key for each depth. A directory name that is repeated under several classes is one group."""
    directories = [
        tuple(name for name in path.directories if name != sample.label) for sample, path in zip(samples, paths)
    ]
    shared_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*set(directories)))))
    max_depth = min(max(map(len, directories)), shared_depth + _MAX_DIRECTORY_DEPTH)
    for depth in range(shared_depth + 1, max_depth + 1):
        keys = [names[:depth] if len(names) >= depth else None for names in directories]
        names = [key[-1] for key in keys if key]
        kind = KeyKind.SUBJECT_DIRECTORY if _are_subject_keys(keys, samples) else _classify_values(names)
        yield KeyCandidate(f"directories such as {names[0]!r}", encode_keys(keys), kind)


def _are_subject_keys(keys: Sequence[tuple[str, ...] | None], samples: Sequence[Sample]) -> bool:
    """Return whether the directories have numbered, unique names and subdivide the classes, as subjects' do."""
    labels_by_key = defaultdict(set)
    for key, sample in zip(keys, samples):
        if key:
            labels_by_key[key].add(sample.label)
    names = {key[-1] for key in labels_by_key}
    return (
        len(names) == len(labels_by_key) >= 2 * len(set().union(*labels_by_key.values()))
        and all(_NUMBER_PATTERN.search(name) for name in names)
        and all(len(labels) == 1 for labels in labels_by_key.values())
    )


def _list_file_name_keys(paths: Sequence[_ParsedPath]) -> Iterator[KeyCandidate]:
    fields = [tuple(_FIELD_SEPARATOR_PATTERN.split(path.stem)) for path in paths]
    field_count = min(max(map(len, fields)), _MAX_FIELD_COUNT)
    slices = [
        *(slice(stop) for stop in range(1, field_count)),
        *(slice(index, index + 1) for index in range(1, field_count)),
        slice(-1),
        slice(-2),
        slice(None),
    ]
    key_columns = itertools.chain(
        (["_".join(name_fields[field_slice]) for name_fields in fields] for field_slice in slices),
        [[_LAST_RUN_PATTERN.sub("", path.stem) for path in paths]],
    )
    for keys in key_columns:
        if example := next(((key, path.stem) for key, path in zip(keys, paths) if key), None):
            origin = "a part of the file name, such as {!r} in {!r}".format(*example)
            yield KeyCandidate(origin, encode_keys(keys), _classify_values(keys))


def _list_time_keys(capture_times: Sequence[float | None]) -> Iterator[KeyCandidate]:
    times = np.unique([time for time in capture_times if time is not None])
    if len(times) < 2:
        return
    for gap_name, gap_seconds in _TIME_GAPS.items():
        session_indices = np.cumsum(np.diff(times, prepend=times[0]) > gap_seconds)
        session_by_time: dict[float | None, int] = dict(zip(times.tolist(), session_indices.tolist()))
        group_ids = encode_keys(session_by_time.get(time) for time in capture_times)
        yield KeyCandidate(f"EXIF times at most {gap_name} apart", group_ids, KeyKind.CODE)


def _list_sequences(paths: Sequence[_ParsedPath], capture_times: Sequence[float | None]) -> Iterator[SequenceCandidate]:
    numbers = [[int(number) for number in _NUMBER_PATTERN.findall(path.stem)] for path in paths]
    directories = [path.directories if path_numbers else None for path, path_numbers in zip(paths, numbers)]
    if any(numbers):
        origin = "consecutive file numbers"
        templates = [(path.directories, _NUMBER_PATTERN.sub("0", path.stem)) for path in paths]
        yield _create_sequence(origin, templates, numbers)
        yield _create_sequence(origin, directories, [values[::-1] for values in numbers])
    if len(set(capture_times) - {None}) > 1:
        series = [None if time is None else "timed" for time in capture_times]
        yield _create_sequence("consecutive EXIF times", series, [time or 0 for time in capture_times])


def _create_sequence(origin: str, series: Sequence[Hashable], sort_keys: Sequence[Any]) -> SequenceCandidate:
    """Order the images of each series by `sort_keys`. An image whose series is None has no neighbor."""
    series_ids = encode_keys(series)
    series_list = series_ids.tolist()
    order = sorted(range(len(series_list)), key=lambda index: (series_list[index], sort_keys[index]))
    return SequenceCandidate(origin, series_ids, np.argsort(order) + _SERIES_GAP * series_ids)
