"""The labelled images of a run as pooled embeddings and patch features, from one frozen pass in float."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.analysis.label_issues import rank_label_issues
from pipeline.analysis.scoring import score_out_of_fold
from pipeline.common.logging import track_progress
from pipeline.common.parallel import CPU_COUNT, split_into_batches
from pipeline.data.image_loader import PLAIN_VIEW
from pipeline.graph.architecture import get_embedding_layers, get_output_shapes, parse_architecture
from pipeline.inference.feature_store import FeatureExtractor
from pipeline.models import layer_names
from pipeline.models.artifact import ValidationResult
from pipeline.runs.state import Diagnosis
from pipeline.training.context import StageContext

_MAX_MEMORY_BYTES = 2**30  # further rows are read from the cache each time


class PatchDataset:
    """The training and validation images. Creating it runs the frozen layers on every one."""

    def __init__(self, context: StageContext) -> None:
        checkpoint = context.checkpoint
        self._context = context
        self._task = checkpoint.state.task
        self.samples = [sample for sample in checkpoint.samples if sample.split != "test"]
        self.samples.sort(key=lambda sample: sample.digest)
        self.group_ids = checkpoint.get_group_ids(self.samples)
        self.targets = self._task.encode_targets([sample.label for sample in self.samples])
        self.is_val = np.array([sample.split == "val" for sample in self.samples])

        layers = parse_architecture(checkpoint.architecture, {})
        self._patch_shape = get_output_shapes(layers)[layer_names.PATCH_FEATURES]
        boundary = [*get_embedding_layers(layers), layer_names.PATCH_FEATURES]
        weights = checkpoint.get_weights_at(checkpoint.state.best)
        loader = context.image_loader
        batch_size = checkpoint.state.config.batch_size
        self._extractor = FeatureExtractor(
            checkpoint.architecture, weights, loader, loader.cache, [boundary], max_gpu_batch_size=batch_size
        )
        self._embedding_width = self._extractor.width - math.prod(self._patch_shape)
        self.embeddings = np.empty((len(self.samples), self._embedding_width), np.float32)
        self._rows: dict[int, np.ndarray] = {}
        with track_progress("Patch features", len(self.samples)) as advance:
            for index, row in enumerate(self._read_rows(range(len(self.samples)))):
                self.embeddings[index] = row[: self._embedding_width]
                if index * row.nbytes < _MAX_MEMORY_BYTES:
                    self._rows[index] = row
                advance(1)

    def _read_rows(self, indices: Sequence[int] | np.ndarray) -> Iterator[np.ndarray]:
        for batch in split_into_batches(indices, 16 * CPU_COUNT):
            missing = [(self.samples[index], PLAIN_VIEW) for index in batch if index not in self._rows]
            new_rows = iter(self._extractor.compute_rows(missing) if missing else [])
            yield from [self._rows[index] if index in self._rows else next(new_rows) for index in batch]

    def read_patches(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield float32 (patches, channels) for each index into `samples`."""
        for row in self._read_rows(indices):
            yield row[self._embedding_width :].reshape(self._patch_shape).astype(np.float32)

    def validate(self, logits: np.ndarray) -> ValidationResult:
        """Score the validation images' rows of out-of-fold `logits`, and calibrate on all rows."""
        objective = self._task.objective
        rows = self.is_val if self.is_val.any() else slice(None)
        loss, accuracy = objective.compute_loss_and_accuracy(logits[rows], self.targets[rows])
        calibration = objective.calibrate(logits, self.targets, self.group_ids)
        return ValidationResult(
            stage=self._context.stage_index, epoch=1, val_loss=loss, val_accuracy=accuracy, calibration=calibration
        )

    def diagnose(self, logits: np.ndarray, result: ValidationResult, has_estimate: bool = True) -> Diagnosis:
        """Rank the labels by out-of-fold `logits` and, if `has_estimate` and the backbone is untuned, score them."""
        outputs = self._task.objective.compute_outputs(logits, result.calibration.temperature)
        label_issues = rank_label_issues(self._task, result.calibration, self.samples, outputs)
        diagnosis = Diagnosis(stage=result.stage, epoch=1, suspects=label_issues)
        if not has_estimate or self._context.checkpoint.state.started_fine_tuned:
            return diagnosis
        scores = score_out_of_fold(self._task, logits, self.targets, self.group_ids)
        return diagnosis.replace_fields(cross_validation=scores)
