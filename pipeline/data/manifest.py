"""The records that describe a set of images, from listing to splitting."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.common.errors import UserError

SPLIT_NAMES = ("train", "val", "test")


class NoLabelsError(UserError):
    """The directory has images, but nothing that labels them."""


class Sample(NamedTuple):
    path: str  # relative to Manifest.root, with forward slashes
    label: str
    split: str = ""  # empty until it is assigned
    group: str = ""
    digest: str = ""  # of the file's bytes, once scanned
    aspect: float = 1.0  # width / height


class ExcludedSample(NamedTuple):
    path: str
    reason: str
    labelled: bool = True  # whether it counts towards data.max_lost_fraction


@dataclass
class Manifest:
    root: Path
    layout: str
    samples: list[Sample]
    excluded: list[ExcludedSample] = field(default_factory=list)
    target_name: str = ""
    """The column name of a numeric target; empty for classification."""
    notes: list[str] = field(default_factory=list)
    """Sentences on where the labels and the splits came from, and on what was not used."""
    choices: dict[str, Any] = field(default_factory=lambda: {"task": "single"})
    """By dotted key, the settings inferred from the data. Always includes `task`."""
    unlabelled: dict[str, Sample] = field(default_factory=dict)
    """By path, listed images that are not samples. If a correction labels one, it keeps its split and its group."""
    merges_labels: bool = False
    """Whether an image listed under two labels gets both, instead of being excluded."""
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    """By column name and then by path, the cells of the tables' other columns. They are candidates for groups."""
    mask_paths: dict[str, str] = field(default_factory=dict)
    """By image path, the path of its segmentation mask."""
