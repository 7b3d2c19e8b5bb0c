"""Running stages. This is the only code that advances a run's state while it trains."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from pipeline.data.image_loader import PLAIN_VIEW, ImageLoader
from pipeline.data.sampler import Sampler
from pipeline.data.sampling import select_stratified_prefix
from pipeline.inference.ood import fit_ood_statistics
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.runs.snapshot import apply_snapshot, get_snapshot
from pipeline.runs.state import RunState
from pipeline.training.compute_policy import create_embedding_extractor
from pipeline.training.context import StageContext
from pipeline.training.methods import get_training_method
from pipeline.training.preparation import ModelFactory, open_image_loader
from pipeline.training.probing import fit_probe

_OOD_TRAIN_COUNT = 1000
_OOD_VAL_COUNT = 600
_OOD_MIN_PER_STRATUM = 10


def run_stages(
    checkpoint: Checkpoint,
    stage_indices: Sequence[int],
    model_factory: ModelFactory,
    callbacks: Sequence[Any],
    run_directory: RunDirectory | None,
) -> Checkpoint:
    """Train the stages in order, commit every snapshot, and return the last checkpoint.

    Workers other than the chief have no `run_directory`, and commit nothing.
    """
    output_directory = run_directory.path if run_directory else None
    with open_image_loader(checkpoint.state) as image_loader:
        for stage_index in stage_indices:
            method = get_training_method(checkpoint.state.resolve_config(), stage_index)
            context = StageContext(checkpoint, stage_index, image_loader, model_factory, callbacks, output_directory)
            with closing(method.fit_stage(context, get_snapshot(checkpoint, stage_index))) as snapshots:
                for snapshot in snapshots:
                    checkpoint = apply_snapshot(checkpoint, snapshot)
                    if run_directory is None:
                        continue
                    if stage_index == stage_indices[-1] and not method.has_steps:
                        # Its features are cached, so this takes no time and saves a second commit.
                        checkpoint = _finalize_best_model(checkpoint, image_loader)
                    checkpoint = run_directory.commit(checkpoint)
        if run_directory and _needs_finalizing(checkpoint.state):
            checkpoint = run_directory.commit(_finalize_best_model(checkpoint, image_loader))
    return checkpoint


def _needs_finalizing(state: RunState) -> bool:
    return state.best is not None and (state.ood_position != state.best.position or state.diagnosis is None)


def _finalize_best_model(checkpoint: Checkpoint, image_loader: ImageLoader) -> Checkpoint:
    """Add the best model's out-of-distribution statistics, and label issues if the run has none yet.

    It reads the rows that training left in the cache, so only the layers that trained run again.
    """
    state = checkpoint.state
    best = state.best
    if best is None or not _needs_finalizing(state):
        return checkpoint
    config = state.resolve_config()
    stage_index = best.stage or min(index for index in state.stages if index)
    sampler = Sampler(config, state.task, checkpoint.samples)
    weights = checkpoint.get_weights_at(best)
    policy = state.stages[stage_index].policy
    _, extractor = create_embedding_extractor(checkpoint.architecture, weights, config, sampler, image_loader, policy)
    view = sampler.list_cached_views(stage_index)[0]
    diagnosis = state.diagnosis
    if diagnosis is None:
        probe = fit_probe(checkpoint, extractor, sampler, [view], is_distributed=False)
        diagnosis = probe.diagnose(state.task, state.latest_stage, epoch=0, is_fine_tuned=True)
    train_samples = sorted(sampler.train_samples, key=lambda sample: sample.digest)
    strata = state.task.get_strata([sample.label for sample in train_samples])
    indices = select_stratified_prefix(strata, _OOD_TRAIN_COUNT, _OOD_MIN_PER_STRATUM)
    train_samples = [train_samples[index] for index in indices]
    val_samples = sorted(sampler.val_samples, key=lambda sample: sample.digest)[:_OOD_VAL_COUNT]
    ood_statistics = fit_ood_statistics(
        extractor.compute_features(train_samples, view),
        [strata[index] for index in indices],
        extractor.compute_features(val_samples, PLAIN_VIEW),
        checkpoint.get_group_ids(train_samples),
        checkpoint.get_group_ids(val_samples),
    )
    state = state.replace_fields(diagnosis=diagnosis, ood_position=best.position)
    return replace(checkpoint, state=state, ood_statistics=ood_statistics)
