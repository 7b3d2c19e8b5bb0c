"""The data of `task: anomaly`: one normal class to train on, and anomalies that only validate and test."""

from pipeline.common.errors import Setting, UserError, format_list, suggest_closest
from pipeline.config import DataConfig
from pipeline.data.manifest import Manifest, Sample
from pipeline.tasks.anomaly import ANOMALY_CLASS, find_normal_class

_MIN_NORMAL_IMAGES = 2  # one to leave out, and one to compare it with


def merge_anomaly_labels(manifest: Manifest, config: DataConfig, strict: bool) -> None:
    """Record the normal class in `manifest.choices`, and give every other label the name `ANOMALY_CLASS`."""
    labels = sorted({sample.label for sample in manifest.samples})
    if not labels:
        return
    normal_class = config.normal_class or manifest.choices.get("data.normal_class") or _infer_normal_class(manifest)
    if normal_class is None or normal_class == ANOMALY_CLASS:
        example = next((label for label in labels if label != ANOMALY_CLASS), "good")
        raise UserError(
            t"The task is anomaly, but it is not clear which of {format_list(map(repr, labels), 8)} is the normal "
            t"class. Name it, as in {Setting('data.normal_class', example)}."
        )
    if strict and normal_class not in labels:
        raise UserError(
            f"data.normal_class is {normal_class!r}, but the data has no such class. "
            f"{suggest_closest(normal_class, labels)}"
        )
    manifest.choices["data.normal_class"] = normal_class
    manifest.samples = [
        sample if sample.label == normal_class else sample._replace(label=ANOMALY_CLASS) for sample in manifest.samples
    ]
    if merged_labels := [label for label in labels if label not in (normal_class, ANOMALY_CLASS)]:
        manifest.notes.append(
            f"Images of {format_list(map(repr, merged_labels), 5)} count as {ANOMALY_CLASS!r}, "
            "and only validate and test."
        )


def _infer_normal_class(manifest: Manifest) -> str | None:
    train_labels = {sample.label for sample in manifest.samples if sample.split in ("", "train")} - {ANOMALY_CLASS}
    return train_labels.pop() if len(train_labels) == 1 else find_normal_class(train_labels)


def hold_out_anomalies(samples: list[Sample]) -> list[Sample]:
    """Move the anomalies of the training split to the validation split."""
    return [
        sample._replace(split="val") if (sample.label, sample.split) == (ANOMALY_CLASS, "train") else sample
        for sample in samples
    ]


def check_normal_images(samples: list[Sample]) -> None:
    count = sum(sample.label != ANOMALY_CLASS and sample.split != "test" for sample in samples)
    if count < _MIN_NORMAL_IMAGES:
        raise UserError(
            f"The task is anomaly, which needs {_MIN_NORMAL_IMAGES} or more normal images besides the test images, "
            f"but the data has {count}. Add normal images."
        )
