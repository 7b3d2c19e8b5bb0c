"""review.html, on which a user corrects labels, labels new images and saves a table of corrections."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs

from pipeline.common.cache import compute_fingerprint
from pipeline.data.corrections import EXCLUDE_LABEL
from pipeline.data.spreadsheet import ALTERED_CELL_PATTERN
from pipeline.reporting.page import create_thumbnail_urls, write_page
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.tasks import LABEL_SEPARATOR, Regression, SingleLabel

PAGE_PIXEL_BUDGET = 60_000_000
"""Divided equally among the thumbnails, within the size limits below."""
MIN_THUMBNAIL_SIZE = 192
MAX_THUMBNAIL_SIZE = 800


class ReviewItem(NamedTuple):
    path: str
    """The image's path in the table of corrections."""
    file_path: Path
    display_name: str
    label: str | None
    """None for a new image."""
    suggested_label: str
    confidence_text: str = ""
    top_classes: Sequence[str] = ()
    note: str = ""


class ReviewQueue(NamedTuple):
    title: str
    description: str
    items: list[ReviewItem]


def write_review_page(output_path: Path, run_path: Path, checkpoint: Checkpoint, queues: list[ReviewQueue]) -> None:
    """Write a page with one tab per queue. The page's scripts read the data that is embedded here."""
    state = checkpoint.state
    run_path = run_path.resolve()
    file_paths = [item.file_path for queue in queues for item in queue.items]
    thumbnail_size = int((PAGE_PIXEL_BUDGET / max(len(file_paths), 1)) ** 0.5)
    thumbnail_size = min(max(thumbnail_size, MIN_THUMBNAIL_SIZE), MAX_THUMBNAIL_SIZE)
    thumbnail_urls = create_thumbnail_urls(file_paths, thumbnail_size, state.resolve_config().data)
    # Stored decisions survive a rewrite of the page, but not a change to the labels that they refer to.
    fingerprint = compute_fingerprint(str(run_path), [sample[:2] for sample in checkpoint.samples])
    page_data = {
        "task": "single" if isinstance(state.task, SingleLabel) else state.task.name,
        "classes": state.classes,
        "valueRange": [state.task.low, state.task.high] if isinstance(state.task, Regression) else [],
        "queues": [
            queue._asdict() | {"items": [_serialize_item(item, thumbnail_urls[item.file_path]) for item in queue.items]}
            for queue in queues
        ],
        "labelSeparator": LABEL_SEPARATOR,
        "excludeLabel": EXCLUDE_LABEL,
        "alteredCellPattern": ALTERED_CELL_PATTERN.pattern,
        "storageKey": f"stagefit review {fingerprint.hex()}",
        "runPath": str(run_path),
        "nextRunPath": str(RunDirectory(run_path).get_next_free_path()),
        "downloadDirectory": platformdirs.user_downloads_dir(),
        "isWindows": os.name == "nt",
    }
    write_page(output_path, "review.html", title=f"Review of {run_path.name}", page_data=page_data)


def _serialize_item(item: ReviewItem, thumbnail_url: str | None) -> dict[str, object]:
    return {
        "path": item.path,
        "displayName": item.display_name,
        "label": item.label,
        "suggestedLabel": item.suggested_label,
        "confidenceText": item.confidence_text,
        "topClasses": item.top_classes,
        "note": item.note,
        "thumbnailUrl": thumbnail_url,
        "fileUrl": item.file_path.absolute().as_uri(),
    }
