"""Checks of a run's training log and learning curve."""

from collections.abc import Iterator, Sequence

from pipeline.common.errors import Setting
from pipeline.reporting.metrics import Verdict, create_verdict
from pipeline.runs.state import RunState
from pipeline.tasks.intervals import compute_wilson_interval
from pipeline.tasks.scores import CurvePoint

_OVERFIT_ACCURACY_GAP = 0.15
_OVERFIT_LOSS_RATIO = 1.1
_IMPROVING_LOSS_RATIO = 0.98
_FITTED_LOSS_RATIO = 2 / 3  # of the training loss to the validation loss
_MIN_ERROR_REDUCTION = 0.05
_MIN_CURVE_IMAGES = 100


def check_stages(state: RunState) -> Iterator[Verdict]:
    best = state.best
    assert best is not None
    for stage_index, stage_state in sorted(state.stages.items()):
        if not stage_index:
            continue
        if not stage_state.finished:
            text = f"Stage {stage_index} has not finished."
            yield create_verdict("unfinished", "warning", text, "Repeat its command to go on.")
            continue
        # A later stage that is kept has already continued what an earlier one left undone.
        improving_verdict = _check_still_improving(state, stage_index) if stage_index >= best.stage else None
        if improving_verdict:
            yield improving_verdict
        if stage_index == best.stage and not best.epoch:
            text = f"No epoch of stage {stage_index} clearly beat the solved head that it began with, which is kept."
            advice = "Try --config fast, which solves its head without epochs."
        elif stage_index > best.stage and stage_state.best:
            text = f"Stage {stage_index} did not clearly improve on what came before, so its weights are not kept."
            advice = f"To save time in a new run, set stage{stage_index}.epochs=0."
        else:
            continue
        yield create_verdict("stage_not_kept", "good", text, "" if improving_verdict else advice)


def _check_still_improving(state: RunState, stage_index: int) -> Verdict | None:
    records = [record for record in state.log if record.stage == stage_index]
    stage_best = state.stages[stage_index].best
    if len(records) < 2 or not stage_best:
        return None
    last = records[-1]
    earlier = records[-1 - max(len(records) // 3, 1)]
    is_falling = last.val_loss < _IMPROVING_LOSS_RATIO * earlier.val_loss
    # Once the training images are fitted, the loss falls because the rate decays, and a longer stage ends no better.
    is_fitted = last.loss < _FITTED_LOSS_RATIO * last.val_loss
    if stage_best.epoch != last.epoch or last.val_accuracy >= 1 or is_fitted or not is_falling:
        return None
    text = (
        f"It was still improving when stage {stage_index} ended: the validation loss fell from "
        f"{earlier.val_loss:.3g} at epoch {earlier.epoch} to {last.val_loss:.3g} at the last."
    )
    setting = f"stage{stage_index}.epochs={2 * last.epoch}"
    advice = f"In a new run, set {setting}."
    if stage_index == state.latest_stage:
        advice = f"Repeat the command with --set {setting}."
    return create_verdict("still_improving", "warning", text, advice)


def check_overfitting(state: RunState) -> Iterator[Verdict]:
    """Not for a solved head, which always fits its training images and has its penalty chosen on held-out ones."""
    best = state.best
    assert best is not None
    records = [record for record in state.log if record.stage == best.stage]
    best_record = next((record for record in records if record.epoch == best.epoch), None)
    if not best_record:
        return
    upper_bound = best.val_accuracy
    if image_count := best.calibration.images:
        _, upper_bound = compute_wilson_interval(best.val_accuracy * image_count, image_count)
    if best_record.accuracy - best.val_accuracy >= _OVERFIT_ACCURACY_GAP and best_record.accuracy > upper_bound:
        text = (
            f"It overfits: its {state.task.accuracy_name} is {best_record.accuracy:.0%} on its training images, "
            f"but {best.val_accuracy:.0%} on held-out ones."
        )
        advice = "Go by the held-out figures. More images help most, and then more augmentation."
        yield create_verdict("overfitting", "warning", text, advice)
    elif records[-1].val_loss > _OVERFIT_LOSS_RATIO * best.val_loss + 0.01 and records[-1].loss < best_record.loss:
        text = f"Stage {best.stage} overfitted after epoch {best.epoch}, so that epoch's weights are the ones kept."
        advice = "More epochs of that stage will not help. More images or augmentation would."
        yield create_verdict("overfitting", "warning", text, advice)


def check_image_size(state: RunState) -> Iterator[Verdict]:
    if state.larger_size:
        height, width = state.resolve_config().data.shape
        text = (
            f"More pixels would probably help: a sample did far better at {width}x{height} px than at a smaller size."
        )
        advice = f"In a new run, set {Setting('data.size', state.larger_size)}, or use --config accurate."
        yield create_verdict("more_pixels", "good", text, advice)


def check_learning_curve(curve: Sequence[CurvePoint], is_fine_tuned: bool, needs_more_data: bool) -> Iterator[Verdict]:
    """`needs_more_data` means that another verdict advises more images, which this one must not contradict."""
    if len(curve) < 2:
        return
    full = curve[-1]
    half = min(curve[:-1], key=lambda point: abs(2 * point["images"] - full["images"]))
    half_error_rate = 1 - half["accuracy"]
    full_error_rate = 1 - full["accuracy"]
    step = f"going from {half['images']:,} to {full['images']:,} images"
    if full_error_rate < (1 - _MIN_ERROR_REDUCTION) * half_error_rate and full["loss"] < half["loss"]:
        reduction = 1 - full_error_rate / half_error_rate
        text = f"More images would probably help: {step} cut the held-out errors by {reduction:.0%}."
        advice = "`stagefit review` shows which new images to label first."
    elif full["images"] < _MIN_CURVE_IMAGES:
        text = f"There are too few images to measure what more would bring: {step} made no clear difference."
        advice = "With so few, more nearly always help."
    elif is_fine_tuned:
        text = f"It is unclear whether more images would help: for a head on frozen layers, {step} gained little."
        advice = "This model's layers were trained too, and may well gain more."
    elif needs_more_data:
        text = f"Over all images, {step} made no clear difference."
        advice = "Add those that the cautions ask for, not more of everything."
    else:
        text = f"More images of the same kind may not help much: {step} made no clear difference."
        advice = "Checking the first labels in suspects.csv may gain more."
    yield create_verdict("more_photos", "good", text, advice)
