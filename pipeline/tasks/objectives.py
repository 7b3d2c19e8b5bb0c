"""Training objectives in NumPy: losses, accuracies, sample weights and calibration.

Logits, targets and outputs have shape (images, outputs). models/keras/objectives.py has the Keras equivalents.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.tasks.calibration import (
    Calibration,
    compute_recall_curves,
    fit_f1_threshold,
    fit_temperature,
    subsample_row_indices,
)
from pipeline.tasks.intervals import GroupIds

_LOSS_CHUNK_ROWS = 512
_HUBER_DELTA = 0.25  # in standard deviations: the loss is quadratic below and linear above, to limit outliers' effect
_BALANCING_BIN_COUNT = 5
_REGRESSION_SCALE_BOUNDS = (0.01, 2.0)


class Objective(ABC):
    overfit_accuracy: ClassVar[float] = 0.95
    """The accuracy at which a model counts as having memorized a small batch."""
    output_offset: float = 0.0
    """The saved float32 model outputs `compute_outputs` minus this."""

    @abstractmethod
    def get_group_indices(self, targets: np.ndarray) -> np.ndarray:
        """Return each image's group for `loss.class_balanced`."""

    def compute_sample_weights(self, targets: np.ndarray, balanced: bool) -> np.ndarray:
        """Return float32 weights with mean 1. If `balanced`, every group has the same total weight."""
        if not balanced:
            return np.ones(len(targets), np.float32)
        _, inverse, group_sizes = np.unique(self.get_group_indices(targets), return_inverse=True, return_counts=True)
        return (len(targets) / len(group_sizes) / group_sizes[inverse]).astype(np.float32)

    @abstractmethod
    def compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each image's loss, without label smoothing or sample weights."""

    @abstractmethod
    def compute_accuracies(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each image's accuracy, in [0, 1]."""

    def compute_loss_and_accuracy(self, logits: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
        with np.errstate(invalid="ignore", over="ignore"):  # the caller detects divergence from the loss
            loss = self.compute_losses(logits, targets).mean()
            accuracy = self.compute_accuracies(logits, targets).mean()
        return float(loss), float(accuracy)

    def compute_initial_loss(self, targets: np.ndarray) -> float:
        """Return the loss of all-zero logits, which is ln(class count) for single-label classification."""
        return float(self.compute_losses(np.zeros_like(targets), targets).mean())

    @abstractmethod
    def fit_scale_and_offset(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, per output, the positive scale and the offset from a ridge head's held-out `scores` to logits."""

    @abstractmethod
    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None) -> Calibration:
        """Fit a calibration to held-out `logits`. Without `group_ids`, the images count as independent."""

    def get_output_scale_and_offset(self, temperature: float = 1.0) -> tuple[float, float]:
        """Return the affine map that the model's temperature layer applies to the logits."""
        return 1 / temperature, 0.0

    @abstractmethod
    def compute_outputs(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        """Return the saved model's outputs for `logits`."""

    @property
    def output_dtype(self) -> type[np.floating]:
        return np.float64 if self.output_offset else np.float32

    def add_output_offset(self, model_outputs: np.ndarray) -> np.ndarray:
        """Return the saved model's outputs in the target's units. They are float64 if there is an offset."""
        return model_outputs.astype(np.float64) + self.output_offset if self.output_offset else model_outputs

    @abstractmethod
    def compute_errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each image's distance from its target, as a probability or in the target's units."""


class SoftmaxObjective(Objective):
    """Categorical cross-entropy on one-hot targets."""

    def get_group_indices(self, targets: np.ndarray) -> np.ndarray:
        return targets.argmax(1)

    def compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        from scipy.special import log_softmax

        class_indices = targets.argmax(1)
        losses = np.empty(len(logits))
        # In chunks, because a float64 copy of the logits of thousands of classes would exhaust memory.
        for start in range(0, len(logits), _LOSS_CHUNK_ROWS):
            chunk = slice(start, start + _LOSS_CHUNK_ROWS)
            log_probabilities = log_softmax(logits[chunk].astype(np.float64), 1)
            losses[chunk] = -log_probabilities[np.arange(len(log_probabilities)), class_indices[chunk]]
        return losses

    def compute_accuracies(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return logits.argmax(1) == targets.argmax(1)

    def fit_scale_and_offset(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.optimize import minimize_scalar
        from scipy.special import log_softmax

        class_count = targets.shape[1]
        row_indices = subsample_row_indices(scores)
        scores = scores[row_indices]
        targets = targets[row_indices]
        smoothing = 1 / (len(scores) + 2)  # as in Platt scaling: zero errors on n images does not imply certainty
        soft_targets = targets * (1 - smoothing) + (1 - targets) * smoothing / (class_count - 1)

        def compute_loss(log_scale: float) -> float:
            return -float(np.mean(soft_targets * log_softmax(scores * math.exp(log_scale), 1), dtype=np.float64))

        result = minimize_scalar(compute_loss, bounds=(-5, 7), options={"xatol": 0.01})
        return np.full(class_count, math.exp(result.x)), np.zeros(class_count)

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None) -> Calibration:
        is_error = ~self.compute_accuracies(logits, targets)[:, None]
        temperature = fit_temperature(self.compute_losses, logits, targets, is_error, group_ids)
        curves = compute_recall_curves(self.compute_outputs(logits, temperature), targets, group_ids)
        return Calibration(temperature=temperature, images=len(logits), curves=curves)

    def compute_outputs(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        from scipy.special import softmax

        return softmax(logits / temperature, 1)

    def compute_errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return 1 - outputs[np.arange(len(outputs)), targets.argmax(1)].astype(np.float64)


class SigmoidObjective(Objective):
    """Binary cross-entropy on multi-hot targets."""

    def get_group_indices(self, targets: np.ndarray) -> np.ndarray:
        """Return the index of each image's rarest label, or the class count if it has no label."""
        rarity_order = np.argsort(targets.sum(0), kind="stable")
        return np.where(targets.any(1), rarity_order[targets[:, rarity_order].argmax(1)], targets.shape[1])

    def compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return _compute_binary_cross_entropy(logits.astype(np.float64), targets).mean(1)

    def compute_accuracies(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return whether every label is correct at a threshold of 0.5."""
        return ((logits > 0) == (targets > 0)).all(1)

    def fit_scale_and_offset(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply Platt scaling to each label."""
        from scipy.optimize import minimize
        from scipy.special import expit, logit

        class_count = targets.shape[1]
        positives = targets.sum(0, dtype=np.float64)
        soft_targets = np.where(targets > 0, (positives + 1) / (positives + 2), 1 / (len(targets) - positives + 2))
        mean = scores.mean(0, dtype=np.float64)
        deviation = scores.std(0, dtype=np.float64).clip(1e-3)
        standardized = (scores - mean) / deviation

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            logits = standardized * parameters[:class_count] + parameters[class_count:]
            residuals = expit(logits) - soft_targets
            gradient = np.concatenate([(residuals * standardized).sum(0), residuals.sum(0)])
            return _compute_binary_cross_entropy(logits, soft_targets).sum(), gradient

        initial = np.concatenate([np.ones(class_count), logit(soft_targets.mean(0))])
        bounds = [(0.01, None)] * class_count + [(None, None)] * class_count
        solution = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds, options={"maxiter": 100}).x
        scale = solution[:class_count] / deviation
        return scale, solution[class_count:] - scale * mean

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None) -> Calibration:
        is_error = (logits > 0) != (targets > 0)
        temperature = fit_temperature(self.compute_losses, logits, targets, is_error, group_ids)
        probabilities = self.compute_outputs(logits, temperature)
        return Calibration(
            temperature=temperature,
            images=len(logits),
            thresholds=[
                fit_f1_threshold(scores, column > 0, group_ids) for scores, column in zip(probabilities.T, targets.T)
            ],
            curves=compute_recall_curves(probabilities, targets, group_ids),
        )

    def compute_outputs(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        from scipy.special import expit

        return expit(logits / temperature)

    def compute_errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.abs(outputs - targets).max(1)


@dataclass(frozen=True)
class HuberObjective(Objective):
    """Huber loss on standardized targets. Outputs are in the target's units, clipped to [low, high].

    A parameter called `ops` is `numpy` or `keras.ops`, so that both use one definition.
    """

    overfit_accuracy = 0.8

    mean: float
    deviation: float
    low: float
    high: float
    output_offset: float = 0.0

    def standardize_values(self, values: Any) -> np.ndarray:
        return ((np.asarray(values) - self.mean) / self.deviation).astype(np.float32)

    def unstandardize_values(self, standardized: np.ndarray) -> np.ndarray:
        return standardized.astype(np.float64) * self.deviation + self.mean

    def get_group_indices(self, targets: np.ndarray) -> np.ndarray:
        bin_edges = np.linspace(self.low, self.high, _BALANCING_BIN_COUNT + 1)[1:-1]
        return np.digitize(targets[:, 0], self.standardize_values(bin_edges))

    def _compute_residuals(self, ops: Any, logits: Any, targets: Any) -> Any:
        """Return absolute residuals. Overshooting a target at `low` or `high` costs nothing, because it is clipped."""
        low, high = self.standardize_values([self.low, self.high]).tolist()
        overshoot = ops.where(targets == high, 0.0, ops.maximum(logits - targets, 0.0))
        undershoot = ops.where(targets == low, 0.0, ops.maximum(targets - logits, 0.0))
        return (overshoot + undershoot)[:, 0]

    def compute_huber_losses(self, ops: Any, logits: Any, targets: Any) -> Any:
        errors = self._compute_residuals(ops, logits, targets)
        return ops.where(errors < _HUBER_DELTA, errors * errors / (2 * _HUBER_DELTA), errors - _HUBER_DELTA / 2)

    def compute_closeness(self, ops: Any, logits: Any, targets: Any) -> Any:
        """Return 1 for an exact value, falling linearly to 0 at an error of one standard deviation."""
        return ops.maximum(1 - self._compute_residuals(ops, logits, targets), 0.0)

    def compute_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.compute_huber_losses(np, logits.astype(np.float64), targets)

    def compute_accuracies(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.compute_closeness(np, logits, targets)

    def fit_scale_and_offset(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Undo the shrinkage of least squares towards the mean, which increases the absolute error."""
        from scipy.optimize import minimize

        low, high = self.standardize_values([self.low, self.high])

        def compute_loss(parameters: np.ndarray) -> float:
            scale, offset = parameters
            return self.compute_losses((scores * scale + offset).clip(low, high), targets).mean()

        bounds = [_REGRESSION_SCALE_BOUNDS, (None, None)]
        options = {"initial_simplex": [[1, 0], [1.3, 0], [1, 0.2]], "xatol": 0.002}
        solution = minimize(compute_loss, [1, 0], method="Nelder-Mead", bounds=bounds, options=options).x
        return solution[:1], solution[1:]

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_ids: GroupIds | None = None) -> Calibration:
        errors = self.compute_errors(self.compute_outputs(logits), targets)
        return Calibration(images=len(logits), typical_error=float(errors.mean()))

    def get_output_scale_and_offset(self, temperature: float = 1.0) -> tuple[float, float]:
        return self.deviation, self.mean - self.output_offset

    def compute_outputs(self, logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
        return self.unstandardize_values(logits).clip(self.low, self.high)

    def compute_errors(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.abs(outputs - self.unstandardize_values(targets))[:, 0]


def _compute_binary_cross_entropy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - logits * targets
