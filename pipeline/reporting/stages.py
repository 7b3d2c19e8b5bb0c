"""What each stage of a run did, whether its learning rate was sound, and why it was or was not kept."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.run import StageConfig
from pipeline.models.artifact import ValidationResult
from pipeline.models.registry import get_train_from
from pipeline.runs.state import EpochRecord, RunState

_MIN_LOSS_CHANGE = 0.03  # relative to the first epoch
_MAX_START_LOSS_RATIO = 2
_LOSS_TOLERANCE = 0.1
_SCHEDULE_DESCRIPTIONS = {
    "constant": "a constant rate of {rate}",
    "poly": "a rate that decays from {rate}",
    "step": "a rate that drops in steps from {rate}",
    "cosine": "a rate that decays from {rate} along a cosine",
    "one_cycle": "a rate that rises to {rate} and then decays",
    "cyclic": "a rate that cycles up to {rate}",
}


class StageRow(NamedTuple):
    """One row of the report's table of stages."""

    title: str
    val_accuracy: float
    val_loss: float
    is_solved: bool
    is_kept: bool


class StageSummary(NamedTuple):
    stage_index: int
    config: StageConfig
    is_solved: bool
    epoch_count: int
    seconds: float
    rows: list[StageRow]
    description: str
    """Sentences whose first subject is the stage."""


def summarize_stages(state: RunState) -> list[StageSummary]:
    """Return a summary of each stage that has a validation result."""
    config = state.resolve_config()
    summaries = []
    for stage_index, stage_state in sorted(state.stages.items()):
        if not stage_index or not stage_state.best:
            continue
        records = [record for record in state.log if record.stage == stage_index]
        is_solved = not stage_state.step
        sentences = ["solved the head on frozen features."]
        if not is_solved:
            start_loss = _get_start_loss(state, stage_index)
            sentences = [_describe_work(state, stage_index), _assess_learning_rate(records, start_loss)]
        sentences.append(_explain_selection(state, stage_state.best))
        summary = StageSummary(
            stage_index=stage_index,
            config=config.get_stage(stage_index),
            is_solved=is_solved,
            epoch_count=stage_state.epoch,
            seconds=sum(record.seconds for record in records),
            rows=_list_rows(state, stage_state.best, [] if is_solved else records),
            description=" ".join(sentences),
        )
        summaries.append(summary)
    return summaries


def _list_rows(state: RunState, stage_best: ValidationResult, records: Sequence[EpochRecord]) -> list[StageRow]:
    """A solved head that no epoch beat matches no row of log.csv, so the best epoch gets a row of its own."""
    is_solved = not stage_best.epoch or not records
    title = "solved head" if is_solved else f"epoch {stage_best.epoch}"
    rows = [StageRow(title, stage_best.val_accuracy, stage_best.val_loss, is_solved, stage_best == state.best)]
    if is_solved and records:
        record = min(records, key=lambda record: record.val_loss)
        if state.config.monitor == "val_accuracy":
            record = max(records, key=lambda record: (record.val_accuracy, -record.val_loss))
        rows.append(StageRow(f"epoch {record.epoch}", record.val_accuracy, record.val_loss, False, False))
    return rows


def _describe_work(state: RunState, stage_index: int) -> str:
    config = state.resolve_config()
    stage_config = config.get_stage(stage_index)
    stage_state = state.stages[stage_index]
    train_from = get_train_from(config, stage_index)
    work = f"trained the head and the backbone from layer {train_from} on"
    if train_from == "head":
        work = "trained only the head, on the frozen backbone"
    elif train_from in ("all", 0):
        work = "trained every layer"
    if stage_state.probe_loss is not None:
        work += ", starting from a solved head"
    schedule = _SCHEDULE_DESCRIPTIONS[stage_config.schedule].format(rate=stage_config.learning_rate)
    origin = "The finder chose that rate." if stage_state.range_test else "The settings gave that rate."
    return f"{work}, with {schedule}. {origin}"


def _get_start_loss(state: RunState, stage_index: int) -> float | None:
    """Return the training loss of the last epoch before the stage."""
    return next((record.loss for record in reversed(state.log) if record.stage < stage_index), None)


def _assess_learning_rate(records: Sequence[EpochRecord], start_loss: float | None) -> str:
    if records and start_loss and records[0].loss > _MAX_START_LOSS_RATIO * start_loss + _LOSS_TOLERANCE:
        return f"It may be too high: the training loss first jumped from {start_loss:.3g} to {records[0].loss:.3g}."
    if len(records) < 2:
        return "One epoch cannot show whether it was sound."
    first_loss = records[0].loss
    last_loss = records[-1].loss
    lowest_loss = min(record.loss for record in records)
    if lowest_loss < (1 - _MIN_LOSS_CHANGE) * first_loss and last_loss < first_loss:
        return f"It was sound: the training loss fell from {first_loss:.3g} to {last_loss:.3g}."
    if last_loss > (1 + _MIN_LOSS_CHANGE) * first_loss:
        return f"It may be too high: the training loss rose from {first_loss:.3g} to {last_loss:.3g}."
    return (
        f"The training loss hardly moved ({first_loss:.3g} to {last_loss:.3g}): either the rate is too low, "
        "or these layers had little left to learn."
    )


def _explain_selection(state: RunState, stage_best: ValidationResult) -> str:
    best = state.best
    assert best is not None
    measure = _format_measure(state, stage_best)
    if stage_best == best and not best.epoch:
        return f"The solved head is the model kept, with {measure}: no epoch beat it by more than noise."
    if stage_best == best:
        return f"It gave the model kept, with the run's best result: {measure}."
    if stage_best.stage < best.stage:
        return f"It reached {measure}, which stage {best.stage} improved on."
    best_measure = _format_measure(state, best)
    return f"It is not kept: {measure} is not clearly better than stage {best.stage}, with {best_measure}."


def _format_measure(state: RunState, result: ValidationResult) -> str:
    if state.config.monitor == "val_loss":
        return f"a validation loss of {result.val_loss:.3f}"
    return f"a validation {state.task.accuracy_name} of {result.val_accuracy:.1%}"
