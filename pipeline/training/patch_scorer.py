"""A patch scorer that learns from labels of whole images (multiple-instance learning), as functions of arrays.

A patch's score is linear in its features and in its Mahalanobis distance from the normal patches. An image's score is
the mean of its patches' scores under softmax attention. Every image is scored by a fold that never saw its group.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights

type PatchSource = Callable[[np.ndarray], Iterator[np.ndarray]]
"""Yields float32 (patches, channels) for each of the image indices that it is given."""

_FOLD_COUNT = 4
_MAX_COMPONENT_COUNT = 128
_MAX_NORMAL_IMAGES = 400
_NORMAL_PATCH_COUNT = 16_000
_MAX_IMAGES_PER_KIND = 1500  # of normal and of defective images, to fit the scorer on
_CANDIDATE_COUNT = 16
"""The scorer is fitted on each image's most distant patches, and applied to all."""
_STEP_COUNT = 80
_FEATURE_SCALE = 1 / 8
_L2_PENALTY = 3e-3
_LEARNING_RATES = {"features": 0.02, "distance": 0.05, "bias": 0.2}
_INITIAL_VALUES = {"distance": 1.5, "bias": -4.0}


class NormalDistribution(NamedTuple):
    """A Gaussian with a few principal components, and one variance in all other directions."""

    mean: np.ndarray
    components: np.ndarray
    """(channels, components)"""
    variances: np.ndarray
    residual_variance: float

    def compute_distances(self, patches: np.ndarray) -> np.ndarray:
        centered = patches - self.mean
        explained = np.square(centered @ self.components) @ (1 - self.residual_variance / self.variances)
        return np.sqrt((np.einsum("ij,ij->i", centered, centered) - explained).clip(0) / self.residual_variance)

    def get_whitening_matrix(self) -> np.ndarray:
        shrinkage = 1 - np.sqrt(self.residual_variance / self.variances)
        identity = np.eye(len(self.mean), dtype=np.float32)
        return (identity - (self.components * shrinkage) @ self.components.T) / self.residual_variance**0.5


@dataclass(frozen=True)
class PatchScorerFit:
    summaries: np.ndarray
    """(images, channels + 1), out of fold: the attention-weighted patch features, then the image's score."""
    get_weights: Callable[[], Weights]
    """Fits the scorer on every image, and returns its layers."""


