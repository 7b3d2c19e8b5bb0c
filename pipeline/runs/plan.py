"""What a training request means for a run directory: to start, continue, rewind, branch or restore.

`create_plan` decides, and writes nothing. `apply_plan` changes the directory, after every check has passed.
"""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.common.errors import Argument, Setting, UserError
from pipeline.common.logging import logger
from pipeline.config import STAGE_INDICES, Config, ConfigScope, filter_keys_by_scope
from pipeline.config.loading import ConfigOverrides, build_config
from pipeline.data.provenance import SplitProvenance
from pipeline.data.readers.layouts import check_data_source
from pipeline.data.scan import compute_digest
from pipeline.models.artifact import read_model_artifact, read_model_metadata
from pipeline.models.hdf5 import CorruptCheckpointError
from pipeline.models.registry import check_model_config
from pipeline.runs.checkpoint import Checkpoint, read_checkpoint
from pipeline.runs.config_diff import (
    apply_config,
    filter_split_keys,
    find_changed_keys,
    find_conflicting_keys,
    get_first_affected_stage,
)
from pipeline.runs.correction_history import CORRECTIONS_DIRECTORY, list_correction_tables, store_correction_tables
from pipeline.runs.dataset_diff import compute_dataset_diff, find_inherited_fit, load_unchanged_dataset
from pipeline.runs.directory import RunDirectory
from pipeline.runs.initialization import RunSetup, set_up_run
from pipeline.runs.request import TrainingRequest
from pipeline.runs.state import RunState


@dataclass(frozen=True)
class StartingPoint:
    run: Checkpoint | RunSetup
    """A checkpoint to train on from, or a run whose model has yet to be initialized."""
    correction_tables: list[Path]
    """The tables for the run to store."""

    def replace_state(self, **values: Any) -> StartingPoint:
        return replace(self, run=replace(self.run, state=self.run.state.replace_fields(**values)))


@dataclass(frozen=True)
class Start:
    """A new run, from pretrained weights, a weights file, or another run's best weights on new data."""

    start: StartingPoint


@dataclass(frozen=True)
class Continue:
    """The directory's own commit, trained on."""

    start: StartingPoint
    has_new_config: bool


@dataclass(frozen=True)
class Rewind:
    """The directory's own run, as it was before `first_stage`. The results that this drops are set aside."""

    start: StartingPoint
    first_stage: int


@dataclass(frozen=True)
class Branch:
    """A new run that shares the stages of `parent` that its settings leave unchanged."""

    start: StartingPoint
    parent: RunDirectory


@dataclass(frozen=True)
class Restore:
    """A checkpoint file from `source_directory`. The directory's own run, if it has one, is set aside."""

    start: StartingPoint
    source_directory: RunDirectory


type RunPlan = Start | Continue | Rewind | Branch | Restore


def create_plan(request: TrainingRequest, run_directory: RunDirectory) -> RunPlan:
    """Decide what `request` means, or raise a `UserError`. It reads the data, and writes only to the cache."""
    if request.resume:
        plan = _plan_restore(request, run_directory, request.resume)
    else:
        plan = _plan_from_directory(request, run_directory)
    state = plan.start.run.state
    state.task.check_recall(state.config.predict.recall)
    _check_stage_order(state, request)
    return plan


def apply_plan(plan: RunPlan, checkpoint: Checkpoint, run_directory: RunDirectory) -> Checkpoint:
    """Make `run_directory` match `plan`, whose initialized checkpoint is given. Return it as committed."""
    state = checkpoint.state
    has_commit = run_directory.last_path.exists()
    if isinstance(plan, Rewind):
        run_directory.discard_stages(plan.first_stage)
    elif isinstance(plan, Restore) and has_commit:
        run_directory.discard_stages(max(state.latest_stage, 1))
    store_correction_tables(run_directory.path, plan.start.correction_tables, Path(state.source))
    if isinstance(plan, Branch):
        run_directory.copy_stage_files(plan.parent, state)
    elif isinstance(plan, Restore):
        run_directory.copy_stage_files(plan.source_directory, state)
    _write_initial_weights(plan.start.run, checkpoint, run_directory)
    match plan:
        case Continue():
            must_commit = plan.has_new_config
        case Start() | Branch():
            must_commit = has_commit or state.latest_stage > 0
        case Rewind() | Restore():
            must_commit = True
    if must_commit:
        checkpoint = run_directory.commit(checkpoint)
    else:
        run_directory.sync_artifacts(checkpoint)
    run_directory.write_config(state.resolve_config(), overwrite_edits=True)  # the plan has taken the edits in
    run_directory.write_sample_tables(checkpoint)
    return checkpoint


