"""Checks of a run's held-out scores. None of them reads a score that shared groups inflate."""

from collections.abc import Iterator

from pipeline.common.errors import format_list
from pipeline.reporting.diagnostics.evidence import MIN_GROUP_COUNT, Evidence
from pipeline.reporting.formatting import (
    describe_operating_point,
    format_count,
    format_sample_size,
    get_group_count,
    get_metric_name,
)
from pipeline.reporting.metrics import Verdict, VerdictLevel, create_verdict
from pipeline.tasks import Anomaly
from pipeline.tasks.metrics import count_required_positives
from pipeline.tasks.scores import ClassRow, MetricSummary, Scores

_MIN_SUPPORT_NEVER_FOUND = 5
_MIN_SUPPORT_MOSTLY_MISSED = 10
_MIN_USEFUL_ROC_AUC = 0.75


def check_baseline(evidence: Evidence) -> Verdict | None:
    """Compare the headline with the trivial answer."""
    scores = evidence.headline_scores
    if not scores or scores["metric"] != evidence.task.metric:  # a test of one class has no useful baseline
        return None
    comparison = _format_baseline_comparison(evidence, scores)
    is_above_baseline = evidence.is_better(scores["value"], scores["trivial"]["value"])
    is_clearly_above = _is_clearly_above_baseline(evidence, scores)
    folds = evidence.comparable_folds
    # A test that only leans the right way is settled by a cross-validation that it agrees with.
    is_inconclusive = is_above_baseline and not is_clearly_above and not evidence.is_test_worse_than_folds
    if is_inconclusive and folds and _is_clearly_above_baseline(evidence, folds):
        is_clearly_above = True
        comparison += f", which cross-validation on {format_sample_size(folds, 'other image')} confirms"
    trivial_answer = scores["trivial"]["answer"]
    if is_clearly_above:
        text = f"The model clearly beats {trivial_answer}: {comparison}."
        advice = "Look at its mistakes in the report, to see whether that is good enough for your use."
        return create_verdict("better_than_trivial", "good", text, advice)
    if get_group_count(scores) < MIN_GROUP_COUNT:
        text = f"It is not known whether the model beats {trivial_answer}: {comparison}."
        unit = "groups" if get_group_count(scores) < scores["images"] else "images"
        return create_verdict("no_better_than_trivial", "warning", text, f"So few {unit} cannot tell. Label more.")
    text = f"The model is {'not clearly' if is_above_baseline else 'no'} better than {trivial_answer}: {comparison}."
    return _explain_low_score(evidence, scores, text)


def _is_clearly_above_baseline(evidence: Evidence, scores: MetricSummary) -> bool:
    return evidence.is_better(evidence.get_worst_bound(scores), scores["trivial"]["value"])


def _format_baseline_comparison(evidence: Evidence, scores: MetricSummary) -> str:
    sample_text = f"in cross-validation on {format_sample_size(scores, 'image')}"
    if scores is evidence.test:
        sample_text = f"on {format_sample_size(scores, 'test image')}"
    value = evidence.task.format_metric(scores["value"])
    trivial_value = evidence.task.format_metric(scores["trivial"]["value"])
    return f"its {get_metric_name(scores)} {sample_text} is {value}, against {trivial_value}"


def _explain_low_score(evidence: Evidence, scores: MetricSummary, text: str) -> Verdict:
    level: VerdictLevel = "warning"
    roc_auc = scores.get("roc_auc") or 0
    if evidence.is_threshold_shifted and roc_auc >= _MIN_USEFUL_ROC_AUC:
        text += f" That is the price of predict.recall, for it does rank the images (ROC AUC {roc_auc:.2f})."
        advice = "See what other recalls would cost in the report."
    elif scores.get("finds_small_classes"):
        mean_recall = scores["mean_class_accuracy"]
        text += f" It does find smaller classes too: its mean accuracy per class is {mean_recall:.1%}."
        advice = "Judge it by the misses and false alarms of each class."
    else:
        level = "bad"
        advice = (
            "Do not rely on it. Check with `stagefit inspect` that the labels match the images and that the answer can "
            "be seen at this size. Then try more images, or a larger data.size."
        )
    return create_verdict("no_better_than_trivial", level, text, advice)


def check_class_recall(evidence: Evidence) -> Iterator[Verdict]:
    """Each class is judged on its test images if they are enough, and otherwise on cross-validation too."""
    test_rows = _get_class_rows(evidence.test)
    fold_rows = _get_class_rows(evidence.folds)
    tradeoffs = evidence.test.get("tradeoffs", []) if evidence.test else []
    requested_classes = {tradeoff["class"] for tradeoff in tradeoffs if tradeoff["asked"]}
    never_found_rows = []
    mostly_missed_rows = []
    for name in test_rows | fold_rows:
        test_row = test_rows.get(name)
        fold_row = None if name in requested_classes else fold_rows.get(name)
        row = _select_class_row(test_row, fold_row)
        if not row:
            continue
        if not row["found"]:
            never_found_rows.append(row)
        elif name not in requested_classes and _is_mostly_missed(row):
            mostly_missed_rows.append(row)

    if never_found_rows:
        never_found_rows.sort(key=lambda row: -get_group_count(row))
        first_row = never_found_rows[0]
        class_list = format_list(f"{row['class']!r} (0 of {format_sample_size(row)})" for row in never_found_rows)
        level: VerdictLevel = "bad" if get_group_count(first_row) >= _MIN_SUPPORT_NEVER_FOUND else "warning"
        text = f"On images that it had not seen, it never found {class_list}."
        yield create_verdict("class_never_found", level, text, _format_recall_advice(evidence, first_row["class"]))
    if mostly_missed_rows:
        mostly_missed_rows.sort(key=lambda row: row["found"] / row["images"])
        class_list = format_list(
            f"{row['class']!r} (it finds {row['found']:,} of {row['images']:,})" for row in mostly_missed_rows
        )
        advice = _format_recall_advice(evidence, mostly_missed_rows[0]["class"])
        yield create_verdict("class_mostly_missed", "warning", f"It misses most unseen images of {class_list}.", advice)


