"""Thresholds from normal scores alone, and the names that mean "normal"."""

import numpy as np
import pytest
from scipy import stats

from pipeline.tasks.anomaly import compute_student_quantile, estimate_upper_quantile, find_normal_class
from pipeline.tasks.intervals import compute_auc_interval
from pipeline.tasks.metrics import compute_roc_auc


@pytest.mark.parametrize("degrees_of_freedom", [1, 3, 17, 998])
@pytest.mark.parametrize("tail_probability", [1e-4, 0.05, 0.3])
def test_student_quantile_equals_scipys(degrees_of_freedom, tail_probability):
    expected = stats.t.isf(tail_probability, degrees_of_freedom)
    assert compute_student_quantile(degrees_of_freedom, tail_probability) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("count", "distribution"), [(4, "normal"), (19, "lognormal"), (100, "exponential")])
def test_a_new_draw_exceeds_the_estimate_at_the_stated_rate(count, distribution):
    draw = getattr(np.random.default_rng(0), distribution)
    rates = [(draw(size=500) > estimate_upper_quantile(draw(size=count), 0.05)).mean() for _ in range(400)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["good", "crack"], "good"),
        (["MT_Free", "MT_Crack"], "MT_Free"),
        (["no-defect", "defect"], "no-defect"),
        (["not_ok", "OK"], "OK"),
        (["good", "ok", "bad"], None),
        (["cat", "dog"], None),
    ],
)
def test_find_normal_class(names, expected):
    assert find_normal_class(names) == expected


@pytest.mark.parametrize(("separation", "positive_count", "negative_count"), [(0, 10, 10), (1.5, 5, 40), (3, 30, 20)])
def test_the_auc_interval_covers_the_true_value(separation, positive_count, negative_count):
    rng = np.random.default_rng(0)
    true_auc = stats.norm.cdf(separation / 2**0.5)
    is_positive = np.arange(positive_count + negative_count) < positive_count
    aucs = [compute_roc_auc(rng.normal(separation * is_positive), is_positive) for _ in range(400)]
    intervals = [compute_auc_interval(auc, positive_count, negative_count) for auc in aucs]
    assert 0.92 <= np.mean([low <= true_auc <= high for low, high in intervals]) < 1