def list_stages_to_train(state: RunState, request: TrainingRequest) -> list[int]:
    return [stage_index for stage_index in state.remaining_stages if stage_index in request.stages]


def build_checked_config(*overrides: ConfigOverrides) -> Config:
    config = build_config(*overrides)
    check_model_config(config)
    return config


def _write_initial_weights(run: Checkpoint | RunSetup, checkpoint: Checkpoint, run_directory: RunDirectory) -> None:
    state = checkpoint.state
    path = run_directory.get_stage_path(0)
    if isinstance(run, RunSetup) and run.weights_path:
        keeps_head = state.config.get_stage(state.remaining_stages[0]).method == "gradient"
        if state.previous and not keeps_head:
            run_directory.link_file(run.weights_path, path)
        else:
            replace(checkpoint.get_model_artifact(None), provenance=run.inherited_provenance).write(path)
    elif 0 not in state.stages:
        run_directory.remove_files([path.name])


def _merge_config(base: ConfigOverrides, request: TrainingRequest) -> Config:
    """Return the request's settings over a run's. Correction tables accumulate, so no round of review is lost."""
    config = build_checked_config(base, request.overrides)
    if not config.data.corrections:
        return config
    tables = dict.fromkeys([*build_config(base).data.corrections, *config.data.corrections])
    return config.replace_settings({"data.corrections": list(tables)})


def _resolve_source(request: TrainingRequest, last_known_source: Path | None) -> Path:
    source = request.data or last_known_source
    if source is None:
        raise UserError(
            f"{request.run_directory} is a new run, so it needs data: expected a directory of images or a label table."
        )
    if request.data is None and not source.exists():
        raise UserError(f"The run's data is no longer at {source}. Give its new location as the data.")
    check_data_source(source)
    return source.absolute()


def _identify_origin(request: TrainingRequest, run_directory: RunDirectory) -> list[str]:
    if request.weights:
        read_model_metadata(request.weights)  # raises for a file that is not a checkpoint
        return [compute_digest(request.weights.read_bytes())]
    if not request.from_run:
        return []
    references = run_directory.create_references(request.from_run)
    parent_checkpoint = RunDirectory(request.from_run).read_checkpoint(with_weights=False)
    return [*references, parent_checkpoint.state.run_id] if parent_checkpoint else references


def _plan_from_directory(request: TrainingRequest, run_directory: RunDirectory) -> RunPlan:
    checkpoint = run_directory.read_checkpoint()
    origin = _identify_origin(request, run_directory)
    if checkpoint and (not origin or set(origin) & set(checkpoint.state.origin)):
        return _plan_own_commit(request, run_directory, checkpoint)
    if checkpoint and checkpoint.state.latest_stage:
        raise UserError(
            t"{Argument('from_run' if request.from_run else 'weights')} starts a run, but {run_directory.path} has "
            t"begun already. Use a new directory, such as {Argument('run', run_directory.get_next_free_path())}."
        )
    if request.from_run:
        plan = _plan_branch(request, run_directory, RunDirectory(request.from_run))
    else:
        plan = _plan_start(request, run_directory)
    start = plan.start.replace_state(
        run_id=uuid.uuid4().hex, origin=origin, redone_stage=request.redo, resumed_from=None
    )
    return replace(plan, start=start)


def _plan_start(request: TrainingRequest, run_directory: RunDirectory) -> Start:
    metadata = read_model_metadata(request.weights) if request.weights else None
    weights_values = metadata.config.flatten() if metadata else {}
    model_values = {key: weights_values[key] for key in filter_keys_by_scope(weights_values, ConfigScope.MODEL)}
    config = build_checked_config(model_values, request.overrides)
    if request.weights and not metadata and config.model.normalization == "backbone":
        raise UserError(
            t"{request.weights} does not record how its images were normalised. "
            t"Add {Setting('model.normalization', 'X')}:\n"
            t"  symmetric   -1 to 1, as InceptionV3's preprocess_input\n"
            t"  samplewise  each image standardised, as the Food-101 tutorial trains\n"
            t"  unit        divided by 255 (rescale=1./255)\n"
            t"  mean, imagenet or none (see docs/settings.md)"
        )
    source = _resolve_source(request, run_directory.get_data_source())
    return Start(_start_afresh(request, run_directory, config, source, request.weights))


