"""Migration of format 1's training state as it is read. No file is changed."""

from typing import Any

from pipeline.data.audit import AuditReport
from pipeline.data.duplicates import find_connected_components
from pipeline.data.manifest import Sample
from pipeline.models.migrations import migrate_task, migrate_validation_result


def migrate_run_state(state: dict[str, Any]) -> dict[str, Any]:
    return state | {
        "task": migrate_task(state),
        "stages": {stage_index: _migrate_stage_state(stage) for stage_index, stage in state["stages"].items()},
        "identity": state["commit"],
        "origin": [state["origin"]] if state["origin"] else [],
    }


def _migrate_stage_state(stage: dict[str, Any]) -> dict[str, Any]:
    method = stage["method"]
    return stage | {
        "best": migrate_validation_result(stage["best"]),
        "policy": method | {"first_cut": method["first_link"]} if method else None,
        "range_test": stage["sweep"],
    }


def migrate_group_ids(samples: list[Sample], audit_report: AuditReport) -> list[int]:
    """Rebuild the group ids, which format 1 does not store, from copies and declared groups."""
    first_copy_by_path = {path: paths[0] for paths in audit_report["near_duplicates"] for path in paths}
    components = find_connected_components(
        len(samples),
        [],
        [sample.digest for sample in samples],
        [sample.group for sample in samples],
        [first_copy_by_path.get(sample.path) for sample in samples],
    )
    group_id_by_index = {index: group_id for group_id, component in enumerate(components) for index in component}
    return [group_id_by_index[index] for index in range(len(samples))]
