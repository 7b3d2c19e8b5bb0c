"""The training method of `model.head: patch`."""

import time
from collections.abc import Generator

from pipeline.common.errors import Setting, UserError
from pipeline.common.logging import logger
from pipeline.inference.ood import fit_ood_statistics
from pipeline.models import layer_names
from pipeline.runs.snapshot import StageSnapshot
from pipeline.training.context import StageContext
from pipeline.training.patch_features import PatchDataset
from pipeline.training.patch_fit import fit_patch_head, has_normal_groups, require_normal_index
from pipeline.training.solved_stage import SolvedHead, create_solved_snapshot


class PatchMethod:
    has_steps = False

    def fit_stage(self, context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
        start_time = time.monotonic()
        state = context.checkpoint.state
        config = state.resolve_config()
        normal_index = require_normal_index(config, state.task)
        normal_class = state.classes[normal_index]
        logger.info(f"Stage {context.stage_index}: fitting a head that scores each patch against {normal_class!r}.")
        dataset = PatchDataset(context)
        if not has_normal_groups(dataset.targets, normal_index, dataset.group_ids):
            raise UserError(
                t"model.head is patch, which needs images of {normal_class!r} in two groups or more, but the data has "
                t"one. Add images, or use {Setting('model.head', 'auto')}."
            )
        fit = fit_patch_head(
            dataset.read_patches,
            dataset.embeddings,
            dataset.targets,
            dataset.group_ids,
            state.task,
            normal_index,
            config.loss.class_balanced,
        )
        logits = fit.out_of_fold_logits
        weights = fit.get_weights()
        result = dataset.validate(logits)
        is_train = ~dataset.is_val
        strata = state.task.get_strata([sample.label for sample in dataset.samples if sample.split == "train"])
        head = SolvedHead(
            description="A patch head, cross-validated by group",
            weights=weights,
            refit_weights={layer_names.LOGITS: weights[layer_names.LOGITS]},
            settings={"model.head": "patch"},
            result=result,
            train_logits=logits[is_train],
            train_targets=dataset.targets[is_train],
            diagnosis=dataset.diagnose(logits, result),
            ood_statistics=fit_ood_statistics(
                dataset.embeddings[is_train],
                strata,
                dataset.embeddings[dataset.is_val],
                dataset.group_ids[is_train],
                dataset.group_ids[dataset.is_val],
            ),
        )
        yield create_solved_snapshot(context, head, start_time)
