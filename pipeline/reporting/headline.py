"""A run's estimates of its primary metric, in the one order in which every output shows them."""

from typing import NamedTuple

from pipeline.reporting.formatting import format_sample_size
from pipeline.reporting.metrics import RunMetrics, ScoreSource
from pipeline.tasks.scores import MetricSummary

_TITLES: dict[ScoreSource, str] = {
    "test_unseen_groups": "Test, unseen groups",
    "test": "Test",
    "cross_validation": "Cross-validation",
}


class Estimate(NamedTuple):
    source: ScoreSource
    scores: MetricSummary
    is_headline: bool

    @property
    def is_inflated(self) -> bool:
        return bool(self.scores.get("shared_group_images"))

    @property
    def title(self) -> str:
        return "Test, inflated" if self.is_inflated else _TITLES[self.source]

    @property
    def sample_text(self) -> str:
        return format_sample_size(self.scores, "image" if self.source == "cross_validation" else "test image")


def list_estimates(metrics: RunMetrics) -> list[Estimate]:
    """Return the headline first and an inflated figure last. A metrics.json of format 2 names no headline."""
    headline = metrics.get("headline")
    estimates = [
        Estimate(source, scores, is_headline=headline is not None and headline["source"] == source)
        for source in _TITLES
        if (scores := metrics.get(source))
    ]
    return sorted(estimates, key=lambda estimate: (not estimate.is_headline, estimate.is_inflated))
