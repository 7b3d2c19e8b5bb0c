"""The training method of `task: anomaly`: a memory bank of normal patches, and a threshold from normal images."""

import time
from collections.abc import Generator

import numpy as np
from scipy.special import softmax

from pipeline.common.logging import logger
from pipeline.models import layer_names
from pipeline.runs.snapshot import StageSnapshot
from pipeline.tasks.anomaly import DEFAULT_FALSE_ALARM_RATE, estimate_upper_quantile
from pipeline.training.context import StageContext
from pipeline.training.memory_bank import build_memory_bank
from pipeline.training.patch_features import PatchDataset
from pipeline.training.solved_stage import SolvedHead, create_solved_snapshot

_DEFAULT_BANK_SIZE = 2048
_MAX_BANK_IMAGES = 1000
_LOGIT_SCALE = 0.25  # so that the score of a gross defect still has digits to rank it by in float32


class MemoryBankMethod:
    has_steps = False

    def fit_stage(self, context: StageContext, resume: StageSnapshot | None) -> Generator[StageSnapshot]:
        start_time = time.monotonic()
        dataset = PatchDataset(context)
        is_normal = dataset.targets[:, 0] > 0
        logger.info(f"Stage {context.stage_index}: selecting patches of {is_normal.sum():,} normal images.")
        group_ids = dataset.group_ids
        has_several_groups = len(np.unique(group_ids[is_normal])) > 1
        if not has_several_groups:
            logger.warning("The normal images are all of one group, so other parts may raise more false alarms.")
            group_ids = np.arange(len(group_ids))
        requested_size = context.checkpoint.state.config.model.centres
        max_size = _DEFAULT_BANK_SIZE if requested_size == "auto" else requested_size
        bank_indices = np.flatnonzero(is_normal)[:_MAX_BANK_IMAGES]
        bank = build_memory_bank(zip(dataset.read_patches(bank_indices), group_ids[bank_indices]), max_size)
        all_patches = dataset.read_patches(np.arange(len(group_ids)))
        distances = np.array([bank.compute_distances(*image) for image in zip(all_patches, group_ids)])

        # Patch scores are in standard deviations of the normal patches' distances, and 0 is the default threshold.
        scale = 1 / max(float(distances[is_normal].std()), 1e-4)
        image_scores = (softmax(distances * scale, 1) * distances * scale).sum(1)
        offset = -estimate_upper_quantile(image_scores[is_normal], DEFAULT_FALSE_ALARM_RATE)
        logits = np.outer(image_scores + offset, [0, _LOGIT_SCALE]).astype(np.float32)
        logits_kernel = np.zeros((dataset.embeddings.shape[1] + 1, 2), np.float32)
        logits_kernel[-1, 1] = _LOGIT_SCALE
        scorer = {layer_names.PATCH_SCORER: [np.array([[-scale]], np.float32), np.array([scale + offset], np.float32)]}
        weights = scorer | {
            layer_names.PATCH_BANK: [np.ascontiguousarray(bank.vectors.T)],
            layer_names.LOGITS: [logits_kernel, np.zeros(2, np.float32)],
        }
        result = dataset.validate(logits)
        head = SolvedHead(
            description=f"A bank of {len(bank.vectors):,} patches, without each image's own group",
            weights=weights,
            refit_weights=scorer,
            settings={"model.centres": len(bank.vectors)},
            result=result,
            train_logits=logits[is_normal],
            train_targets=dataset.targets[is_normal],
            diagnosis=dataset.diagnose(logits, result, has_estimate=has_several_groups and not is_normal.all()),
            ood_statistics={},  # the score already says how unfamiliar an image is
        )
        yield create_solved_snapshot(context, head, start_time)
