"""Which settings may change after training has begun."""

from pipeline.common.errors import Argument, UserError, format_setting_value
from pipeline.config import SETTING_EFFECTS, Config, ConfigScope, filter_keys_by_scope
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import RunState

_MAX_LISTED_KEYS = 3


def get_first_affected_stage(keys: list[str], default: int = 1) -> int:
    return min((SETTING_EFFECTS[key].first_stage for key in keys), default=default)


def find_changed_keys(state: RunState, config: Config) -> list[str]:
    """Return the changed keys that affect a result. An automatic setting equals both `auto` and its chosen value."""
    requested = state.config.flatten()
    resolved = state.resolve_config().flatten()
    changed_keys = [key for key, value in config.flatten().items() if value not in (requested[key], resolved[key])]
    return filter_keys_by_scope(changed_keys, ~ConfigScope.NOTHING)


def find_conflicting_keys(state: RunState, config: Config) -> list[str]:
    """Return the changed keys that would alter what has already been trained."""
    stage_index = state.latest_stage
    keys = [key for key in find_changed_keys(state, config) if SETTING_EFFECTS[key].first_stage <= stage_index]
    if state.active_stage == stage_index and _extends_latest_stage(state, config):
        return [key for key in keys if key != f"stage{stage_index}.epochs"]
    return keys


def filter_split_keys(keys: list[str]) -> list[str]:
    """Return the keys that affect only the split. The seed is not one: a reseeded branch keeps its parent's split."""
    training_keys = filter_keys_by_scope(keys, ConfigScope.TRAINING)
    return [key for key in filter_keys_by_scope(keys, ConfigScope.SPLIT) if key not in training_keys]


def apply_config(state: RunState, config: Config, run_directory: RunDirectory) -> RunState:
    """Return the state of a begun run with `config`, or raise if that would alter what has been trained."""
    if conflicting_keys := find_conflicting_keys(state, config):
        raise _create_conflict_error(state, config, conflicting_keys, run_directory)
    if _extends_latest_stage(state, config):
        state = _extend_latest_stage(state, config.get_stage(state.latest_stage).epochs)
    requested = state.config.flatten()
    return state.replace_fields(config=config.replace_settings({key: requested[key] for key in state.get_choices()}))


def _extends_latest_stage(state: RunState, config: Config) -> bool:
    return config.get_stage(state.latest_stage).epochs > state.config.get_stage(state.latest_stage).epochs


def _extend_latest_stage(state: RunState, epoch_count: int) -> RunState:
    stage_state = state.stages[state.latest_stage]
    first_epoch = stage_state.epoch if stage_state.finished else stage_state.segments[-1][1]
    extended = stage_state.replace_fields(
        segments=[*stage_state.segments, (first_epoch, epoch_count)],
        finished=False,
        stale_epochs=0 if stage_state.finished else stage_state.stale_epochs,
    )
    return state.replace_fields(stages=state.stages | {state.latest_stage: extended}, redone_stage=None)


def _create_conflict_error(state: RunState, config: Config, keys: list[str], run_directory: RunDirectory) -> UserError:
    old_values = state.resolve_config().flatten()
    new_values = config.flatten()
    lines = [
        f"{key} was {format_setting_value(old_values[key])} when this run trained, "
        f"and is now {format_setting_value(new_values[key])}."
        for key in keys[:_MAX_LISTED_KEYS]
    ]
    if len(keys) > _MAX_LISTED_KEYS:
        lines.append(f"{len(keys) - _MAX_LISTED_KEYS} more settings differ.")
    differences = "\n".join(lines)
    stage_index = get_first_affected_stage(keys)
    return UserError(
        t"{differences}\nAdd {Argument('redo', stage_index)} to train stage {stage_index} and later ones again "
        t"(their files are kept), or branch with {Argument('from_run', run_directory.path)} "
        t"{Argument('run', run_directory.get_next_free_path())}."
    )
