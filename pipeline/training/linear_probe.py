"""Heads that are solved in closed form on stored features, for any task: a linear probe, or kernel ridge regression.

`features` are float32 (rows, width), `targets` and logits (rows, outputs), and `group_ids` integers (rows,). The rows
of one group, such as the views and duplicates of an image, are always in the same fold.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.data.sampling import select_whole_groups, shuffle_stratified
from pipeline.models import layer_names
from pipeline.models.hdf5 import Weights
from pipeline.tasks import Task
from pipeline.tasks.objectives import HuberObjective
from pipeline.tasks.scores import CurvePoint
from pipeline.training.folds import Folds, assign_folds
from pipeline.training.kernel_centers import IMAGES_PER_CENTER, compute_mean_centers
from pipeline.training.ridge import DualRidge, PrimalRidge, RidgeSolution, compute_whitening_matrix, iterate_chunks

HEAD_KINDS = ("linear", "kernel")
_PENALTIES = {"linear": (0.03, 0.1, 0.3, 1, 3, 10), "kernel": (0.03, 0.3)}  # for rows of unit norm
_SEARCH_ROW_COUNT = 1024
_SEARCH_STRATUM_COUNT = 128
_MIN_SEARCH_GROUP_COUNT = 8
_MAX_SYSTEM_SIZE = 4700  # equations solved at once; time grows with its cube
_MAX_KERNEL_WEIGHT_COUNT = 10_000_000
_NYSTROM_CENTER_COUNT = 2048
_MIN_CENTERS_PER_OUTPUT = 4
_MAX_CALIBRATION_VALUE_COUNT = 4_000_000
_MAX_STATISTICS_ROW_COUNT = 8192
_MIN_THREADED_ROW_COUNT = 2000
_ROWS_PER_CENTER = 2
_OUTLIER_DEVIATIONS = 6
_MIN_UNEXPLAINED_FRACTION = 0.75
_MAX_OUTLIER_ITERATIONS = 3


class Hyperparameters(NamedTuple):
    kind: str
    penalty: float


@dataclass(frozen=True)
class RidgeHead:
    kind: str
    penalty: float
    weights: Weights
    """Fitted without the targets of the held-out rows, which only helped to choose the kind, penalty and scale."""
    refit_weights: Weights
    """The layers that differ when the head is fitted on every row. Their shapes are the same."""
    held_out_logits: np.ndarray
    """(held-out rows, outputs), from `weights`."""
    out_of_fold_logits: np.ndarray
    """(rows, outputs), each from a fit without the row's group."""
    is_outlier: np.ndarray
    """(rows,): the regression targets that the fit ignored."""

    @property
    def settings(self) -> dict[str, Any]:
        """The model settings that build these layers."""
        if self.kind == "linear":
            return {"model.head": "linear"}
        kernel, _ = self.weights[layer_names.LOGITS]
        return {"model.head": "kernel", "model.centres": len(kernel)}


