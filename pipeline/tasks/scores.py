"""The schema of evaluation results. These keys are stored in metrics.json and listed in docs/tasks.md."""

from typing import Any, NotRequired, TypedDict

type Interval = tuple[float, float]
"""A 95% confidence interval. It is a list after a round trip through JSON."""
type ClassRow = dict[str, Any]
"""Statistics of one class, whose name is under the key "class". The other keys depend on the task."""


class Baseline(TypedDict):
    """The primary metric of a predictor that ignores the image."""

    value: float
    answer: str


class MetricSummary(TypedDict):
    """The primary metric. Its value and interval are repeated under the metric's own name."""

    metric: str
    value: float
    interval: Interval
    images: int
    groups: NotRequired[int]
    """The number of groups that the images are in. Scores that were stored by format 2 lack it."""
    trivial: Baseline
    accuracy: NotRequired[float]
    accuracy_interval: NotRequired[Interval]
    mean_average_precision: NotRequired[float]
    mean_average_precision_interval: NotRequired[Interval]
    mean_absolute_error: NotRequired[float]
    mean_absolute_error_interval: NotRequired[Interval]
    mean_class_accuracy: NotRequired[float]
    finds_small_classes: NotRequired[bool]
    roc_auc: NotRequired[float | None]
    roc_auc_interval: NotRequired[Interval]
    per_class: NotRequired[list[ClassRow]]


class Scores(MetricSummary):
    """The output of `stagefit evaluate --json`, and "test" in metrics.json."""

    task: str
    shared_group_images: NotRequired[int]
    """The number of images whose group the model also learned from. Any inflates the scores."""
    # Only from `stagefit evaluate`
    split: NotRequired[str]
    trained_on: NotRequired[int]
    validated_on: NotRequired[int]
    unseen_groups: NotRequired[Scores | None]
    """The scores without the `shared_group_images`, if there are both those and others."""
    # Classification
    loss: NotRequired[float]
    tradeoffs: NotRequired[list[ClassRow]]
    # Single-label classification
    top5_accuracy: NotRequired[float]
    confusions: NotRequired[list[dict[str, Any]]]
    thresholds: NotRequired[list[dict[str, Any]]]
    calibration: NotRequired[dict[str, Any]]
    # Anomaly detection
    threshold: NotRequired[float]
    stated_false_alarm_rate: NotRequired[float | None]
    false_alarm_rates: NotRequired[list[dict[str, Any]]]
    specificity: NotRequired[float | None]
    specificity_interval: NotRequired[Interval]
    recall: NotRequired[float | None]
    recall_interval: NotRequired[Interval]
    # Regression
    target: NotRequired[str]
    range: NotRequired[tuple[float, float]]
    root_mean_squared_error: NotRequired[float]
    r2: NotRequired[float | None]
    bias: NotRequired[float]
    error_90: NotRequired[float]
    typical_error: NotRequired[float | None]


class CrossValidationScores(MetricSummary):
    """Scores of out-of-fold predictions. A row of `per_class` has only `class`, `images`, `groups` and `found`."""

    never_found: list[ClassRow]
    """The classes with a recall of 0."""


class CurvePoint(TypedDict):
    """The held-out loss and accuracy of a head trained on `images` images."""

    images: int
    loss: float
    accuracy: float


class MapScores(TypedDict):
    """Of the `images` that have a mask and whose defect was found, how many have their highest patch on the mask."""

    images: int
    peak_on_mask: int
