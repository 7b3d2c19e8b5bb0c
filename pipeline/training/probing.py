"""A ridge head on a run's frozen features, and what its out-of-fold predictions say about the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.analysis.label_issues import rank_label_issues
from pipeline.analysis.scoring import score_out_of_fold
from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.data.manifest import Sample
from pipeline.data.sampler import Sampler
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.models.artifact import ValidationResult
from pipeline.runs.checkpoint import Checkpoint
from pipeline.runs.state import Diagnosis, InheritedFit
from pipeline.tasks import Calibration, Task
from pipeline.tasks.scores import CurvePoint
from pipeline.training.cluster import get_worker_rank
from pipeline.training.folds import assign_folds
from pipeline.training.linear_probe import Hyperparameters, RidgeHead, compute_learning_curve, fit_head


class Probe(NamedTuple):
    head: RidgeHead
    samples: list[Sample]
    """The validation images, then the training images. Each array below has one row for each."""
    features: np.ndarray
    targets: np.ndarray
    group_ids: np.ndarray
    held_out: np.ndarray
    """The mask of the validation images."""
    out_of_fold: np.ndarray
    """Logits, each from a fit without the image's group."""
    inherited_fit: InheritedFit | None

    def calibrate(self, task: Task, logit_scale: float = 1.0) -> Calibration:
        """Fit a calibration to the out-of-fold logits, times `logit_scale`."""
        indices = assign_folds(self.targets, self.group_ids, task).tuning_indices
        logits = self.out_of_fold[indices] * logit_scale
        return task.objective.calibrate(logits, self.targets[indices], self.group_ids[indices])

    def validate(self, task: Task, stage_index: int, epoch: int) -> ValidationResult:
        """Score the head before its refit on the validation images, and calibrate it on the out-of-fold logits."""
        loss, accuracy = task.objective.compute_loss_and_accuracy(
            self.head.held_out_logits, self.targets[self.held_out]
        )
        return ValidationResult(
            stage=stage_index, epoch=epoch, val_loss=loss, val_accuracy=accuracy, calibration=self.calibrate(task)
        )

    def diagnose(self, task: Task, stage_index: int, epoch: int, is_fine_tuned: bool) -> Diagnosis:
        """Return the label issues, cross-validation scores and learning curve of the images that are scorable.

        Layers that were fine-tuned on these images would inflate any score, so then only labels are ranked.
        """
        indices = np.flatnonzero(assign_folds(self.targets, self.group_ids, task).is_scorable)
        diagnosis = Diagnosis(
            stage=stage_index,
            epoch=epoch,
            target_outliers=self._list_target_outliers(),
            hyperparameters=(self.head.kind, self.head.penalty),
        )
        if not len(indices):
            return diagnosis
        logits = self.out_of_fold[indices]
        calibration = self.calibrate(task)
        outputs = task.objective.compute_outputs(logits, calibration.temperature)
        label_issues = rank_label_issues(task, calibration, [self.samples[index] for index in indices], outputs)
        diagnosis = diagnosis.replace_fields(suspects=label_issues)
        if is_fine_tuned:
            return diagnosis
        return diagnosis.replace_fields(
            learning_curve=self.inherited_fit.learning_curve if self.inherited_fit else self._compute_curve(task),
            cross_validation=score_out_of_fold(task, logits, self.targets[indices], self.group_ids[indices]),
        )

    def _compute_curve(self, task: Task) -> list[CurvePoint]:
        is_outlier = self.head.is_outlier[: len(self.samples)]
        head = replace(self.head, out_of_fold_logits=self.out_of_fold, is_outlier=is_outlier)
        return compute_learning_curve(self.features, self.targets, task, self.group_ids, head)

    def _list_target_outliers(self) -> list[tuple[str, float]]:
        indices = np.flatnonzero(self.head.is_outlier[: len(self.samples)])
        indices = indices[np.argsort(-np.abs(self.targets[indices, 0]), kind="stable")]
        return [(self.samples[index].path, float(self.samples[index].label)) for index in indices]


def fit_probe(
    checkpoint: Checkpoint,
    extractor: FeatureExtractor,
    sampler: Sampler,
    views: Sequence[int],
    kinds: Sequence[str] = ("linear",),
    max_center_count: int | None = None,
    is_distributed: bool = True,
) -> Probe:
    """Fit a head on `views` of the training images. If `is_distributed`, every worker must call this."""
    features = np.concatenate(
        [
            _compute_features(extractor, sampler.val_samples, PLAIN_VIEW, is_distributed),
            *(_compute_features(extractor, sampler.train_samples, view, is_distributed) for view in views),
        ]
    )
    samples = sampler.val_samples + sampler.train_samples * len(views)
    group_ids = checkpoint.get_group_ids(samples)
    targets = sampler.encode_targets(samples)
    is_held_out = np.arange(len(samples)) < len(sampler.val_samples)
    task = sampler.task
    sample_weights = task.objective.compute_sample_weights(targets, checkpoint.state.config.loss.class_balanced)
    inherited_fit = checkpoint.state.inherited_fit
    hyperparameters = Hyperparameters(*inherited_fit.hyperparameters) if inherited_fit else None
    head = fit_head(
        features, targets, task, is_held_out, group_ids, kinds, sample_weights, max_center_count, hyperparameters
    )
    image_count = len(sampler.val_samples) + len(sampler.train_samples)
    return Probe(
        head=head,
        samples=samples[:image_count],
        features=features[:image_count],
        targets=targets[:image_count],
        group_ids=group_ids[:image_count],
        held_out=is_held_out[:image_count],
        out_of_fold=head.out_of_fold_logits[:image_count],
        inherited_fit=inherited_fit,
    )


def _compute_features(
    extractor: FeatureExtractor, samples: list[Sample], view: int, is_distributed: bool
) -> np.ndarray:
    worker_count, worker_index = get_worker_rank() if is_distributed else (1, 0)
    shard = slice(worker_index, None, worker_count)
    shard_features = extractor.compute_features(samples[shard], view, f"Features of {samples[0].split} images")
    if worker_count == 1:
        return shard_features
    from pipeline.training.gradient.distributed import get_distributed_context

    features = np.zeros((len(samples), extractor.width), np.float32)
    features[shard] = shard_features
    return get_distributed_context().all_reduce_sum(features)