def _limit_blas_threads[Function: Callable[..., Any]](function: Function) -> Function:
    """Run small problems on one thread. BLAS threads synchronize by spinning, which dominates on a busy machine."""

    @functools.wraps(function)
    def call_with_limit(features: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        with threadpool_limits(1 if len(features) < _MIN_THREADED_ROW_COUNT else None, "blas"):
            return function(features, *args, **kwargs)

    return cast(Function, call_with_limit)


@_limit_blas_threads
def fit_head(
    features: np.ndarray,
    targets: np.ndarray,
    task: Task,
    is_held_out: np.ndarray,
    group_ids: np.ndarray,
    kinds: Sequence[str] = HEAD_KINDS,
    sample_weights: np.ndarray | None = None,
    max_center_count: int | None = None,
    hyperparameters: Hyperparameters | None = None,
) -> RidgeHead:
    """Return the head, of one of `kinds`, with the lowest cross-validated loss. `is_held_out` masks validation rows.

    `hyperparameters` replace the search, if their kind is possible.
    """
    row_count, width = features.shape
    min_center_count = max(
        IMAGES_PER_CENTER, min(row_count // _ROWS_PER_CENTER, _MIN_CENTERS_PER_OUTPUT * targets.shape[1])
    )
    if len(kinds) > 1 and _get_center_count(row_count, width, max_center_count) < min_center_count:
        kinds = ["linear"]
    folds = assign_folds(targets, group_ids, task)
    targets, is_outlier = _impute_outliers(features, targets, task, folds)
    if hyperparameters is None or hyperparameters.kind not in kinds:
        with threadpool_limits(1, "blas"):
            hyperparameters = _search_hyperparameters(features, targets, task, group_ids, kinds)
    estimator = _RidgeEstimator(features, targets, hyperparameters, max_center_count)
    logits = estimator.solver.predict_out_of_fold(folds.ids)
    output_gains = _compute_output_gains(targets, sample_weights)
    scale, offset = _calibrate_in_place(logits, targets, task, output_gains, folds.tuning_indices)
    refit_weights = estimator.get_layer_weights(estimator.solver.solution, scale, offset)
    weights = refit_weights
    if is_held_out.any():
        solution = estimator.solver.solve_without(np.flatnonzero(is_held_out))
        weights = estimator.get_layer_weights(solution, scale, offset)
    return RidgeHead(
        kind=hyperparameters.kind,
        penalty=hyperparameters.penalty,
        weights=weights,
        refit_weights={layer_names.LOGITS: refit_weights[layer_names.LOGITS]},
        held_out_logits=compute_head_logits(weights, features[is_held_out]),
        out_of_fold_logits=logits,
        is_outlier=is_outlier,
    )


@_limit_blas_threads
def compute_learning_curve(
    features: np.ndarray, targets: np.ndarray, task: Task, group_ids: np.ndarray, head: RidgeHead
) -> list[CurvePoint]:
    """Score a head like `head` on all rows, when fitted on an eighth, a quarter, a half and all of them.

    No row is scored by a fit that included its group. Sizes with fewer than two rows per output, or with too
    few groups to cross-validate, are omitted.
    """
    scored_indices = assign_folds(targets, group_ids, task).tuning_indices
    fit_targets = np.where(head.is_outlier[:, None], head.out_of_fold_logits, targets)
    order = shuffle_stratified(targets)
    min_row_count = max(2 * targets.shape[1], 6)
    point_by_size = {}

    def create_point(image_count: int, logits: np.ndarray) -> CurvePoint:
        chunks = list(iterate_chunks(scored_indices))
        chunk_scores = [task.objective.compute_loss_and_accuracy(logits[chunk], targets[chunk]) for chunk in chunks]
        loss, accuracy = np.average(chunk_scores, 0, [len(chunk) for chunk in chunks])
        return CurvePoint(images=image_count, loss=float(loss), accuracy=float(accuracy))

    for divisor in (8, 4, 2):
        subset = select_whole_groups(order, group_ids, len(order) // divisor)
        folds = assign_folds(targets[subset], group_ids[subset], task)
        if not min_row_count <= len(subset) < 0.75 * len(order) or not folds.is_scorable.any():
            continue
        estimator = _RidgeEstimator(features[subset], fit_targets[subset], Hyperparameters(head.kind, head.penalty))
        weights = estimator.get_layer_weights(estimator.solver.solution, np.float32(1), np.float32(0))
        logits = compute_head_logits(weights, features)
        logits[subset] = estimator.solver.predict_out_of_fold(folds.ids)
        _calibrate_in_place(logits, fit_targets, task, _compute_output_gains(fit_targets), scored_indices)
        point_by_size[len(subset)] = create_point(len(subset), logits)
    return [*point_by_size.values(), create_point(len(order), head.out_of_fold_logits)]


@_limit_blas_threads
def compute_out_of_fold_losses(
    features: np.ndarray, targets: np.ndarray, task: Task, group_ids: np.ndarray
) -> np.ndarray:
    """Return each row's out-of-fold loss under one fixed head, to compare different features of the same few rows.

    That head is never saved, so it uses the exact kernel. A row that is not scorable has a loss of 0.
    """
    folds = assign_folds(targets, group_ids, task)
    targets, is_outlier = _impute_outliers(features, targets, task, folds)
    unit_rows = _normalize_in_place(_standardize(features, *_compute_mean_and_deviation(features)))
    gram = _apply_kernel_in_place(unit_rows @ unit_rows.T)
    logits = DualRidge(gram, targets, penalty=0.1).predict_out_of_fold(folds.ids)
    row_indices = folds.tuning_indices
    _calibrate_in_place(logits, targets, task, _compute_output_gains(targets), row_indices)
    losses = np.zeros(len(logits))
    losses[row_indices] = task.objective.compute_losses(logits[row_indices], targets[row_indices])
    losses[is_outlier] = 0
    return losses


def compute_head_logits(weights: Weights, features: np.ndarray) -> np.ndarray:
    """Return the float32 logits of a solved head's layers."""
    kernel, bias = weights[layer_names.LOGITS]
    logits = np.empty((len(features), len(bias)), np.float32)
    for chunk_indices in iterate_chunks(np.arange(len(features))):
        x = features[chunk_indices]
        if layer_names.KERNEL in weights:
            mean, variance = weights[layer_names.STANDARDIZE]
            centers, offsets = weights[layer_names.KERNEL]
            x = np.exp(_normalize_in_place((x - mean) / np.sqrt(variance)) @ centers + offsets)
        logits[chunk_indices] = x @ kernel + bias
    return logits


def expand_to_hidden_layer(probe_weights: Weights, features: np.ndarray, unit_count: int, seed: int) -> Weights:
    """Return the weights of a head with a hidden ReLU layer that gives a linear probe's logits on `features`.

    With fewer units than outputs, it gives the best approximation of that rank.
    """
    kernel, bias = probe_weights[layer_names.LOGITS]
    output_count = len(bias)
    logits = features[:: math.ceil(len(features) * output_count / _MAX_CALIBRATION_VALUE_COUNT)] @ kernel
    mean = logits.mean(0)
    svd = np.linalg.svd(logits - mean, full_matrices=len(logits) < output_count <= unit_count)
    directions = svd.Vh[:unit_count].T
    # relu(x) - relu(-x) is x, and suits dropout best. Units that are too few to pair are biased until all are active.
    is_paired = unit_count >= 2 * output_count
    basis_shape = (unit_count // 2 if is_paired else unit_count, directions.shape[1])
    orthonormal_basis = np.linalg.qr(np.random.default_rng(seed).standard_normal(basis_shape)).Q
    frame = directions @ orthonormal_basis.T  # spreads each direction over all the units
    if is_paired:
        frame = np.hstack([frame, -frame])
    hidden_kernel = kernel @ frame
    output_kernel = frame.T
    thresholds = mean @ frame if is_paired else (features @ hidden_kernel.astype(np.float32)).min(0)
    output_bias = bias + mean + (thresholds - mean @ frame) @ output_kernel
    # The scale of Glorot initialization, so that the usual learning rates apply.
    gain = math.sqrt(2 / (len(kernel) + unit_count)) / (hidden_kernel.std() or 1)
    padding = (0, unit_count - len(thresholds))
    hidden_arrays = [np.pad(hidden_kernel * gain, [(0, 0), padding]), np.pad(-thresholds * gain, padding)]
    output_arrays = [np.pad(output_kernel / gain, [padding, (0, 0)]), output_bias]
    return {layer_names.HIDDEN: _to_float32(hidden_arrays), layer_names.LOGITS: _to_float32(output_arrays)}


class _RidgeEstimator:
    """Ridge regression on standardized features, in whichever form is the smallest problem.

    The kernel is exp(cosine - 1). It is fitted without its constant term, which the intercept covers and which would
    cost float32 its precision. A kernel head is fitted in the span of its centers (Nyström's method). Past the limits
    on size, a linear head is fitted in the span of a sample of the rows.
    """

    def __init__(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        hyperparameters: Hyperparameters,
        max_center_count: int | None = None,
    ) -> None:
        row_count, width = features.shape
        penalty = hyperparameters.penalty
        self._is_kernel = hyperparameters.kind == "kernel"
        self._mean, self._deviation = _compute_mean_and_deviation(features)
        self._centers: np.ndarray | None = None
        self._whitening: np.ndarray | None = None
        if self._is_kernel:
            basis_size = _get_center_count(row_count, width, max_center_count)
        elif min(row_count, width) <= _MAX_SYSTEM_SIZE:
            basis_size = min(row_count, width)
        else:
            basis_size = _NYSTROM_CENTER_COUNT
        self.solver: DualRidge | PrimalRidge
        if basis_size == row_count and not self._is_kernel:
            self._centers = self._standardize(features)
            self.solver = DualRidge(self._compute_similarities(self._centers), targets, penalty)
        elif basis_size == width and not self._is_kernel:
            self.solver = PrimalRidge(lambda row_indices: self._standardize(features[row_indices]), targets, penalty)
        else:
            order = shuffle_stratified(targets)
            if self._is_kernel:
                member_rows = self._standardize(features[order[:_MAX_STATISTICS_ROW_COUNT]])
                self._centers = compute_mean_centers(member_rows, basis_size)
            else:
                self._centers = self._standardize(features[order[:basis_size]])
            self._whitening = compute_whitening_matrix(self._compute_similarities(self._centers))
            coordinates = np.empty((row_count, basis_size), np.float32)
            for chunk_indices in iterate_chunks(np.arange(row_count)):
                similarities = self._compute_similarities(self._standardize(features[chunk_indices]))
                coordinates[chunk_indices] = similarities @ self._whitening
            self.solver = PrimalRidge(lambda row_indices: coordinates[row_indices], targets, penalty)

    def get_layer_weights(self, solution: RidgeSolution, scale: Any, offset: Any) -> Weights:
        """Return the layers that compute `scale` times the predictions of `solution`, plus `offset`."""
        kernel = solution.coefficients * scale
        bias = solution.intercept * scale + offset
        if self._whitening is not None:
            kernel = self._whitening @ kernel
        if self._centers is not None and self._is_kernel:
            return {
                layer_names.STANDARDIZE: [self._mean, np.square(self._deviation)],
                layer_names.KERNEL: [np.ascontiguousarray(self._centers.T), np.full(len(kernel), -1, np.float32)],
                layer_names.LOGITS: _to_float32([kernel, bias - kernel.sum(0, dtype=np.float64) / math.e]),
            }
        if self._centers is not None:
            kernel = self._centers.T @ kernel
        kernel /= self._deviation[:, None] * math.sqrt(len(kernel))
        return {layer_names.LOGITS: _to_float32([kernel, bias - self._mean @ kernel])}

    def _standardize(self, features: np.ndarray) -> np.ndarray:
        x = _standardize(features, self._mean, self._deviation)
        return _normalize_in_place(x) if self._is_kernel else x

    def _compute_similarities(self, standardized: np.ndarray) -> np.ndarray:
        assert self._centers is not None
        products = standardized @ self._centers.T
        return _apply_kernel_in_place(products) if self._is_kernel else products


def _search_hyperparameters(
    features: np.ndarray, targets: np.ndarray, task: Task, group_ids: np.ndarray, kinds: Sequence[str]
) -> Hyperparameters:
    """Return the kind and penalty with the lowest out-of-fold loss on a sample of the rows."""
    row_indices = _select_search_rows(targets, group_ids)
    features = features[row_indices]
    targets = targets[row_indices]
    folds = assign_folds(targets, group_ids[row_indices], task)
    tuning_indices = folds.tuning_indices
    x = _standardize(features, *_compute_mean_and_deviation(features))
    gram_by_kind = {"linear": x @ x.T}
    if "kernel" in kinds:
        unit_rows = _normalize_in_place(x)
        centers = compute_mean_centers(unit_rows, _get_center_count(len(x), x.shape[1], None))
        whitening = compute_whitening_matrix(_apply_kernel_in_place(centers @ centers.T))
        coordinates = _apply_kernel_in_place(unit_rows @ centers.T) @ whitening
        gram_by_kind["kernel"] = coordinates @ coordinates.T
    output_gains = _compute_output_gains(targets)

    def compute_loss(candidate: Hyperparameters) -> float:
        logits = DualRidge(gram_by_kind[candidate.kind], targets, candidate.penalty).predict_out_of_fold(folds.ids)
        _calibrate_in_place(logits, targets, task, output_gains, tuning_indices)
        return float(task.objective.compute_losses(logits[tuning_indices], targets[tuning_indices]).mean())

    candidates = [Hyperparameters(kind, penalty) for kind in kinds for penalty in _PENALTIES[kind]]
    return min(candidates, key=compute_loss)


def _select_search_rows(targets: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    order = shuffle_stratified(targets)
    if len(order) > _SEARCH_ROW_COUNT:  # a sample of very many classes would have one image of each
        strata = targets.argmax(1)[order]
        selected_strata = list(dict.fromkeys(strata.tolist()))[:_SEARCH_STRATUM_COUNT]
        order = order[np.isin(strata, selected_strata)]
    row_indices = select_whole_groups(order, group_ids, _SEARCH_ROW_COUNT)
    min_group_count = min(_MIN_SEARCH_GROUP_COUNT, len(np.unique(group_ids)))
    if len(row_indices) > 2 * _SEARCH_ROW_COUNT or len(np.unique(group_ids[row_indices])) < min_group_count:
        return order[:_SEARCH_ROW_COUNT]  # the groups are few and large, so this takes a part of each
    return row_indices


def _get_center_count(row_count: int, width: int, max_center_count: int | None) -> int:
    """There are fewer centers than rows, so that no linear combination of them recovers a row."""
    limit = max_center_count or min(_MAX_KERNEL_WEIGHT_COUNT // width, _NYSTROM_CENTER_COUNT)
    return min(max(row_count // _ROWS_PER_CENTER, 1), limit)


def _impute_outliers(
    features: np.ndarray, targets: np.ndarray, task: Task, folds: Folds
) -> tuple[np.ndarray, np.ndarray]:
    """Return `targets` with each outlier replaced by its out-of-fold prediction, and the (rows,) mask of outliers.

    An outlier is an extreme regression target that its features do not explain. Least squares would spread its error
    over every prediction. Extreme targets that can be predicted from each other are kept.
    """
    is_outlier = np.zeros(len(targets), bool)
    if not isinstance(task.objective, HuberObjective):
        return targets, is_outlier
    magnitudes = np.abs(targets[:, 0])  # in deviations of the inliers
    if magnitudes.max() <= _OUTLIER_DEVIATIONS:
        return targets, is_outlier
    inliers = targets[magnitudes <= _OUTLIER_DEVIATIONS]
    inlier_range = (inliers.min(initial=0), inliers.max(initial=0))
    imputed_targets = targets
    for _ in range(_MAX_OUTLIER_ITERATIONS):  # a large outlier can mask a smaller one
        estimator = _RidgeEstimator(features, imputed_targets, Hyperparameters("linear", 0.1))
        predictions = estimator.solver.predict_out_of_fold(folds.ids)
        is_unexplained = np.abs(targets - predictions)[:, 0] > _MIN_UNEXPLAINED_FRACTION * magnitudes
        was_outlier = is_outlier
        is_outlier = is_unexplained & (magnitudes > _OUTLIER_DEVIATIONS)
        replacements = predictions.clip(*inlier_range)
        imputed_targets = np.where(is_outlier[:, None], replacements, targets)
        if (is_outlier == was_outlier).all():
            break
    return imputed_targets, is_outlier


def _compute_output_gains(targets: np.ndarray, sample_weights: np.ndarray | None = None) -> np.ndarray:
    """Return a factor for each output's scores, float32 (outputs,).

    Ridge regression shrinks the scores of a rare class most, until it is never predicted. Row weights hardly correct
    that, since a fit with more features than rows interpolates every target. So `sample_weights` act through this too.
    """
    row_count = len(targets)
    frequencies = (np.einsum("ij,ij->j", targets, targets) / row_count).clip(1 / row_count)
    weights = np.ones(row_count, np.float32) if sample_weights is None else sample_weights.astype(np.float32)
    weighted_frequencies = (np.einsum("i,ij,ij->j", weights, targets, targets) / weights.sum()).clip(1 / row_count)
    output_gains = (weighted_frequencies / frequencies**2) ** 0.25
    return (output_gains / output_gains.min()).astype(np.float32)


def _calibrate_in_place(
    scores: np.ndarray, targets: np.ndarray, task: Task, output_gains: np.ndarray, tuning_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert out-of-fold `scores` to logits, and return the scale and offset, fitted on `tuning_indices`."""
    max_row_count = max(_MAX_CALIBRATION_VALUE_COUNT // len(output_gains), 1)
    row_indices = np.random.default_rng(0).permutation(tuning_indices)[:max_row_count]
    objective = task.objective
    unit = 1.0
    if isinstance(objective, HuberObjective):
        # Extreme targets that are not outliers widen the loss's quadratic zone, or the best scale would ignore them.
        unit = max(float(targets.std()), 1.0)
        objective = replace(objective, deviation=objective.deviation * unit)
    scale, offset = objective.fit_scale_and_offset(
        scores[row_indices] * output_gains / unit, targets[row_indices] / unit
    )
    scale, offset = _to_float32([scale, offset * unit])
    scores *= scale * output_gains
    scores += offset
    return scale * output_gains, offset


def _compute_mean_and_deviation(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance floor keeps a feature that is nearly constant in training from dominating on new images."""
    subsample = features[:: math.ceil(len(features) / _MAX_STATISTICS_ROW_COUNT)]
    variance = subsample.var(0, dtype=np.float64)
    variance_floor = 0.01 * variance.mean() or 1
    mean, deviation = _to_float32([subsample.mean(0, dtype=np.float64), np.sqrt(variance + variance_floor)])
    return mean, deviation


def _standardize(features: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return a centered copy of `features` whose rows have a norm of about 1."""
    x = features - mean
    x /= deviation * math.sqrt(x.shape[1])
    return x


def _normalize_in_place(rows: np.ndarray) -> np.ndarray:
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None].clip(1e-12)
    return rows


def _apply_kernel_in_place(cosines: np.ndarray) -> np.ndarray:
    np.exp(cosines, out=cosines)
    cosines -= 1
    cosines /= math.e
    return cosines


def _to_float32(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [np.ascontiguousarray(array, np.float32) for array in arrays]