def fit_patch_scorer(read_patches: PatchSource, is_defective: np.ndarray, group_ids: np.ndarray) -> PatchScorerFit:
    """Cross-validate a scorer. There must be normal images in two groups or more. Patches are read three times."""
    all_indices = np.arange(len(group_ids))
    folds = _assign_folds(is_defective, group_ids)
    rng = np.random.default_rng(0)
    normal_indices, defective_indices = (rng.permutation(all_indices[is_defective == flag]) for flag in (False, True))
    *fold_distributions, distribution = _fit_distributions(read_patches, normal_indices[:_MAX_NORMAL_IMAGES], folds)
    whitening = distribution.get_whitening_matrix()

    fit_indices = np.sort(
        np.concatenate([normal_indices[:_MAX_IMAGES_PER_KIND], defective_indices[:_MAX_IMAGES_PER_KIND]])
    )
    candidates = []
    distances = []
    for index, patches in zip(fit_indices, read_patches(fit_indices)):
        distances.append(fold_distributions[folds[index]].compute_distances(patches))
        farthest = np.argsort(-distances[-1], kind="stable")[:_CANDIDATE_COUNT]
        features = (patches[farthest] - distribution.mean) @ whitening * _FEATURE_SCALE
        candidates.append(np.column_stack([features, distances[-1][farthest], np.ones(len(farthest), np.float32)]))
    normal_distances = np.array(distances)[~is_defective[fit_indices]]
    distance_mean = normal_distances.mean()
    distance_deviation = max(normal_distances.std(), 1e-6)
    design = np.array(candidates, np.float32)
    design[..., -2] = (design[..., -2] - distance_mean) / distance_deviation

    def fit_scorer(is_included: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the kernel over (patch features, distance), and the bias."""
        parameters = _minimize_bag_loss(design[is_included], is_defective[fit_indices][is_included])
        feature_kernel = whitening @ parameters[:-2] * _FEATURE_SCALE
        distance_weight = parameters[-2] / distance_deviation
        bias = parameters[-1] - distribution.mean @ feature_kernel - distance_weight * distance_mean
        return np.append(feature_kernel, distance_weight).astype(np.float32), float(bias)

    fold_scorers = [fit_scorer(folds[fit_indices] != fold) for fold in range(len(fold_distributions))]
    summaries = []
    for fold, patches in zip(folds, read_patches(all_indices)):
        kernel, bias = fold_scorers[fold]
        scores = patches @ kernel[:-1] + fold_distributions[fold].compute_distances(patches) * kernel[-1] + bias
        attention = softmax(scores)
        summaries.append(np.append(attention @ patches, attention @ scores))

    def get_weights() -> Weights:
        kernel, bias = fit_scorer(np.ones(len(fit_indices), bool))
        return {
            layer_names.PATCH_WHITENING: [whitening, -distribution.mean @ whitening],
            layer_names.PATCH_DISTANCE: [np.ones((len(whitening), 1), np.float32), np.zeros(1, np.float32)],
            layer_names.PATCH_SCORER: [kernel[:, None], np.array([bias], np.float32)],
        }

    return PatchScorerFit(np.array(summaries, np.float32), get_weights)


def _assign_folds(is_defective: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Deal the groups that have normal images into the folds in turn, and then the others."""
    groups, inverse = np.unique(group_ids, return_inverse=True)
    lacks_normal_images = np.bincount(inverse, ~is_defective) == 0
    order = np.lexsort((np.random.default_rng(0).permutation(len(groups)), lacks_normal_images))
    return (np.argsort(order) % _FOLD_COUNT)[inverse]


def _fit_distributions(read_patches: PatchSource, indices: np.ndarray, folds: np.ndarray) -> list[NormalDistribution]:
    """Return the distribution of the normal patches without each fold in turn, and then with all."""
    rng = np.random.default_rng(0)
    patches_per_image = -(-_NORMAL_PATCH_COUNT // len(indices))
    samples = [patches[rng.permutation(len(patches))[:patches_per_image]] for patches in read_patches(indices)]
    sample_folds = np.repeat(folds[indices], [len(sample) for sample in samples])
    patches = np.concatenate(samples)
    offset = patches.mean(0)
    patches -= offset
    fold_patches = [patches[sample_folds == fold] for fold in range(folds.max() + 1)]
    counts = np.array([len(part) for part in fold_patches])
    sums = np.array([part.sum(0) for part in fold_patches])
    products = np.array([part.T @ part for part in fold_patches])
    distributions = []
    for excluded_fold in range(len(fold_patches) + 1):
        is_included = np.arange(len(fold_patches)) != excluded_fold
        count = int(counts[is_included].sum())
        mean = sums[is_included].sum(0) / count
        covariance = products[is_included].sum(0) / count - np.outer(mean, mean)
        distributions.append(_decompose_covariance(offset + mean, covariance, count))
    return distributions


def _decompose_covariance(mean: np.ndarray, covariance: np.ndarray, sample_count: int) -> NormalDistribution:
    width = len(mean)
    rank = max(1, min(_MAX_COMPONENT_COUNT, width // 4, sample_count // 10))
    variances, components = linalg.eigh(covariance, subset_by_index=(width - rank, width - 1))
    total_variance = float(np.trace(covariance))
    residual_variance = max(total_variance - float(variances.sum()), 1e-3 * total_variance, 1e-9) / (width - rank)
    return NormalDistribution(mean, components, variances.clip(residual_variance), residual_variance)


def _minimize_bag_loss(design: np.ndarray, is_defective: np.ndarray) -> np.ndarray:
    """Run Adam on the class-balanced logistic loss. `design` is (images, candidates, features + distance + 1)."""
    image_count, candidate_count, width = design.shape
    rows = design.reshape(-1, width)
    targets = is_defective.astype(np.int64)
    sample_weights = 0.5 / np.bincount(targets)[targets]
    parameters = np.zeros(width, np.float32)
    parameters[-2:] = _INITIAL_VALUES["distance"], _INITIAL_VALUES["bias"]
    rates = np.full(width, _LEARNING_RATES["features"], np.float32)
    rates[-2:] = _LEARNING_RATES["distance"], _LEARNING_RATES["bias"]
    first_moment = np.zeros(width, np.float32)
    second_moment = np.zeros(width, np.float32)
    for step in range(1, _STEP_COUNT + 1):
        scores = (rows @ parameters).reshape(image_count, candidate_count)
        attention = softmax(scores, 1)
        image_scores = (attention * scores).sum(1, keepdims=True)
        residuals = (expit(image_scores) - targets[:, None]) * sample_weights[:, None]
        gradient = (residuals * attention * (1 + scores - image_scores)).ravel().astype(np.float32) @ rows
        gradient[:-2] += _L2_PENALTY * parameters[:-2]
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (np.square(gradient) - second_moment)
        parameters -= rates * first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
    return parameters


class Blend(NamedTuple):
    """logits = ridge_scale * ridge logits + score_weights * image score + bias"""

    ridge_scale: float
    score_weights: np.ndarray
    bias: np.ndarray

    def compute_logits(self, ridge_logits: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return (self.ridge_scale * ridge_logits + scores[:, None] * self.score_weights + self.bias).astype(np.float32)


def fit_blend(
    ridge_logits: np.ndarray, scores: np.ndarray, targets: np.ndarray, normal_index: int, sample_weights: np.ndarray
) -> Blend:
    """Weigh a ridge head, which tells the classes apart, against the scores, which tell defective from normal."""
    is_defect_class = (np.arange(targets.shape[1]) != normal_index).astype(np.float32)
    class_counts = targets.sum(0)
    # As in Platt scaling: no error among n images does not imply certainty.
    smoothing = 1 / (targets @ class_counts + 2)[:, None]
    soft_targets = targets * (1 - smoothing) + (1 - targets) * smoothing / (targets.shape[1] - 1)

    def create_blend(parameters: np.ndarray) -> Blend:
        return Blend(float(parameters[0]), parameters[1] * is_defect_class, parameters[2] * is_defect_class)

    def compute_loss(parameters: np.ndarray) -> float:
        blend = create_blend(parameters)
        logits = (
            blend.ridge_scale * ridge_logits.astype(np.float64) + scores[:, None] * blend.score_weights + blend.bias
        )
        return -float(np.average((soft_targets * log_softmax(logits, 1)).sum(1), weights=sample_weights))

    return create_blend(minimize(compute_loss, [0.5, 0.5, 0], bounds=[(0.05, 3), (0, 3), (None, None)]).x)
