"""Comparison of an export's outputs with the checkpoint's."""

from string.templatelib import Template

import numpy as np

from pipeline.common.errors import Argument, UserError
from pipeline.graph import hardware
from pipeline.inference.predictor import Predictor
from pipeline.reporting.export_text import Agreement, format_agreement

# Tolerances are probabilities, or fractions of a regression target's range.
_FLOAT_TOLERANCE = 1e-3
_GPU_TOLERANCE = 2e-2  # TF32 keeps 10 of float32's 23 mantissa bits
_INT8_MEAN_TOLERANCE = 0.1
_INT8_TIE_MARGIN = 0.2  # an answer this close to a tie may change
_INT8_MAX_CHANGED_FRACTION = 0.05


def verify_export(
    predictor: Predictor, expected: np.ndarray, actual: np.ndarray, int8: bool, full_int8: bool = False
) -> Agreement:
    """Compare two (images, outputs) arrays, and raise `UserError` if they differ by more than the tolerance.

    `int8` selects the tolerance of any quantized export. `full_int8` only names the option in the error.
    """
    expected_labels = _decode_labels(predictor, expected)
    actual_labels = _decode_labels(predictor, actual)
    is_same = np.array([first == second for first, second in zip(expected_labels, actual_labels)])
    differences = np.abs(expected - actual).max(1)
    agreement = Agreement(
        image_count=len(is_same),
        same_answer_count=int(is_same.sum()) if any(expected_labels + actual_labels) else None,
        mean_difference=float(differences.mean()),
        max_difference=float(differences.max()),
    )

    description = predictor.describe_outputs()
    low, high = description.get("range", (0, 1))
    differences -= 4 * np.spacing(np.abs(expected).max())  # float32 resolves a narrow range far from 0 coarsely
    if int8:
        is_confident = predictor.compute_uncertainties(expected) < 1 - _INT8_TIE_MARGIN
        changed_fraction = (~is_same & is_confident).mean()
        tolerance = min(_INT8_MEAN_TOLERANCE * (high - low), (description.get("typical_error") or np.inf) / 2)
        agrees = changed_fraction <= _INT8_MAX_CHANGED_FRACTION and differences.mean() <= tolerance
    else:
        tolerance = _get_float_tolerance() * (high - low)
        agrees = differences.max() <= tolerance
    if not agrees:
        raise UserError(
            t"The export disagrees with the checkpoint, so it was not kept: {format_agreement(agreement)}. "
            + _suggest_remedy(int8, full_int8)
        )
    return agreement


def verify_extra_output(name: str, expected: np.ndarray, actual: np.ndarray, int8: bool) -> float:
    """Return the largest difference in a map or in `familiar`. Raise `UserError` if it exceeds the tolerance."""
    differences = np.abs(expected - actual)
    scale = max(1.0, float(np.abs(expected).max()))
    if int8:
        agrees = differences.mean() <= _INT8_MEAN_TOLERANCE * scale
    else:
        agrees = differences.max() <= _get_float_tolerance() * scale
    if not agrees:
        raise UserError(
            t"The export disagrees with the checkpoint, so it was not kept: its output {name!r} differs by "
            t"{differences.mean():.2g} on average and {differences.max():.2g} at most. " + _suggest_remedy(int8)
        )
    return float(differences.max())


def _get_float_tolerance() -> float:
    return _GPU_TOLERANCE if hardware.has_gpu() else _FLOAT_TOLERANCE


def _suggest_remedy(int8: bool, full_int8: bool = False) -> Template:
    if full_int8:
        return t"Use {Argument('int8')} instead of {Argument('full_int8')}."
    return t"Export without {Argument('int8')}." if int8 else t"Use another {Argument('format')}."


def _decode_labels(predictor: Predictor, outputs: np.ndarray) -> list[list[str]]:
    return [list(predictor.task.split_label(answer)) for answer in predictor.decode_answers(outputs)]
