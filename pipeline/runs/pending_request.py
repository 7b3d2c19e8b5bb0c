"""The request that created a run, stored in run.json until the first commit.

The finder commits nothing, and a run may be killed before its first save. The next command must continue that request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.common.errors import UserError
from pipeline.config.loading import read_config_file
from pipeline.runs.directory import RunDirectory
from pipeline.runs.initialization import UntrainableDataError
from pipeline.runs.request import TrainingRequest


@contextmanager
def track_pending_request(request: TrainingRequest, run_directory: RunDirectory) -> Iterator[TrainingRequest]:
    """Yield `request` merged over the pending one, and store the result. A `UserError` restores the pending one."""
    if run_directory.last_path.exists():
        yield request
        return
    previous_marker = run_directory.read_marker()
    request = _merge_requests(request, previous_marker.get("intent"), run_directory)
    run_directory.update_marker(
        intent={
            "data": str(request.data.absolute()) if request.data else None,
            "settings": request.overrides,
            "start": {name: run_directory.create_references(path) for name, path in request.start_paths.items()},
            "redo": request.redo,
        }
    )
    try:
        yield request
    except UserError as error:
        if not run_directory.last_path.exists():
            run_directory.write_marker(previous_marker)
            if isinstance(error, UntrainableDataError) and error.excluded:
                run_directory.update_marker(data=str(error.source))
                run_directory.write_excluded_samples(error.excluded)
        raise


def _merge_requests(
    request: TrainingRequest, pending: dict[str, Any] | None, run_directory: RunDirectory
) -> TrainingRequest:
    base_overrides = pending["settings"] if pending else {}
    if run_directory.config_path.is_file() and (run_directory.is_config_edited() or not pending):
        base_overrides = read_config_file(run_directory.config_path)
    request = replace(request, overrides=base_overrides | request.overrides)
    if not pending:
        return request
    if pending["data"] and not request.data:
        request = replace(request, data=Path(pending["data"]))
    if request.start_paths:
        return request
    start_paths: dict[str, Any] = {
        name: run_directory.resolve_reference(references) for name, references in pending["start"].items()
    }
    return replace(request, redo=request.redo or pending["redo"], **start_paths)
