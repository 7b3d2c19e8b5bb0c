"""Which of a run's scores can be trusted, and which one of them is its headline."""

from dataclasses import dataclass

from pipeline.reporting.formatting import get_group_count
from pipeline.reporting.metrics import Headline, ScoreSource
from pipeline.runs.state import RunState
from pipeline.tasks import Task
from pipeline.tasks.scores import CrossValidationScores, MetricSummary, Scores

MIN_GROUP_COUNT = 30
_MAX_INTERVAL_WIDTH = 0.2


@dataclass(frozen=True)
class Evidence:
    task: Task
    test: Scores | None
    """The scores of the test images whose groups the model did not learn from."""
    inflated_test: Scores | None
    """The scores of all test images, if some of them share a group with an image that it learned from."""
    folds: CrossValidationScores | None
    """The cross-validation that stands for the saved model."""
    is_solved_head: bool

    @property
    def is_threshold_shifted(self) -> bool:
        """Whether `predict.recall` moves the test's primary metric. It never moves that of cross-validation."""
        if not self.test or self.test["metric"] != self.task.answers_metric:
            return False
        return any(tradeoff["asked"] for tradeoff in self.test.get("tradeoffs", []))

    @property
    def comparable_folds(self) -> CrossValidationScores | None:
        """The cross-validation, if it measures the same quantity as the test."""
        if self.is_threshold_shifted or (self.test and self.folds and self.test["metric"] != self.folds["metric"]):
            return None
        return self.folds

    @property
    def is_test_imprecise(self) -> bool:
        if not self.test:
            return True
        low, high = self.test["interval"]
        metric_range = 1 if self.task.higher_is_better else 2 * self.test["trivial"]["value"]
        return get_group_count(self.test) < MIN_GROUP_COUNT or high - low > _MAX_INTERVAL_WIDTH * metric_range

    @property
    def is_test_failed(self) -> bool:
        """Whether a test of some size is no better than the trivial answer."""
        if not self.test or get_group_count(self.test) < MIN_GROUP_COUNT:
            return False
        return not self.is_better(self.test["value"], self.test["trivial"]["value"])

    @property
    def is_test_worse_than_folds(self) -> bool:
        folds = self.comparable_folds
        if not self.test or not folds:
            return False
        return self.is_better(self.get_worst_bound(folds), self.get_best_bound(self.test))

    @property
    def headline_scores(self) -> MetricSummary | None:
        """The test, which chose nothing, unless it is too small and agrees with a larger cross-validation."""
        folds = self.comparable_folds
        if not self.test or not folds:
            return self.test or folds
        if self.is_test_failed or self.is_test_worse_than_folds:
            return self.test
        if self.is_test_imprecise and get_group_count(folds) > get_group_count(self.test):
            return folds
        return self.test

    def is_better(self, value: float, reference: float) -> bool:
        return value > reference if self.task.higher_is_better else value < reference

    def get_worst_bound(self, scores: MetricSummary) -> float:
        return scores["interval"][0 if self.task.higher_is_better else 1]

    def get_best_bound(self, scores: MetricSummary) -> float:
        return scores["interval"][1 if self.task.higher_is_better else 0]

    def create_headline(self) -> Headline | None:
        scores = self.headline_scores
        if not scores:
            return None
        source: ScoreSource = "cross_validation"
        is_test = scores is self.test
        if is_test:
            source = "test_unseen_groups" if self.inflated_test else "test"
        return Headline(
            source=source,
            metric=scores["metric"],
            value=scores["value"],
            interval=scores["interval"],
            images=scores["images"],
            groups=get_group_count(scores),
            reason=self._explain_headline(source),
        )

    def _explain_headline(self, source: ScoreSource) -> str:
        if source == "test_unseen_groups":
            return "the model learned from no image of these groups"
        if source == "test":
            return "these images had no part in making the model"
        if self.test:
            return "the test is too small"
        if not self.inflated_test:
            return "there are no test images"
        if self.is_solved_head:
            return "it holds out whole groups, and the test does not"
        return "it holds out whole groups, although it scores a simple head on the same features"


def collect_evidence(
    state: RunState,
    test: Scores | None,
    cross_validation: CrossValidationScores | None = None,
    unseen_test: Scores | None = None,
) -> Evidence:
    """`unseen_test` replaces `test` if that has `shared_group_images`. It is None if every test group is shared."""
    best = state.best
    assert best is not None
    is_solved_head = bool(best.stage) and (not best.epoch or state.config.get_stage(best.stage).method != "gradient")
    inflated_test = test if test and test.get("shared_group_images") else None
    if inflated_test:
        test = unseen_test
    # The folds of a model that was trained by gradient are another head's, and serve only as a last resort.
    has_no_other_estimate = bool(inflated_test) and not test
    folds = cross_validation if is_solved_head or has_no_other_estimate else None
    return Evidence(state.task, test, inflated_test, folds, is_solved_head)
