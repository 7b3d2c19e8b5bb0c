"""Text formatting shared by the pages and the terminal. `scores` is what `stagefit evaluate --json` prints."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data.readers.archive import is_archive
from pipeline.reporting.metrics import Verdict
from pipeline.tasks.intervals import compute_wilson_interval
from pipeline.tasks.scores import ClassRow, MetricSummary, Scores

_LEVEL_PREFIXES = {"bad": "Problem:", "warning": "Caution:", "good": "Good:", "neutral": "Note:"}
_INFORMATIONAL_VERDICT_KINDS = ("more_photos", "more_pixels", "stage_not_kept", "groups_inferred")
_TRAINING_VERDICT_KINDS = ("unfinished", "stage_not_kept", "still_improving", "overfitting")
_MIN_CALIBRATION_GROUPS = 50
_GOOD_CALIBRATION_ERROR = 0.03
_FAIR_CALIBRATION_ERROR = 0.06  # expected calibration errors
_MAX_RARE_CLASS_RATIO = 0.5  # of the mean class size


class DisplayVerdict(NamedTuple):
    level: str
    prefix: str
    text: str
    advice: str


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def format_number(value: float | None) -> str:
    """Return `value` to three significant digits."""
    return "-" if value is None else f"{float(f'{value:.3g}'):,.12g}"


def format_target_value(value: float, deviation: float) -> str:
    """Return a value of a numeric target, to about a hundredth of its standard `deviation`."""
    return f"{round(value, 2 - math.ceil(math.log10(deviation))) + 0.0:,.12g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_share(count: int, total: int, noun: str) -> str:
    """Return, for example, "3 of 12 images (25.0%)"."""
    text = f"{count:,} of {format_count(total, noun)}"
    return f"{text} ({count / total:.1%})" if total else text


def format_megabytes(byte_count: int) -> str:
    return f"{format_number(byte_count / 1e6)} MB"


def get_group_count(counts: Mapping[str, Any]) -> int:
    """`counts` is any scores or class row. Those stored by format 2 have `images` but no `groups`."""
    return counts.get("groups", counts["images"])


def format_sample_size(counts: Mapping[str, Any], noun: str = "image") -> str:
    """Return, for example, "120 images in 6 groups". The groups are omitted if each image is its own."""
    text = format_count(counts["images"], noun)
    if get_group_count(counts) < counts["images"]:
        text += f" in {format_count(get_group_count(counts), 'group')}"
    return text


def get_metric_name(scores: MetricSummary) -> str:
    return scores["metric"].replace("roc_auc", "ROC AUC").replace("_", " ").replace("roc auc", "ROC AUC")


def format_metric(value: float | None, scores: MetricSummary) -> str:
    """Format `value` in the units of the primary metric of `scores`."""
    return format_number(value) if scores["metric"] == "mean_absolute_error" else format_percent(value)


def format_interval(scores: MetricSummary) -> str:
    return "95% interval " + " to ".join(format_metric(bound, scores) for bound in scores["interval"])


def describe_top_confusion(scores: Scores) -> str:
    confusions = scores["confusions"]
    if not confusions:
        return f"It made no mistake on the {format_count(scores['images'], 'test image')}."
    top_pair = confusions[0]
    error_count = sum(pair["images"] for pair in confusions)
    is_tied = len(confusions) > 1 and confusions[1]["images"] == top_pair["images"]
    return (
        f"It got {format_share(error_count, scores['images'], 'test image')} wrong. "
        f"{'Among its commonest mistakes' if is_tied else 'Most often'}, it took "
        f"“{top_pair['label']}” for “{top_pair['predicted']}”: {top_pair['images']:,} of the {error_count:,}."
    )


def describe_rare_class(scores: MetricSummary) -> str | None:
    """Return a sentence on the rare class with the lowest recall, whose misses the primary metric can hide."""
    rows = [row for row in scores.get("per_class", []) if row["images"]]
    if not rows:
        return None
    max_rare_count = _MAX_RARE_CLASS_RATIO * sum(row["images"] for row in rows) / len(rows)
    rare_rows = [row for row in rows if row["found"] < row["images"] <= max_rare_count]
    if not rare_rows:
        return None
    row = min(rare_rows, key=lambda row: (row["found"] / row["images"], -row["images"]))
    miss_count = row["images"] - row["found"]
    return (
        f"Of the rare class “{row['class']}” it misses {miss_count:,} of {format_sample_size(row)} "
        f"({miss_count / row['images']:.0%})."
    )


def describe_calibration(scores: Scores) -> str:
    """Return sentences on whether the model's confidence matches its accuracy."""
    image_count = scores["images"]
    group_count = get_group_count(scores)
    error = scores["calibration"]["after"]["error"]
    bins = scores["calibration"]["after"]["bins"]
    mean_confidence = sum(row["images"] * row["confidence"] for row in bins) / image_count
    accuracy = sum(row["images"] * row["accuracy"] for row in bins) / image_count
    # A calibrated model shows about this error too, because each bin holds a finite sample.
    bin_variances = (row["images"] * row["confidence"] * abs(1 - row["confidence"]) for row in bins)
    sampling_error = sum(math.sqrt(2 / math.pi * variance) for variance in bin_variances)
    sampling_error /= math.sqrt(image_count * group_count)
    sample_text = format_sample_size(scores, "test image")
    if group_count < _MIN_CALIBRATION_GROUPS:
        answer = f"It takes more than {sample_text} to tell."
    elif error <= _GOOD_CALIBRATION_ERROR:
        answer = "Yes."
    elif error <= 1.5 * sampling_error:
        answer = f"Yes, as far as {sample_text} can show."
    elif error <= _FAIR_CALIBRATION_ERROR:
        answer = "Roughly."
    elif abs(mean_confidence - accuracy) < error / 2:
        answer = "No, it is too sure of some answers and too modest about others."
    elif mean_confidence > accuracy:
        answer = "No, it is too sure of itself."
    else:
        answer = "It is too modest."
    return f"{answer} On average it was {mean_confidence:.0%} sure, and it was right {accuracy:.0%} of the time."