def _plan_own_commit(request: TrainingRequest, run_directory: RunDirectory, checkpoint: Checkpoint) -> RunPlan:
    state = checkpoint.state
    config = _merge_config(run_directory.read_config_with_edits(state), request)
    source = _resolve_source(request, run_directory.get_data_source() or Path(state.source))
    redo = request.redo or 0
    rewinds = 0 < redo <= state.latest_stage and not _is_repeated_redo(
        request, run_directory, checkpoint, config, source
    )
    continues = state.latest_stage > 0 and not rewinds
    if continues:
        start = _continue_checkpoint(request, run_directory, checkpoint, config, source)
    else:
        is_reseeded = config.seed != state.config.seed
        start = _rewind_checkpoint(request, run_directory, checkpoint, config, source, redo or 1, is_reseeded)
    start = start.replace_state(run_id=state.run_id, origin=state.origin, previous=state.previous)
    if redo:
        start = start.replace_state(redone_stage=redo)
    if continues:
        return Continue(start, has_new_config=start.run.state.config != state.config)
    return Rewind(start, redo) if rewinds else Start(start)


def _is_repeated_redo(
    request: TrainingRequest, run_directory: RunDirectory, checkpoint: Checkpoint, config: Config, source: Path
) -> bool:
    redo = request.redo or 0
    tables = request.correction_tables
    state = checkpoint.state
    return (
        redo == state.redone_stage
        and config.finder == state.config.finder
        and all(get_first_affected_stage([key]) < redo for key in find_changed_keys(state, config))
        and not (redo == 1 and compute_dataset_diff(checkpoint, source, run_directory, tables).has_changes)
    )


def _plan_branch(request: TrainingRequest, run_directory: RunDirectory, parent: RunDirectory) -> Start | Branch:
    checkpoint = parent.read_trained_checkpoint(with_weights=True)
    state = checkpoint.state
    config = _merge_config(state.config.flatten(), request)
    source = _resolve_source(request, parent.get_data_source() or Path(state.source))
    changed_keys = find_changed_keys(state, config)
    names_data = request.data or "data.corrections" in request.overrides  # a table may have been saved again
    if not request.redo and (
        filter_keys_by_scope(changed_keys, ConfigScope.IMAGES)
        or (names_data and compute_dataset_diff(checkpoint, source, parent, request.correction_tables).has_changes)
    ):
        logger.info(f"New data: starting from the best weights of {parent.path}, with old images in their old splits.")
        start = _start_afresh(request, parent, config, source, parent.get_verified_best_path(checkpoint))
        start = _restore_excluded_splits(start, checkpoint)
        if set(changed_keys) <= {"data.corrections"} and start.run.state.classes == state.classes:
            start = start.replace_state(inherited_fit=find_inherited_fit(checkpoint, start.run.samples))
        return Start(start.replace_state(previous=run_directory.create_references(parent.path)))
    no_stage = len(STAGE_INDICES) + 1
    first_stage = min(
        get_first_affected_stage(find_conflicting_keys(state, config), no_stage),
        request.redo or no_stage,
        *(stage_index for stage_index, stage_state in state.stages.items() if not stage_state.finished),
    )
    if first_stage <= state.latest_stage:
        start = _rewind_checkpoint(request, parent, checkpoint, config, source, first_stage)
    else:
        start = _continue_checkpoint(request, parent, checkpoint, config, source)
    shared_stages = " and ".join(str(stage_index) for stage_index in start.run.state.stages if stage_index)
    stages_text = f"stage {shared_stages}" if shared_stages else "no stage"
    split_text = "" if filter_split_keys(changed_keys) else ", its split"
    logger.info(f"From {parent.path}: its settings{split_text} and {stages_text}.")
    return Branch(start.replace_state(previous=[]), parent)


def _plan_restore(request: TrainingRequest, run_directory: RunDirectory, checkpoint_path: Path) -> RunPlan:
    checkpoint = read_checkpoint(checkpoint_path)
    state = checkpoint.state
    try:
        own_checkpoint = run_directory.read_checkpoint()
    except CorruptCheckpointError:
        own_checkpoint = None
    config = _merge_config(state.config.flatten(), request)
    if own_checkpoint:
        own_state = own_checkpoint.state
        is_repeated = state.commit == own_state.resumed_from and not find_changed_keys(own_state, config)
        if is_repeated or state.commit == own_state.commit:
            return _plan_own_commit(request, run_directory, own_checkpoint)
    if request.redo:
        raise UserError(
            t"{Argument('resume')} continues exactly where the file stopped, so it cannot be combined with "
            t"{Argument('redo')}. Do one, then the other."
        )
    source_directory = RunDirectory(checkpoint_path.parent)
    source = _resolve_source(request, Path(state.source))
    if state.latest_stage:
        has_tables = (source_directory.path / CORRECTIONS_DIRECTORY).exists()
        table_directory = source_directory if has_tables else run_directory
        start = _continue_checkpoint(request, table_directory, checkpoint, config, source)
    else:
        start = _rewind_checkpoint(request, source_directory, checkpoint, config, source, first_stage=1)
    return Restore(start.replace_state(resumed_from=state.commit), source_directory)


