"""The last step of every training command: evaluating the best model and writing the result files."""

import json
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from pipeline import __version__
from pipeline.analysis.label_issues import LabelIssue, format_label_issues_csv, rank_label_issues
from pipeline.analysis.map_scoring import score_maps
from pipeline.analysis.scoring import compare_with_previous, compute_outputs, score_unseen_groups
from pipeline.common.atomic import write_atomic
from pipeline.common.errors import UserError, format_command
from pipeline.data.manifest import Sample
from pipeline.data.readers.layouts import get_data_root, read_manifest
from pipeline.inference.predictor import Predictor
from pipeline.models.hdf5 import FORMAT_VERSION
from pipeline.reporting.diagnostics import collect_evidence, diagnose_run
from pipeline.reporting.label_issues import LABEL_ISSUES_FILE
from pipeline.reporting.metrics import LabelErrorCounts, RunMetrics, Verdict
from pipeline.reporting.predictions import format_predictions_csv
from pipeline.reporting.report import write_report
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.directory import RunDirectory
from pipeline.runs.state import Diagnosis, RunState
from pipeline.tasks.scores import CrossValidationScores, CurvePoint, Scores

_METRICS_FILE = "metrics.json"
_RECORDED_PACKAGES = ("tensorflow", "keras", "ai-edge-litert", "numpy", "pillow")
_TOP_LEVEL_TEST_KEYS = (
    *("accuracy", "mean_class_accuracy", "top5_accuracy"),
    *("roc_auc", "mean_average_precision", "mean_absolute_error"),
)


def evaluate_and_report(run_directory: RunDirectory, checkpoint: Checkpoint) -> RunMetrics:
    """Write report.html, after rewriting metrics.json, predictions.csv and suspects.csv if they are stale."""
    if not run_directory.has_current_metrics(checkpoint.state):
        _write_evaluation_files(run_directory, checkpoint)
    metrics = json.loads((run_directory.path / _METRICS_FILE).read_bytes())
    write_report(run_directory, checkpoint, metrics)
    return metrics


def rewrite_report(run_path: Path) -> Path:
    """Regenerate a run's derived files from its checkpoint, and return the path of the report."""
    run_directory = RunDirectory(run_path)
    run_directory.read_trained_checkpoint()  # reject a directory that is not a trained run before locking it
    with run_directory.lock():
        checkpoint = run_directory.read_trained_checkpoint(with_weights=True)
        source = str(run_directory.get_data_source() or checkpoint.state.source)
        checkpoint = replace(checkpoint, state=checkpoint.state.replace_fields(source=source))
        run_directory.sync_artifacts(checkpoint)
        evaluate_and_report(run_directory, checkpoint)
    return run_path / "report.html"


