"""The result of an export, and its text for the terminal."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.tasks import Task


@dataclass(frozen=True)
class Agreement:
    """How closely an export's outputs match the checkpoint's. Differences are each image's largest absolute one."""

    image_count: int
    same_answer_count: int | None
    """None if no answer holds a label, as in regression."""
    mean_difference: float
    max_difference: float


@dataclass(frozen=True)
class ExportResult:
    path: Path
    metadata_path: Path
    size_bytes: int
    input_shape: tuple[int | None, ...]
    """(batch, height, width, 3), where a batch of None may have any size."""
    full_int8: bool
    decision_rule: str
    seconds_per_image: float
    batch_size: int
    """The batch size at which `seconds_per_image` was measured."""
    image_source: str
    """A description of the images that the export was verified on."""
    agreement: Agreement
    extra_differences: dict[str, float]
    """The largest difference from the checkpoint in each output after the first, by name."""
    task: Task
    export_score: float | None
    """The task's `answers_metric_name` on the verification images. None if they have no labels."""
    checkpoint_score: float | None
    disclosures: list[str]
    """A sentence for each record of single images that the export holds."""


def format_agreement(agreement: Agreement) -> str:
    text = f"outputs differ by {agreement.mean_difference:.2g} on average and {agreement.max_difference:.2g} at most"
    if agreement.same_answer_count is None:
        return text
    return f"the same answer for {agreement.same_answer_count:,} of {agreement.image_count:,}; {text}"


def format_export_result(result: ExportResult) -> str:
    shape = ", ".join("any" if length is None else str(length) for length in result.input_shape)
    input_type = "uint8" if result.full_int8 else "float32"
    scaling = "Divide the uint8 outputs by 256. " if result.full_int8 else ""
    lines = [
        f"Wrote {result.path} ({result.size_bytes / 1e6:.1f} MB), "
        f"with how to prepare images and read its outputs in {result.metadata_path}",
        f"Input: {input_type} RGB, 0 to 255, shape ({shape}). {scaling}{result.decision_rule}",
        f"Latency: {result.seconds_per_image * 1000:.1f} ms per image on this machine, "
        f"at batch size {result.batch_size}.",
        f"Agreement on {result.image_source}: {format_agreement(result.agreement)}.",
    ]
    for name, difference in result.extra_differences.items():
        lines.append(f"Its further output {name!r} differs by {difference:.2g} at most.")
    if "familiar" not in result.extra_differences:
        lines.append("Unlike stagefit predict, it cannot tell that an image is unfamiliar.")
    if result.export_score is not None and result.checkpoint_score is not None:
        task = result.task
        lines.append(
            f"Its {task.answers_metric_name} on those {result.agreement.image_count:,} is "
            f"{task.format_metric(result.export_score)}, "
            f"and the checkpoint's {task.format_metric(result.checkpoint_score)}."
        )
    lines += result.disclosures or ["It holds no path, note or record of single images."]
    return "\n".join(lines)
