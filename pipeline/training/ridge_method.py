"""The training method that solves the head in closed form. It needs no TensorFlow."""

import time
from collections.abc import Generator

from pipeline.common.logging import logger
from pipeline.data.sampler import Sampler
from pipeline.models.registry import list_head_kinds
from pipeline.runs.snapshot import StageSnapshot
from pipeline.training.compute_policy import create_embedding_extractor
from pipeline.training.context import StageContext
from pipeline.training.probing import fit_probe
from pipeline.training.solved_stage import SolvedHead, create_solved_snapshot


class RidgeMethod:
    has_steps = False

    def fit_stage(self, context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
        start_time = time.monotonic()
        checkpoint = context.checkpoint
        stage_index = context.stage_index
        state = checkpoint.state
        config = state.resolve_config()
        initial_weights = checkpoint.get_weights_at(state.best)
        sampler = Sampler(config, state.task, checkpoint.samples)
        policy, extractor = create_embedding_extractor(
            checkpoint.architecture, initial_weights, config, sampler, context.image_loader, None
        )
        logger.info(
            f"Stage {stage_index}: solving a head on {extractor.width:,} features; "
            f"frozen layers run in {'int8' if policy.int8 else 'float'}."
        )
        requested_centers = state.config.model.centres
        max_center_count = None if requested_centers == "auto" else requested_centers
        views = sampler.list_views(stage_index)
        probe = fit_probe(checkpoint, extractor, sampler, views, list_head_kinds(state.config), max_center_count)
        result = probe.validate(state.task, stage_index, epoch=1)
        is_train = ~probe.held_out
        head = SolvedHead(
            description=f"Cross-validation chose a {probe.head.kind} head with a penalty of {probe.head.penalty:g}",
            weights=probe.head.weights,
            refit_weights=probe.head.refit_weights,
            settings=probe.head.settings,
            result=result,
            train_logits=probe.out_of_fold[is_train],
            train_targets=probe.targets[is_train],
            diagnosis=probe.diagnose(state.task, stage_index, 1, state.is_fine_tuned_at(state.best)),
            policy=policy,
        )
        snapshot = create_solved_snapshot(context, head, start_time)
        # The caller's commit occupies one core. Test images are scored in float, so int8 rows would not be read.
        test_samples = [] if policy.int8 else [sample for sample in checkpoint.samples if sample.split == "test"]
        with extractor.prefetch_rows(test_samples):
            yield snapshot
