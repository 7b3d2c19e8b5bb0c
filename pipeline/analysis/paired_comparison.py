"""A paired significance test of two models on the same test images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.tasks import Task
from pipeline.tasks.intervals import GroupIds, index_groups

_SIGNIFICANCE_LEVEL = 0.05


def compare_paired_answers(
    task: Task,
    labels: Sequence[str],
    old_answers: Sequence[str],
    new_answers: Sequence[str],
    group_ids: GroupIds | None = None,
) -> dict[str, Any]:
    """Return "previous" of metrics.json. It compares predicted labels, so the models may have different classes."""
    old_scores = task.score_answers(old_answers, labels)
    new_scores = task.score_answers(new_answers, labels)
    gains = new_scores - old_scores if task.higher_is_better else old_scores - new_scores
    better_count = int((gains > 0).sum())
    worse_count = int((gains < 0).sum())
    group_gains = np.bincount(index_groups(group_ids, len(gains)), gains)
    p_value = _compute_p_value(group_gains)
    could_be_chance = p_value > _SIGNIFICANCE_LEVEL
    if not better_count and not worse_count:
        conclusion = "No answer changed for better or worse."
    elif could_be_chance:
        conclusion = "That could be chance."
    else:
        conclusion = f"The new one is clearly {'better' if gains.sum() > 0 else 'worse'}."
    group_text = f" in {len(group_gains):,} groups" if len(group_gains) < len(gains) else ""
    text = (
        f"On the same {len(labels):,} test images{group_text}, the {task.answers_metric_name} went from "
        f"{task.format_metric(old_scores.mean())} to {task.format_metric(new_scores.mean())}: "
        f"{better_count:,} got better and {worse_count:,} worse. {conclusion}"
    )
    return {
        "images": len(labels),
        "groups": len(group_gains),
        "metric": task.answers_metric,
        "old": float(old_scores.mean()),
        "new": float(new_scores.mean()),
        "better": better_count,
        "worse": worse_count,
        "p_value": p_value,
        "could_be_chance": could_be_chance,
        "text": text,
    }


def _compute_p_value(gains: np.ndarray) -> float:
    """Two-sided: McNemar's exact test if all nonzero gains have one magnitude, and otherwise a paired t-test."""
    from scipy.special import bdtr, stdtr

    changes = gains[gains != 0]
    if len(np.unique(np.abs(changes))) <= 1:
        minority_count = min((changes > 0).sum(), (changes < 0).sum())
        return min(1.0, 2 * float(bdtr(minority_count, len(changes), 0.5)))
    t_statistic = abs(gains.mean()) / gains.std(ddof=1) * math.sqrt(len(gains))
    min_p_value = 2.0 ** (1 - len(changes))  # the probability that all changes have one sign
    return max(2 * float(stdtr(len(gains) - 1, -t_statistic)), min_p_value)
