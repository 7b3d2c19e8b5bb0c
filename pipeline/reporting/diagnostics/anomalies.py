"""Checks that apply to `task: anomaly` alone."""

import math
from collections.abc import Iterator

from pipeline.reporting.diagnostics.evidence import Evidence
from pipeline.reporting.formatting import format_count
from pipeline.reporting.metrics import Verdict, create_verdict
from pipeline.runs.state import RunState
from pipeline.tasks.anomaly import Anomaly


def check_anomaly_model(state: RunState, evidence: Evidence) -> Iterator[Verdict]:
    if not isinstance(state.task, Anomaly) or not state.best:
        return
    test = evidence.test or evidence.inflated_test
    if not evidence.folds and not (test and test["recall"] is not None):
        text = "No image has a defect, so how many defects the model misses is unknown."
        advice = "Add a few images of defects, in a class of their own. They only test the model."
        yield create_verdict("misses_unknown", "warning", text, advice)
    settings = state.config.predict
    if settings.recall:
        return
    rate = settings.false_alarm_rate
    normal_count = len(state.best.calibration.normal_logits)
    required_count = math.ceil(1 / rate) - 1
    if normal_count < required_count:
        text = (
            f"{format_count(normal_count, 'normal image')} can only estimate a threshold for {rate:.1%} false alarms."
        )
        yield create_verdict("false_alarms_not_promised", "warning", text, f"It takes {required_count:,} or more.")
    if test and test["specificity"] is not None and test["specificity_interval"][1] < 1 - rate:
        text = f"It raises false alarms on {1 - test['specificity']:.1%} of the normal test images, not {rate:.1%}."
        advice = "They differ from the normal images that it learned from. Train on more images like them."
        yield create_verdict("false_alarms_exceeded", "warning", text, advice)
