"""Migrating format 1 checkpoints in memory as they are read. No file is modified."""

from typing import Any

import h5py
import numpy as np

from pipeline.data.manifest import SPLIT_NAMES
from pipeline.data.provenance import SKETCH_WIDTH, SplitProvenance
from pipeline.models.hdf5 import get_member

JsonObject = dict[str, Any]


def is_format_1(stagefit_group: h5py.Group) -> bool:
    return int(stagefit_group.attrs["format"]) == 1


def migrate_task(record: JsonObject) -> JsonObject:
    return {"name": "single", "classes": record["classes"]}


def migrate_validation_result(result: JsonObject | None) -> JsonObject | None:
    if not result:
        return result
    return result | {"calibration": {"temperature": result["temperature"]}}


def migrate_metadata(metadata: JsonObject) -> JsonObject:
    return metadata | {
        "task": migrate_task(metadata),
        "score": migrate_validation_result(metadata["score"]),
        "tuned": True,  # format 1 does not record it, and this is the conservative value
    }


def migrate_provenance(stagefit_group: h5py.Group) -> SplitProvenance:
    """Return the provenance with zeros for sketches, since format 1 stores only digests."""
    digests = []
    split_indices = []
    for split_index, split_name in enumerate(SPLIT_NAMES):
        for digest in get_member(stagefit_group, f"digests/{split_name}")[()]:
            digests.append(digest.tobytes().hex())
            split_indices.append(split_index)
    sketches = np.zeros((len(digests), SKETCH_WIDTH), np.float16)
    return SplitProvenance(digests, np.array(split_indices, np.uint8), sketches)
