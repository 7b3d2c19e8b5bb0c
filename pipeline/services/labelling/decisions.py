"""The labels of a session: those that the images came with, updated by the journal."""

import unicodedata
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from pipeline.common.errors import UserError
from pipeline.data.corrections import EXCLUDE_LABEL
from pipeline.data.labels import normalize_unicode
from pipeline.data.targets import parse_number
from pipeline.services.labelling.journal import JournalEntry
from pipeline.services.labelling.project import Project
from pipeline.tasks import LABEL_SEPARATOR

MAX_CLASS_NAME_LENGTH = 200


class Decision(NamedTuple):
    label: str
    revision: int = 0
    """Its line in the journal, or 0 for a label that the image came with."""
    is_check: bool = False
    is_confirmed: bool = False
    """Whether the user gave the image the label that it already had."""


type Decisions = dict[int, Decision]
"""By image index, oldest first."""


class DecisionReplayer:
    """Turns journal entries into decisions. A row whose file is missing or has changed is ignored."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._index_by_path = {sample.path: index for index, sample in enumerate(project.samples)}
        self._sizes: dict[int, int] = {}
        self.unmatched_paths: set[str] = set()

    def get_file_size(self, index: int) -> int | None:
        if index not in self._sizes:
            with suppress(OSError):
                self._sizes[index] = (self._project.root / self._project.samples[index].path).stat().st_size
        return self._sizes.get(index)

    def replay_entries(self, entries: list[JournalEntry]) -> Decisions:
        labels = self._project.initial_labels
        decisions = {index: Decision(labels[path]) for path, index in self._index_by_path.items() if path in labels}
        self.unmatched_paths = set()
        for entry in entries:
            self.apply_entry(decisions, entry)
        return decisions

    def apply_entry(self, decisions: Decisions, entry: JournalEntry) -> None:
        for row in entry.rows:
            index = self._index_by_path.get(row.path)
            if index is None or self.get_file_size(index) != row.size:
                self.unmatched_paths.add(row.path)
                continue
            self.unmatched_paths.discard(row.path)
            previous = decisions.pop(index, None)
            is_confirmed = previous is not None and previous.label == row.label
            decisions[index] = Decision(row.label, entry.revision, row.is_check, is_confirmed)

    def list_indices(self, entry: JournalEntry) -> list[int]:
        return [self._index_by_path[row.path] for row in entry.rows if row.path in self._index_by_path]


def get_labels(decisions: Decisions) -> dict[int, str]:
    """Return the label of each image that is not excluded."""
    return {index: decision.label for index, decision in decisions.items() if decision.label != EXCLUDE_LABEL}


def split_label(label: str, task_name: str) -> list[str]:
    """Return the class names in `label`. Unlike `Task.split_label`, it needs no classes to exist yet."""
    if task_name == "number" or label in ("", EXCLUDE_LABEL):
        return []
    return label.split(LABEL_SEPARATOR) if task_name == "multi" else [label]


def count_classes(decisions: Decisions, task_name: str) -> Counter[str]:
    """Return the image count by class."""
    class_counts = Counter[str]()
    for label, count in Counter(decision.label for decision in decisions.values()).items():
        class_counts.update(dict.fromkeys(split_label(label, task_name), count))
    return class_counts


def normalize_label(label: str, task_name: str, classes: list[str]) -> str:
    """Return `label` in the spelling of `classes`, to which new names are appended. Raise if it is invalid."""
    if label.strip().casefold() == EXCLUDE_LABEL:
        return EXCLUDE_LABEL
    if task_name == "number":
        value = parse_number(label)
        if value is None:
            raise UserError(f"Invalid label {label!r:.60}: expected a number such as 1.5.")
        return str(value)
    if task_name != "multi":
        return _resolve_class(label, classes)
    return LABEL_SEPARATOR.join(sorted({_resolve_class(name, classes) for name in split_label(label, task_name)}))


def _resolve_class(name: str, classes: list[str]) -> str:
    if name in classes:
        return name
    name = normalize_unicode(name).strip()
    has_control_character = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if not 0 < len(name) <= MAX_CLASS_NAME_LENGTH or has_control_character:
        raise UserError(f"Invalid class name {name!r:.60}: expected 1 to {MAX_CLASS_NAME_LENGTH} printable characters.")
    for existing_name in classes:
        if len(name) > 1 and existing_name.casefold() == name.casefold():
            return existing_name
    classes.append(name)
    return name
