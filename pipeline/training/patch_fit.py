"""A patch head: a patch scorer that finds defects, blended with a ridge head that tells the classes apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.common.errors import Setting, UserError, format_list, suggest_closest
from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights
from pipeline.tasks import Task
from pipeline.tasks.anomaly import find_normal_class
from pipeline.training.linear_probe import fit_head
from pipeline.training.patch_scorer import PatchSource, fit_blend, fit_patch_scorer


class PatchHeadFit(NamedTuple):
    out_of_fold_logits: np.ndarray
    get_weights: Callable[[], Weights]


def get_normal_index(config: Config, task: Task) -> int | None:
    """Return the index of the class without defects, or None if the task has no such class."""
    normal_class = config.data.normal_class
    if task.name != "single":
        return None
    if normal_class and normal_class not in task.classes:
        raise UserError(
            f"data.normal_class is {normal_class!r}, but the data has no such class. "
            f"{suggest_closest(normal_class, task.classes)}"
        )
    normal_class = normal_class or find_normal_class(task.classes)
    return task.classes.index(normal_class) if normal_class else None


def require_normal_index(config: Config, task: Task) -> int:
    normal_index = get_normal_index(config, task)
    if normal_index is not None:
        return normal_index
    if task.name != "single":
        raise UserError(
            t"model.head is patch, which needs one label for each image, but the task is {task.name}. "
            t"Use {Setting('model.head', 'auto')}."
        )
    raise UserError(
        t"model.head is patch, which needs a class without defects, but it is not clear which of "
        t"{format_list(map(repr, task.classes), 8)} that is. Name it, as in "
        t"{Setting('data.normal_class', task.classes[0])}."
    )


def has_normal_groups(targets: np.ndarray, normal_index: int, group_ids: np.ndarray) -> bool:
    """Return whether every fold leaves normal images to fit on."""
    return len(np.unique(group_ids[targets[:, normal_index] > 0])) > 1


def fit_patch_head(
    read_patches: PatchSource,
    embeddings: np.ndarray,
    targets: np.ndarray,
    group_ids: np.ndarray,
    task: Task,
    normal_index: int,
    class_balanced: bool = False,
) -> PatchHeadFit:
    """Fit the scorer, then a ridge head on the embedding and the attended features, then the blend of the two."""
    scorer = fit_patch_scorer(read_patches, targets[:, normal_index] == 0, group_ids)
    scores = scorer.summaries[:, -1]
    features = np.hstack([embeddings, scorer.summaries[:, :-1]])
    sample_weights = task.objective.compute_sample_weights(targets, class_balanced)
    ridge = fit_head(features, targets, task, np.zeros(len(targets), bool), group_ids, ["linear"], sample_weights)
    # The ridge head favours rare classes in the same degree.
    blend_weights = np.sqrt(task.objective.compute_sample_weights(targets, balanced=True) * sample_weights)
    blend = fit_blend(ridge.out_of_fold_logits, scores, targets, normal_index, blend_weights)

    def get_weights() -> Weights:
        ridge_kernel, ridge_bias = ridge.weights[layer_names.LOGITS]
        kernel = np.vstack([blend.ridge_scale * ridge_kernel, blend.score_weights]).astype(np.float32)
        bias = (blend.ridge_scale * ridge_bias + blend.bias).astype(np.float32)
        return scorer.get_weights() | {layer_names.LOGITS: [kernel, bias]}

    return PatchHeadFit(blend.compute_logits(ridge.out_of_fold_logits, scores), get_weights)