def _write_evaluation_files(run_directory: RunDirectory, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    source = Path(state.source)
    if not source.exists():
        raise UserError(
            f"The test images must be scored, but the run's data is no longer at {source}. "
            f"Restore it, or append its new path to: {format_command('train', '--run', run_directory.path)}"
        )
    root = get_data_root(source)
    test_samples = [sample for sample in checkpoint.samples if sample.split == "test"]
    grouped_samples = list(zip(checkpoint.samples, checkpoint.group_ids))
    group_ids = [group_id for sample, group_id in grouped_samples if sample.split == "test"]
    learned_group_ids = {group_id for sample, group_id in grouped_samples if sample.split in ("train", "val")}
    predictor = Predictor(run_directory.best_path)
    outputs = compute_outputs(predictor, root, test_samples)
    diagnosis = state.diagnosis or Diagnosis(stage=0, epoch=0)
    label_issues = list(diagnosis.suspects)
    test_scores = unseen_scores = None
    if test_samples:
        test_scores, unseen_scores = score_unseen_groups(predictor, test_samples, outputs, group_ids, learned_group_ids)
        label_issues += rank_label_issues(state.task, predictor.calibration, test_samples, outputs)
    comparison = _compare_with_previous_run(run_directory, state, predictor, root, test_samples, group_ids)
    metrics = _collect_metrics(checkpoint, diagnosis, predictor, test_scores, unseen_scores, comparison)
    metrics["maps"] = score_maps(predictor, root, test_samples, _read_mask_paths(source, predictor))
    metrics["label_errors"] = _count_label_errors(label_issues, metrics["verdicts"])

    write_atomic(run_directory.path / LABEL_ISSUES_FILE, format_label_issues_csv(label_issues, state.task.to_cell))
    predictions_csv = format_predictions_csv(predictor.task, test_samples, outputs, predictor.thresholds)
    write_atomic(run_directory.path / "predictions.csv", predictions_csv)
    write_atomic(run_directory.path / _METRICS_FILE, json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")
    run_directory.mark_metrics_current(state)


def _read_mask_paths(source: Path, predictor: Predictor) -> dict[str, str]:
    """The run does not record masks, so they may be added after training."""
    if predictor.has_maps:
        with suppress(UserError):  # the labels may have changed since
            return read_manifest(source, predictor.config.data, predictor.task.name, strict=False).mask_paths
    return {}


def _collect_metrics(
    checkpoint: Checkpoint,
    diagnosis: Diagnosis,
    predictor: Predictor,
    test_scores: Scores | None,
    unseen_scores: Scores | None,
    comparison: dict[str, Any] | None,
) -> RunMetrics:
    state = checkpoint.state
    best = state.best
    assert best is not None
    cross_validation = None
    if (diagnosis.stage, diagnosis.epoch) == best.position:
        cross_validation = cast(CrossValidationScores | None, diagnosis.cross_validation)
    learning_curve = cast(list[CurvePoint] | None, diagnosis.learning_curve)
    label_changes = checkpoint.audit_report.get("corrected", ())
    group_summary = checkpoint.audit_report.get("groups")
    evidence = collect_evidence(state, test_scores, cross_validation, unseen_scores)
    metrics = {
        "format": FORMAT_VERSION,
        "commit": state.commit,
        "task": state.task.name,
        "headline": evidence.create_headline(),
        "verdicts": diagnose_run(state, evidence, learning_curve, label_changes, group_summary),
        "groups": {"count": len(set(checkpoint.group_ids)), "source": _get_group_source(checkpoint)},
        **{f"test_{key}": test_scores.get(key) if test_scores else None for key in _TOP_LEVEL_TEST_KEYS},
        "val_accuracy": best.val_accuracy,
        "val_loss": best.val_loss,
        "best_stage": best.stage,
        "best_epoch": best.epoch,
        "cross_validation": cross_validation,
        "learning_curve": learning_curve,
        "previous": comparison,
        "choices": state.get_choices(),
        "temperature": predictor.temperature,
        "parameters": sum(array.size for arrays in predictor.weights.values() for array in arrays),
        "model_bytes": predictor.path.stat().st_size,
        "classes": state.classes,
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in _RECORDED_PACKAGES},
            "stagefit": __version__,
        },
        "test": test_scores,
        "test_unseen_groups": unseen_scores,
    }
    return cast(RunMetrics, metrics)


def _get_group_source(checkpoint: Checkpoint) -> str:
    if group_summary := checkpoint.audit_report.get("groups"):
        return group_summary["source"]
    return "declared" if any(sample.group for sample in checkpoint.samples) else "none"


def _count_label_errors(issues: list[LabelIssue], verdicts: list[Verdict]) -> LabelErrorCounts | None:
    """Return None for a model that has not beaten the trivial answer, whose disagreement is no evidence."""
    flags = [issue.is_likely_wrong for issue in issues if issue.is_likely_wrong is not None]
    if not flags or any(verdict["kind"] == "no_better_than_trivial" for verdict in verdicts):
        return None
    return LabelErrorCounts(likely=sum(flags), checked=len(flags))


def _compare_with_previous_run(
    run_directory: RunDirectory,
    state: RunState,
    predictor: Predictor,
    root: Path,
    test_samples: list[Sample],
    group_ids: list[int],
) -> dict[str, Any] | None:
    """Load the previous run's model, because stage0.hdf5 already has the outputs of the new classes."""
    if state.previous:
        with suppress(UserError):  # the previous run may have been deleted
            previous = Predictor(run_directory.resolve_reference(state.previous))
            return compare_with_previous(previous, predictor, root, test_samples, group_ids)
    return None
