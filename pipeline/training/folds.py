"""Cross-validation folds from groups. `targets` are (rows, outputs), and `group_ids` integers (rows,)."""

from typing import NamedTuple

import numpy as np

from pipeline.tasks import Task
from pipeline.tasks.objectives import SoftmaxObjective

_MIN_LEAVE_ONE_OUT_GROUP_COUNT = 20  # in the median class


class Folds(NamedTuple):
    ids: np.ndarray
    """Each row's fold, (rows,). There are at least two folds."""
    is_scorable: np.ndarray
    """Whether the row's out-of-fold prediction is evidence about new groups, (rows,)."""

    @property
    def tuning_indices(self) -> np.ndarray:
        """The rows to tune and calibrate on: the scorable ones, or all if there is none."""
        return np.flatnonzero(self.is_scorable) if self.is_scorable.any() else np.arange(len(self.ids))


def assign_folds(targets: np.ndarray, group_ids: np.ndarray, task: Task) -> Folds:
    """Return one fold per group or, if the classes have few groups, folds with one group of each class.

    Omitting a single group makes its class the smallest, which biases the fit against exactly that class: with two
    images per class, no prediction is correct. A class that is all one group cannot be predicted without that group,
    so its rows are not scorable. If no two classes are scorable, each row is a fold, which serves only for tuning.
    """
    row_count = len(group_ids)
    unique_ids, group_indices = np.unique(group_ids, return_inverse=True)
    row_folds = Folds(np.arange(row_count), np.zeros(row_count, bool))
    if len(unique_ids) < 2:
        return row_folds
    if not isinstance(task.objective, SoftmaxObjective):
        return Folds(group_indices, np.ones(row_count, bool))
    class_indices = targets.argmax(1)
    class_group_pairs = np.unique(np.column_stack([class_indices, group_indices]), axis=0)
    group_counts = np.bincount(class_group_pairs[:, 0])
    if (group_counts >= 2).sum() < 2:
        return row_folds
    is_scorable = group_counts[class_indices] >= 2
    if np.median(group_counts[group_counts >= 2]) >= _MIN_LEAVE_ONE_OUT_GROUP_COUNT:
        return Folds(group_indices, is_scorable)
    return Folds(_merge_groups(class_group_pairs)[group_indices], is_scorable)


def _merge_groups(class_group_pairs: np.ndarray) -> np.ndarray:
    """Return each group's fold: the first that has none of the group's classes yet."""
    classes_by_group: dict[int, set[int]] = {}
    for class_index, group_index in class_group_pairs.tolist():
        classes_by_group.setdefault(group_index, set()).add(class_index)
    fold_ids = np.empty(len(classes_by_group), np.int64)
    used_folds_by_class: dict[int, int] = {}  # bit masks
    for group_index, classes in sorted(classes_by_group.items()):
        used_folds = 0
        for class_index in classes:
            used_folds |= used_folds_by_class.get(class_index, 0)
        fold_bit = ~used_folds & (used_folds + 1)  # the lowest unset bit
        fold_ids[group_index] = fold_bit.bit_length() - 1
        for class_index in classes:
            used_folds_by_class[class_index] = used_folds_by_class.get(class_index, 0) | fold_bit
    return fold_ids
