"""95% confidence intervals for images that come in groups.

The images of one part, patient or clip tend to be right or wrong together, so they count for less than as many
independent images. `group_ids` holds one arbitrary integer for each value. If all differ, the values are independent.
"""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.tasks.scores import Interval

type GroupIds = Sequence[int] | np.ndarray

Z_95 = 1.959964


def index_groups(group_ids: GroupIds | None, image_count: int) -> np.ndarray:
    """Return a group index from 0 for each image. None means that the images are independent."""
    if group_ids is None:
        return np.arange(image_count)
    if len(group_ids) != image_count:
        raise ValueError(f"Received {len(group_ids)} group_ids: expected one for each of {image_count} images.")
    return np.unique(group_ids, return_inverse=True)[1]


def count_distinct_groups(group_ids: GroupIds) -> int:
    return len(np.unique(group_ids))


def count_effective_groups(group_ids: GroupIds) -> float:
    """Return Kish's effective sample size if all images of a group agree. Unequal sizes lower it."""
    sizes = np.unique(group_ids, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum()) if len(sizes) else 0.0


def estimate_design_effect(values: np.ndarray, group_ids: GroupIds) -> float:
    """Return the factor, at least 1, by which groups raise the variance of the mean of `values`, which are in [0, 1].

    A few groups cannot show that no group fails as a whole. So, as in the Agresti-Coull interval, two groups of all
    zeros and two of all ones are added. If every value is 1, the result is therefore about the size of a group.
    """
    indices = index_groups(group_ids, len(values))
    sizes = np.bincount(indices)
    if len(sizes) == len(values):
        return 1.0
    typical_size = len(values) / count_effective_groups(indices)
    mean = values.mean(dtype=np.float64)
    residuals = values - mean
    pseudo_squares = 2 * (mean**2 + (1 - mean) ** 2)
    group_variation = _sum_squared_group_residuals(residuals, indices) + pseudo_squares * typical_size**2
    image_variation = (residuals**2).sum() + pseudo_squares * typical_size
    return max(1.0, float(group_variation / image_variation))


def _sum_squared_group_residuals(residuals: np.ndarray, indices: np.ndarray) -> float:
    """Each term is corrected for its group's pull on the mean (Bell and McCaffrey, 2002)."""
    leverages = np.bincount(indices) / len(indices)
    return float((np.bincount(indices, residuals) ** 2 / (1 - leverages).clip(1e-9)).sum())


def get_out_of_fold_variance_ratio(group_count: int) -> float:
    """Return the factor by which cross-validation has more variance than a test of the same size.

    Each group trains the models that score the others, so near chance level each pair contributes twice. With few
    groups, choosing the head on the same folds adds more. That term was set by simulating the coverage of ridge heads.
    """
    return 2 + 20 / group_count


def compute_wilson_interval(successes: float, trials: float) -> Interval:
    """Return the Wilson score interval of a proportion of independent trials."""
    center = successes + Z_95**2 / 2
    margin = Z_95 * math.sqrt(max(successes * (trials - successes), 0) / trials + Z_95**2 / 4)
    denominator = trials + Z_95**2
    return max(0.0, (center - margin) / denominator), min(1.0, (center + margin) / denominator)


def compute_proportion_interval(is_success: np.ndarray, group_ids: GroupIds, variance_ratio: float = 1.0) -> Interval:
    """Return the Wilson interval at the effective sample size. `variance_ratio` lowers that size further."""
    if not len(is_success):
        return 0.0, 1.0
    divisor = estimate_design_effect(is_success, group_ids) * variance_ratio
    return compute_wilson_interval(int(is_success.sum()) / divisor, len(is_success) / divisor)


def compute_auc_interval(auc: float, positive_count: float, negative_count: float) -> Interval:
    """Return the score interval of a ROC AUC, from Hanley and McNeil's variance (method 5 of Newcombe, 2006)."""
    candidates = np.linspace(0, 1, 2001)
    pair_term = (1 - candidates) / (2 - candidates) + candidates / (1 + candidates)
    mean_count = (positive_count + negative_count) / 2
    variances = candidates * (1 - candidates) * (1 + (mean_count - 1) * pair_term) / (positive_count * negative_count)
    plausible = np.append(candidates[(candidates - auc) ** 2 <= Z_95**2 * variances], auc)
    return float(plausible.min()), float(plausible.max())


def compute_mean_error_interval(
    errors: np.ndarray, group_ids: GroupIds, max_error: float, variance_ratio: float = 1.0
) -> Interval:
    """Return Student's interval for the mean of non-negative `errors`, with a cluster-robust variance.

    `max_error` is the margin where there is only one group.
    """
    from scipy.special import stdtrit

    indices = index_groups(group_ids, len(errors))
    mean = float(errors.mean())
    if not indices.any():
        return max(0.0, mean - max_error), mean + max_error
    degrees_of_freedom = max(count_effective_groups(indices) - 1, 1)
    variance = variance_ratio * _sum_squared_group_residuals(errors - mean, indices) / len(errors) ** 2
    margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance)
    upper_margin = margin
    if mean and count_distinct_groups(indices) < len(errors):
        # Errors are skewed, so a few groups often lack the large ones. This is the limit on a logarithmic scale.
        upper_margin = max(margin, min(mean * math.expm1(min(margin / mean, 20)), max_error))
    return max(0.0, mean - margin), mean + upper_margin
