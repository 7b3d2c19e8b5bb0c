"""Ridge regression with an unpenalized intercept, and its leave-one-group-out predictions.

Those predictions have a closed form, so cross-validation costs about one more fit. The intercept is fitted inside each
fold: centering outside it would leak the omitted row's target whenever there are more features than rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

_CHUNK_SIZE = 2048
_WHITENING_JITTER = 1e-3


class RidgeSolution(NamedTuple):
    coefficients: np.ndarray
    """(rows, outputs) in the dual form, and (features, outputs) in the primal form."""
    intercept: np.ndarray
    """(outputs,)."""


class DualRidge:
    """Ridge regression from a float32 Gram matrix (rows, rows) and `targets` (rows, outputs)."""

    def __init__(self, gram: np.ndarray, targets: np.ndarray, penalty: float) -> None:
        system = gram.copy()
        system[np.diag_indices_from(system)] += penalty
        lower_triangle, _ = linalg.lapack.spotri(_compute_cholesky(system), lower=True, overwrite_c=True)
        inverse = lower_triangle.T + np.tril(lower_triangle, -1)
        row_sums = inverse.sum(1, dtype=np.float64)
        self._intercept_weights = (row_sums / row_sums.sum()).astype(np.float32)
        inverse -= np.outer(row_sums.astype(np.float32), self._intercept_weights)
        self._inverse = inverse
        self._targets = targets
        self.solution = RidgeSolution(inverse @ targets, self._intercept_weights @ targets)

    def solve_without(self, row_indices: np.ndarray) -> RidgeSolution:
        """Return the fit to the other rows.

        A row whose target equals the other rows' prediction for it has no effect, so this is one low-rank update.
        """
        coefficients, intercept = self.solution
        residuals = np.linalg.solve(self._inverse[np.ix_(row_indices, row_indices)], coefficients[row_indices])
        coefficients = coefficients - self._inverse[row_indices].T @ residuals
        coefficients[row_indices] = 0
        return RidgeSolution(coefficients, intercept - self._intercept_weights[row_indices] @ residuals)

    def predict_out_of_fold(self, fold_ids: np.ndarray) -> np.ndarray:
        """Return (rows, outputs): each row's prediction by the fit without its fold. It needs two folds or more."""
        predictions = self._targets.copy()
        for fold_rows in _iterate_folds_by_size(fold_ids):
            blocks = self._inverse[fold_rows[:, :, None], fold_rows[:, None, :]]
            predictions[fold_rows] -= _solve_blocks(self.solution.coefficients[fold_rows], blocks)
        return predictions


class PrimalRidge:
    """Ridge regression from `get_features(row_indices)`, float32 (rows, features), and `targets` (rows, outputs)."""

    def __init__(self, get_features: Callable[[np.ndarray], np.ndarray], targets: np.ndarray, penalty: float) -> None:
        self._get_features = get_features
        self._targets = targets
        self._system, self._right_side = self._compute_normal_equations(np.arange(len(targets)))
        self._system[np.diag_indices(len(self._system) - 1)] += penalty
        inverse_cholesky = _compute_inverse_cholesky(self._system.copy())
        self._parameters = (inverse_cholesky.T @ (inverse_cholesky @ self._right_side)).astype(np.float32)
        self._inverse_cholesky = inverse_cholesky.astype(np.float32)
        self.solution = RidgeSolution(self._parameters[:-1], self._parameters[-1])

    def solve_without(self, row_indices: np.ndarray) -> RidgeSolution:
        """Return the fit to the other rows."""
        system, right_side = self._compute_normal_equations(row_indices)
        cholesky = _compute_cholesky(self._system - system)
        parameters = linalg.cho_solve((cholesky, True), self._right_side - right_side).astype(np.float32)
        return RidgeSolution(parameters[:-1], parameters[-1])

    def predict_out_of_fold(self, fold_ids: np.ndarray) -> np.ndarray:
        """Return (rows, outputs): each row's prediction by the fit without its fold. It needs two folds or more."""
        predictions = self._targets.copy()
        for fold_rows in _iterate_folds_by_size(fold_ids):
            if fold_rows.shape[1] <= len(self._system):
                predictions[fold_rows] -= self._compute_out_of_fold_residuals(fold_rows)
                continue
            for row_indices in fold_rows:  # a fit without so large a fold is the smaller problem
                parameters = np.vstack(self.solve_without(row_indices))
                for chunk_indices in iterate_chunks(row_indices):
                    predictions[chunk_indices] = self._get_design_matrix(chunk_indices) @ parameters
        return predictions

    def _compute_out_of_fold_residuals(self, fold_rows: np.ndarray) -> np.ndarray:
        """Return (folds, rows per fold, outputs), from each fold's diagonal block of the hat matrix."""
        design = self._get_design_matrix(fold_rows.ravel())
        residuals = self._targets[fold_rows] - (design @ self._parameters).reshape(*fold_rows.shape, -1)
        whitened = linalg.blas.strmm(1, self._inverse_cholesky, design.T, lower=True, overwrite_b=True).T
        whitened = whitened.reshape(*fold_rows.shape, -1)
        identity = np.eye(fold_rows.shape[1], dtype=np.float32)
        return _solve_blocks(residuals, identity - whitened @ whitened.mT)

    def _get_design_matrix(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the features with a last column of ones, for the intercept."""
        return np.pad(self._get_features(row_indices), [(0, 0), (0, 1)], constant_values=1)

    def _compute_normal_equations(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        column_count = self._get_design_matrix(row_indices[:1]).shape[1]
        system = np.zeros((column_count, column_count))
        right_side = np.zeros((column_count, self._targets.shape[1]))
        for chunk_indices in iterate_chunks(row_indices):
            design = self._get_design_matrix(chunk_indices)
            system += design.T @ design
            right_side += design.T @ self._targets[chunk_indices]
        return system, right_side


def compute_whitening_matrix(gram: np.ndarray) -> np.ndarray:
    """Return the map from inner products with some vectors to coordinates in their span, as in Nyström's method."""
    return _compute_inverse_cholesky(gram + _WHITENING_JITTER * np.eye(len(gram))).T.astype(np.float32)


def iterate_chunks(rows: np.ndarray, chunk_size: int = _CHUNK_SIZE) -> Iterator[np.ndarray]:
    return (rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size))


def _compute_cholesky(system: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of `system`, which is overwritten."""
    return linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)


def _compute_inverse_cholesky(system: np.ndarray) -> np.ndarray:
    """Return the lower triangle R for which R'R is the inverse of `system`, which is overwritten."""
    return linalg.lapack.dtrtri(_compute_cholesky(system), lower=True, overwrite_c=True)[0]


def _solve_blocks(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return values / blocks if blocks.shape[1] == 1 else np.linalg.solve(blocks, values)


def _iterate_folds_by_size(fold_ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row indices of all folds, as arrays of shape (folds of one size, rows per fold)."""
    _, fold_indices, fold_sizes = np.unique(fold_ids, return_inverse=True, return_counts=True)
    order = np.argsort(fold_indices, kind="stable")
    sorted_sizes = fold_sizes[fold_indices[order]]
    for fold_size in np.unique(fold_sizes).tolist():
        fold_rows = order[sorted_sizes == fold_size].reshape(-1, fold_size)
        yield from iterate_chunks(fold_rows, max(_CHUNK_SIZE // fold_size, 1))