def _get_class_rows(scores: MetricSummary | None) -> dict[str, ClassRow]:
    return {row["class"]: row for row in scores.get("per_class", []) if row["images"]} if scores else {}


def _select_class_row(test_row: ClassRow | None, fold_row: ClassRow | None) -> ClassRow | None:
    """Return the counts to judge a class by: those of the test, or their sum with those of cross-validation."""
    if not test_row or not fold_row:
        return test_row or fold_row
    min_group_count = _MIN_SUPPORT_MOSTLY_MISSED if test_row["found"] else _MIN_SUPPORT_NEVER_FOUND
    if get_group_count(test_row) >= min_group_count:
        return test_row
    return {"class": test_row["class"]} | {key: test_row[key] + fold_row[key] for key in ("images", "groups", "found")}


def _is_mostly_missed(row: ClassRow) -> bool:
    return row["images"] >= _MIN_SUPPORT_MOSTLY_MISSED and 2 * row["found"] < row["images"]


def _format_recall_advice(evidence: Evidence, class_name: str) -> str:
    if isinstance(evidence.task, Anomaly):
        return (
            "Check that no defect is among the normal images, which suspects.csv ranks. To miss fewer, raise "
            "predict.false_alarm_rate; the report shows what each rate finds. A larger data.size shows smaller defects."
        )
    return (
        "Add images of what it misses, and check their labels. To miss fewer at the price of more false alarms, "
        f"set predict.recall for the class, such as {class_name!r}: 0.8."
    )


def check_requested_recalls(test: Scores | None) -> Iterator[Verdict]:
    tradeoffs = test.get("tradeoffs", []) if test else []
    return (_check_requested_recall(tradeoff) for tradeoff in tradeoffs if tradeoff["asked"])


def _check_requested_recall(tradeoff: ClassRow) -> Verdict:
    recall = tradeoff["asked"]
    goal = f"a recall of {100 * recall:g}% for {tradeoff['class']!r}"
    outcome = describe_operating_point(tradeoff | {"asked": None}, "test image")
    held_out = {"images": tradeoff["held_out_images"], "groups": tradeoff["held_out_groups"]}
    if not held_out["images"]:
        text = f"No threshold gives {goal}, because the model has no held-out scores of that class."
        return create_verdict("recall_not_promised", "bad", text, "Train a new run, with more images of the class.")
    if not tradeoff["enough"]:
        text = f"{format_sample_size(held_out, 'held-out image')} cannot promise {goal}. {outcome}"
        advice = "No number of images promises that none is missed. Ask for a recall below 1."
        if recall < 1:
            unit = " groups" if held_out["groups"] < held_out["images"] else ""
            advice = f"Label more of that class: it takes about {count_required_positives(recall):,}{unit} held out."
        return create_verdict("recall_not_promised", "warning", text, advice)
    if tradeoff["recall_interval"][1] < recall:
        advice = "Ask for a higher recall to leave a margin, and check that the test images are like the others."
        return create_verdict("recall_missed", "warning", f"The test images fall short of {goal}. {outcome}", advice)
    advice = "If those are too many false alarms, lower predict.recall. That needs no training."
    return create_verdict("recall", "good", f"The threshold is set for {goal}. {outcome}", advice)


def check_test_split(evidence: Evidence) -> Iterator[Verdict]:
    test = evidence.test
    format_metric = evidence.task.format_metric
    if not test:
        if not evidence.inflated_test:
            text = "There are no test images, so nothing has checked the model on images that had no part in making it."
            advice = "Score it on other images with `stagefit evaluate`."
            yield create_verdict("too_few_test_images", "warning", text, advice)
        return
    if evidence.is_test_imprecise:
        low, high = map(format_metric, test["interval"])
        text = (
            f"A test of {format_sample_size(test)} gives only a rough figure: it puts the "
            f"{get_metric_name(test)} anywhere from {low} to {high}."
        )
        unit = "groups" if get_group_count(test) < test["images"] else "images"
        advice = f"Label more {unit}, or raise data.test_fraction in a new run."
        yield create_verdict("too_few_test_images", "warning", text, advice)
    if untested_names := [repr(row["class"]) for row in test.get("per_class", []) if not row["images"]]:
        subject = "test image of an unseen group" if evidence.inflated_test else "test image"
        text = f"No {subject} has {format_list(untested_names)}."
        yield create_verdict("class_not_tested", "warning", text, "Label some, to check it.")
    if evidence.folds and evidence.is_test_worse_than_folds:
        text = (
            f"It does clearly worse on the {format_count(test['images'], 'test image')} "
            f"({format_metric(test['value'])}) than in cross-validation ({format_metric(evidence.folds['value'])}), "
            "so they differ from the images that it trained on."
        )
        yield create_verdict("test_differs", "warning", text, "Go by the test, and train on more images like it.")
