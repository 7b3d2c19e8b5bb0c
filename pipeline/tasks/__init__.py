"""Learning tasks: single-label classification, multi-label classification, regression and anomaly detection.

To add a task, subclass `Task` and `Objective`, and list the task in `AnyTask` and `create_task`. Then register it with
the `singledispatch` functions in tasks/scoring.py, models/keras/objectives.py and reporting/predictions.py.
"""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from pipeline.tasks.anomaly import Anomaly
from pipeline.tasks.base import ClassProbability, Prediction, Task
from pipeline.tasks.calibration import Calibration
from pipeline.tasks.multi_label import LABEL_SEPARATOR, MultiLabel
from pipeline.tasks.regression import Regression
from pipeline.tasks.single_label import SingleLabel

__all__ = [
    "LABEL_SEPARATOR",
    "Anomaly",
    "AnyTask",
    "Calibration",
    "ClassProbability",
    "MultiLabel",
    "Prediction",
    "Regression",
    "SingleLabel",
    "Task",
    "create_task",
]

AnyTask = Annotated[SingleLabel | MultiLabel | Regression | Anomaly, Field(discriminator="name")]


def create_task(
    name: str, labels: Sequence[str], target: str | None = None, test_labels: Sequence[str] = ()
) -> AnyTask:
    """Return the task called `name`, fitted to `labels`.

    `target` is the name of a regression target. `test_labels` can add classes, but never affect a target's statistics.
    """
    match name:
        case "single":
            return SingleLabel.from_labels([*labels, *test_labels])
        case "multi":
            return MultiLabel.from_labels([*labels, *test_labels])
        case "number":
            return Regression.from_labels(labels, target or "value")
        case "anomaly":
            return Anomaly.from_labels([*labels, *test_labels])
    raise ValueError(f"Unknown task name {name!r}.")
