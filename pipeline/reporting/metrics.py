"""The schema of metrics.json."""

from typing import Any, Literal, NotRequired, TypedDict

from pipeline.tasks.scores import CrossValidationScores, CurvePoint, Interval, MapScores, Scores

type VerdictLevel = Literal["bad", "warning", "good"]
type ScoreSource = Literal["test", "test_unseen_groups", "cross_validation"]
"""A key of `RunMetrics`."""


class Verdict(TypedDict):
    """The result of one diagnostic check."""

    kind: str
    level: VerdictLevel
    text: str
    advice: str


def create_verdict(kind: str, level: VerdictLevel, text: str, advice: str) -> Verdict:
    return Verdict(kind=kind, level=level, text=text, advice=advice)


class Headline(TypedDict):
    """The figure to go by."""

    source: ScoreSource
    metric: str
    value: float
    interval: Interval
    images: int
    groups: int
    reason: str
    """A clause that says why."""


class GroupCounts(TypedDict):
    count: int
    source: str


class LabelErrorCounts(TypedDict):
    likely: int
    checked: int


class RunMetrics(TypedDict):
    """A `test_*` value is None if the task has no such metric or the run has no test split.

    Files of format 2 lack the keys that are not required.
    """

    format: int
    commit: str
    task: str
    headline: NotRequired[Headline | None]
    verdicts: list[Verdict]
    groups: NotRequired[GroupCounts]
    label_errors: NotRequired[LabelErrorCounts | None]
    maps: NotRequired[MapScores | None]
    test_accuracy: float | None
    test_mean_class_accuracy: float | None
    test_top5_accuracy: float | None
    test_roc_auc: float | None
    test_mean_average_precision: float | None
    test_mean_absolute_error: float | None
    val_accuracy: float
    val_loss: float
    best_stage: int
    best_epoch: int
    cross_validation: CrossValidationScores | None
    learning_curve: list[CurvePoint] | None
    previous: dict[str, Any] | None
    """The paired comparison with the model that this run was retrained from."""
    choices: dict[str, Any]
    temperature: float
    parameters: int
    model_bytes: int
    classes: list[str]
    versions: dict[str, str]
    test: Scores | None
    test_unseen_groups: NotRequired[Scores | None]
    """Only where `test` has `shared_group_images`: the scores of its other images."""
