"""Out-of-distribution detection by the Mahalanobis distance of an image's features (Lee et al., 2018).

Features are L2-normalized. In their principal subspace the distance is to the nearest class mean, under one shrunk
covariance. All other directions share one variance, which keeps the statistics small and needs few images.
"""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.common.vectors import normalize_rows
from pipeline.data.sampling import select_stratified_prefix

OodStatistics = dict[str, np.ndarray]
"""Its keys are stored in model files. It is empty if the model has no detector."""

_FAMILIAR_QUANTILE = 0.97
_MAX_COMPONENT_COUNT = 64
_PCA_IMAGE_COUNT = 768
_SUBSAMPLE_SIZE = 2_000
_MIN_IMAGES_PER_STRATUM = 10
_SHRINKAGE = 0.1
_MIN_IMAGE_COUNT = 10
_MIN_HELD_OUT_GROUP_COUNT = 100
_FOLD_COUNT = 5


def fit_ood_statistics(
    train_features: np.ndarray,
    strata: Sequence[str],
    held_out_features: np.ndarray,
    train_group_ids: np.ndarray | None = None,
    held_out_group_ids: np.ndarray | None = None,
) -> OodStatistics:
    """Fit the detector to (images, width) features, with one stratum for each training image.

    The threshold is the distance that 97% of images of new groups stay within. Without group ids, each image is a
    group. The result is empty with too few images.
    """
    if train_group_ids is None or held_out_group_ids is None:
        train_group_ids = np.arange(len(train_features))
        held_out_group_ids = len(train_features) + np.arange(len(held_out_features))
    if len(train_features) < _MIN_IMAGE_COUNT:
        return {}
    order = np.random.default_rng(0).permutation(len(strata))
    shuffled_strata = [strata[index] for index in order]
    indices = order[select_stratified_prefix(shuffled_strata, _SUBSAMPLE_SIZE, _MIN_IMAGES_PER_STRATUM)]
    features = train_features[indices]
    selected_strata = np.asarray(strata)[indices]
    statistics = _fit_gaussian(features, selected_strata)
    is_new_group = ~np.isin(held_out_group_ids, train_group_ids)  # predefined splits may divide a group
    distance_sets = [compute_ood_distances(statistics, held_out_features[is_new_group])] if is_new_group.any() else []
    if len(np.unique(held_out_group_ids[is_new_group])) < _MIN_HELD_OUT_GROUP_COUNT:
        # Out-of-fold training distances may only raise the threshold: layers trained on those images shrink them.
        fold_distances = _compute_fold_distances(features, selected_strata, train_group_ids[indices])
        distance_sets.append(np.concatenate([*distance_sets, *fold_distances]))
    return statistics | {"limit": np.array(max(map(_compute_threshold, distance_sets)), np.float32)}


def predict_familiar(statistics: OodStatistics, features: np.ndarray) -> list[bool] | list[None]:
    """Return whether each row of `features` is in distribution, or None for each if `statistics` is empty."""
    if not statistics:
        return [None] * len(features)
    return (compute_ood_distances(statistics, features) <= statistics["limit"]).tolist()


def compute_ood_distances(statistics: OodStatistics, features: np.ndarray) -> np.ndarray:
    """Return squared distances, shape (images,). It starts no BLAS threads, so it can run beside the model."""
    coordinates, residuals = _project_features(statistics, features, optimize=False)
    whitened = np.einsum("ik,kj->ij", coordinates, statistics["whitening"])
    centers = statistics["centres"]
    nearest_term = (np.einsum("cj,cj->c", centers, centers) - 2 * np.einsum("ij,cj->ic", whitened, centers)).min(1)
    return np.square(whitened).sum(1) + nearest_term + residuals / statistics["rest_variance"]


def _compute_fold_distances(features: np.ndarray, strata: np.ndarray, group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the distances of each stratified fold of whole groups, under statistics fitted to the other folds."""
    if (group_ids == group_ids[0]).all():
        group_ids = np.arange(len(group_ids))
    _, first_rows, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_ranks = np.argsort(np.lexsort([first_rows, strata[first_rows]]))
    folds = group_ranks[group_indices] % _FOLD_COUNT
    distances = []
    for fold in np.unique(folds):
        statistics = _fit_gaussian(features[folds != fold], strata[folds != fold])
        distances.append(compute_ood_distances(statistics, features[folds == fold]))
    return distances


def _normalize_rows(features: np.ndarray) -> np.ndarray:
    return normalize_rows(features).astype(np.float32)


def _project_features(statistics: OodStatistics, features: np.ndarray, optimize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates in the principal subspace, and the squared norms of the residuals."""
    centered = _normalize_rows(features) - statistics["mean"]
    coordinates = np.einsum("id,kd->ik", centered, statistics["directions"], optimize=optimize)
    return coordinates, (np.square(centered).sum(1) - np.square(coordinates).sum(1)).clip(0)


def _fit_gaussian(features: np.ndarray, strata: np.ndarray) -> OodStatistics:
    """Return every statistic but the threshold."""
    pca_rows = _normalize_rows(features[:_PCA_IMAGE_COUNT])
    mean = pca_rows.mean(0)
    pca_rows -= mean
    component_count = max(1, min(_MAX_COMPONENT_COUNT, len(pca_rows) // 4, pca_rows.shape[1] // 2))
    _, gram_vectors = np.linalg.eigh(pca_rows @ pca_rows.T)
    components = np.linalg.qr(pca_rows.T @ gram_vectors[:, -component_count:])[0].T.copy()
    subspace = {"mean": mean, "directions": components}
    coordinates, residuals = _project_features(subspace, features, optimize=True)

    _, stratum_ids, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    centers = np.zeros((len(stratum_sizes), component_count))
    np.add.at(centers, stratum_ids, coordinates / stratum_sizes[stratum_ids, None])
    deviations = coordinates - centers[stratum_ids]
    covariance = deviations.T @ deviations / max(len(deviations) - len(stratum_sizes), 1)
    ridge = _SHRINKAGE * max(np.trace(covariance) / component_count, 0.01 * coordinates.var(0).mean(), 1e-12)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    whitening = eigenvectors / np.sqrt(eigenvalues.clip(0) + ridge)
    # The rank of the features is at most the number of images.
    residual_rank = max(min(features.shape[1], len(pca_rows)) - component_count, 1)
    gaussian = {
        "whitening": whitening,
        "centres": centers @ whitening,
        "rest_variance": max(residuals.mean() / residual_rank, 1e-7),
    }
    return subspace | {name: np.asarray(array, np.float32) for name, array in gaussian.items()}


def _compute_threshold(distances: np.ndarray) -> float:
    """Return the conformal `_FAMILIAR_QUANTILE` quantile of `distances`."""
    rank = min(math.ceil(_FAMILIAR_QUANTILE * (len(distances) + 1)), len(distances))
    return float(np.sort(distances)[rank - 1])