def describe_operating_point(tradeoff: ClassRow, noun: str = "image") -> str:
    """`tradeoff` is one of the scores' `tradeoffs`."""
    subject = f"Asked for {100 * tradeoff['asked']:g}% recall, it" if tradeoff["asked"] else "It"
    recall_text = f" ({tradeoff['found'] / tradeoff['images']:.1%})" if tradeoff["images"] else ""
    rate_text = f" ({tradeoff['false_alarms'] / tradeoff['others']:.1%})" if tradeoff["others"] else ""
    text = (
        f"{subject} finds {tradeoff['found']:,} of {format_count(tradeoff['images'], noun)} of "
        f"“{tradeoff['class']}”{recall_text} and misses {tradeoff['missed']:,}, with "
        f"{format_count(tradeoff['false_alarms'], 'false alarm')} among {tradeoff['others']:,} others{rate_text}."
    )
    if tradeoff["asked"] and not tradeoff["enough"]:
        held_out_count = tradeoff["held_out_images"]
        held_out = {"images": held_out_count, "groups": tradeoff.get("held_out_groups", held_out_count)}
        sample_text = format_sample_size(held_out, "held-out example")
        text += f" Its threshold rests on {sample_text}, too few to promise that recall."
    return text


def list_tradeoff_rows(tradeoff: ClassRow) -> list[dict[str, Any]]:
    """Return the rows of `tradeoff` by rising recall, always with one for the operating point in use."""
    rows = tradeoff["rows"]
    if any(row["chosen"] for row in rows):
        return rows
    current_row = {key: tradeoff[key] for key in ("threshold", "found", "missed", "false_alarms")}
    current_row |= {"recall": None, "chosen": True}
    return sorted([*rows, current_row], key=lambda row: (row["found"], row["false_alarms"]))


def format_lower_bound(row: Mapping[str, Any]) -> str:
    """`row` is one of the scores' `thresholds`. Those stored by format 2 have no `interval`."""
    correct_count = row["answered_images"] - row["mistakes"]
    lower_bound, _ = row.get("interval") or compute_wilson_interval(correct_count, row["answered_images"])
    return format_percent(lower_bound)


def format_verdicts(verdicts: Sequence[Verdict]) -> list[DisplayVerdict]:
    """Return `verdicts` with their prefixes. One that finds no fault but is no praise gets the level "neutral"."""
    display_verdicts = []
    for verdict in verdicts:
        is_informational = verdict["level"] == "good" and verdict["kind"] in _INFORMATIONAL_VERDICT_KINDS
        level = "neutral" if is_informational else verdict["level"]
        display_verdicts.append(DisplayVerdict(level, _LEVEL_PREFIXES[level], verdict["text"], verdict["advice"]))
    return display_verdicts


def summarize_training(verdicts: Sequence[Verdict]) -> str:
    """Return the answer to "Did training go well?"."""
    problems = [verdict for verdict in verdicts if verdict["level"] != "good"]
    fault_texts = [verdict["text"] for verdict in problems if verdict["kind"] in _TRAINING_VERDICT_KINDS]
    baseline_levels = [verdict["level"] for verdict in problems if verdict["kind"] == "no_better_than_trivial"]
    if "bad" in baseline_levels:
        return " ".join(["No. It has not shown that it learned anything of use.", *fault_texts])
    if fault_texts:
        return " ".join(["Not entirely.", *fault_texts])
    if baseline_levels:
        return "No check found a fault in it, but the model has not clearly beaten the trivial answer."
    return "Yes, no check found a fault in it."


def summarize_learning_curve(verdicts: Sequence[Verdict]) -> str:
    default_text = "That cannot be told until the model does better than the trivial answer."
    return next((verdict["text"] for verdict in verdicts if verdict["kind"] == "more_photos"), default_text)


def sort_weakest_first(class_rows: Sequence[ClassRow], key: str) -> list[ClassRow]:
    """Sort by ascending `key`. Classes without a test image, whose value is None, come last."""
    return sorted(class_rows, key=lambda row: math.inf if row[key] is None else row[key])


def sum_class_counts(counts_by_class: Mapping[str, Mapping[str, int]]) -> list[tuple[str, int]]:
    return [(name, sum(split_counts.values())) for name, split_counts in counts_by_class.items()]


def get_display_root(source: Path) -> Path:
    """Return the path that image paths are relative to. For an archive it is the archive, not its unpacked copy."""
    return source.parent if source.is_file() and not is_archive(source) else source