def _start_afresh(
    request: TrainingRequest,
    directory: RunDirectory,
    config: Config,
    source: Path,
    weights_path: Path | None,
    previous_splits: SplitProvenance | None = None,
) -> StartingPoint:
    """`directory` holds the earlier correction tables."""
    tables = list_correction_tables(directory.path, config, request.correction_tables)
    return StartingPoint(set_up_run(config, request.overrides, source, weights_path, previous_splits, tables), tables)


def _restore_excluded_splits(start: StartingPoint, previous: Checkpoint) -> StartingPoint:
    """Record the split that each image had in `previous` before a correction excluded it."""
    split_by_path = {row["path"]: row["split"] for row in previous.audit_report.get("corrected", [])}
    split_by_path |= {sample.path: sample.split for sample in previous.samples}
    audit_report = start.run.audit_report.copy()
    audit_report["corrected"] = [
        row | {"split": row["split"] or split_by_path.get(row["path"], "")} for row in audit_report["corrected"]
    ]
    return replace(start, run=replace(start.run, audit_report=audit_report))


def _continue_checkpoint(
    request: TrainingRequest, directory: RunDirectory, checkpoint: Checkpoint, config: Config, source: Path
) -> StartingPoint:
    checkpoint = checkpoint.relocate_data(source)
    state = apply_config(checkpoint.state, config, directory)
    dataset = load_unchanged_dataset(checkpoint, source, directory, request.correction_tables)
    checkpoint = replace(checkpoint, state=state, provenance=checkpoint.provenance.add_sketches(dataset.image_metadata))
    return StartingPoint(checkpoint, list_correction_tables(directory.path, config, request.correction_tables))


def _rewind_checkpoint(
    request: TrainingRequest,
    directory: RunDirectory,
    checkpoint: Checkpoint,
    config: Config,
    source: Path,
    first_stage: int,
    is_reseeded: bool = False,
) -> StartingPoint:
    """Return `checkpoint` as it was before `first_stage`, from the stage files in `directory`."""
    stages = {index: stage_state for index, stage_state in checkpoint.state.stages.items() if index < first_stage}
    state = checkpoint.state.replace_fields(stages=stages)
    best = state.best
    if not state.latest_stage or best is None:
        weights_path = directory.get_stage_path(0) if 0 in stages else None
        if weights_path and not weights_path.exists():
            raise UserError(f"The run began with the weights in {weights_path}, which is missing. Restore it.")
        splits_again = is_reseeded or filter_split_keys(find_changed_keys(checkpoint.state, config))
        previous_splits = None if splits_again else checkpoint.provenance.restrict_to(checkpoint.samples)
        start = _start_afresh(request, directory, config, source, weights_path, previous_splits)
        return start if splits_again else _restore_excluded_splits(start, checkpoint)
    stage_path = directory.get_stage_path(best.stage)
    if not stage_path.exists():
        raise UserError(
            t"Stage {first_stage} starts from {stage_path}, which is missing. Restore it, or use {Argument('redo', 1)}."
        )
    artifact = read_model_artifact(stage_path)
    state = state.replace_fields(
        log=[record for record in state.log if record.stage < first_stage],
        active_stage=None,
        resumed_from=None,
        diagnosis=state.diagnosis if state.diagnosis and state.diagnosis.stage < first_stage else None,
        refit_position=best.position if artifact.weights_before_refit else None,
        ood_position=best.position if artifact.ood_statistics else None,
    )
    rewound = replace(
        checkpoint,
        state=state,
        weights=artifact.without_refit().weights,
        optimizer_state=[],
        stage_best_weights={},
        stage_start_weights={},
        refit_weights={name: artifact.weights[name] for name in artifact.weights_before_refit},
        ood_statistics=artifact.ood_statistics,
    )
    return _continue_checkpoint(request, directory, rewound, config, source)


def _check_stage_order(state: RunState, request: TrainingRequest) -> None:
    stages = list_stages_to_train(state, request)
    if not stages:
        if not state.latest_stage:
            raise UserError(f"There is nothing to train: stage{request.stages[0]}.epochs is 0, expected 1 or more.")
        return
    next_stage = state.remaining_stages[0]
    has_begun = next_stage in state.stages
    if next_stage == stages[0] or (0 in state.stages and not has_begun):
        return
    message = (
        t"Stage {stages[0]} follows stage {next_stage}, which has not finished. "
        t"Train it first with {Argument('stage', next_stage)}"
    )
    if not has_begun:
        message += t", skip it with {Setting(f'stage{next_stage}.epochs', 0)}, or give {Argument('weights')}"
    raise UserError(message + t".")
