"""The model file: a Keras model together with stagefit's metadata. docs/formats.md describes its members."""

import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np
from pydantic import BaseModel, ConfigDict

from pipeline.common.atomic import write_atomic
from pipeline.config import ResolvedConfig
from pipeline.data.provenance import SplitProvenance
from pipeline.models.architecture_json import set_output_scale
from pipeline.models.hdf5 import (
    STAGEFIT_GROUP,
    GroupWriter,
    Weights,
    get_member,
    open_hdf5,
    read_text_member,
    read_weights_group,
    serialize_hdf5,
    write_text_member,
    write_weights_group,
)
from pipeline.models.migrations import is_format_1, migrate_metadata, migrate_provenance
from pipeline.tasks import AnyTask, Calibration

_ATTACHMENT_NAME = "stagefit.hdf5"
_MAX_ATTACHMENT_BYTES = 2**30


class ValidationResult(BaseModel):
    """The epoch that a model is from, and its validation scores. Epoch 0 is the probe that initializes a stage."""

    model_config = ConfigDict(frozen=True)

    stage: int
    epoch: int
    val_loss: float
    val_accuracy: float
    calibration: Calibration = Calibration()
    standard_error: float = 0
    """Of the monitored measure."""

    @property
    def position(self) -> tuple[int, int]:
        return self.stage, self.epoch


class ModelMetadata(BaseModel):
    """The JSON record in every model file. Its field names are stored keys."""

    model_config = ConfigDict(frozen=True)

    config: ResolvedConfig
    task: AnyTask
    score: ValidationResult | None
    tuned: bool = False
    """Whether backbone layers have been trained on the images of the provenance."""

    @property
    def calibration(self) -> Calibration:
        return self.score.calibration if self.score else Calibration()

    @property
    def temperature(self) -> float:
        return self.calibration.temperature if self.config.predict.calibrate else 1.0


@dataclass(frozen=True)
class ModelArtifact:
    """The contents of a model file."""

    metadata: ModelMetadata
    architecture: str
    weights: Weights
    provenance: SplitProvenance
    """The images in the splits that the run assigned. See `seen_images`."""
    ood_statistics: dict[str, np.ndarray] = field(default_factory=dict)
    """The statistics for out-of-distribution detection. Empty if there are none."""
    weights_before_refit: Weights = field(default_factory=dict)
    """The head's weights before it was refitted with the validation images. Empty without a refit."""

    @property
    def seen_images(self) -> SplitProvenance:
        """The provenance of `weights`: after a refit, the validation images count as training images."""
        return self.provenance.merge_val_into_train() if self.weights_before_refit else self.provenance

    def without_refit(self) -> ModelArtifact:
        """Return a copy with the weights for which the validation images are still held out."""
        return replace(self, weights=self.weights | self.weights_before_refit, weights_before_refit={})

    def write(self, path: Path, write_extra_members: GroupWriter | None = None) -> None:
        """Replace `path` atomically. `write_extra_members` may add members to stagefit's group."""
        write_atomic(path, self._serialize(self.weights, write_extra_members))

    def attach_to_export(self, export_path: Path) -> None:
        """Add all but the weights to a `.keras` file, so that a run can start from it."""
        with zipfile.ZipFile(export_path, "a") as archive:
            archive.writestr(_ATTACHMENT_NAME, bytes(self._serialize({})))

    def _serialize(self, weights: Weights, write_extra_members: GroupWriter | None = None) -> memoryview:
        def write_stagefit_group(group: h5py.Group) -> None:
            write_text_member(group, "card", self.metadata.model_dump_json())
            group.create_group("exposure").update(self.provenance.to_arrays())
            group.create_group("extras").update(self.ood_statistics)
            write_weights_group(group.create_group("before_refit"), self.weights_before_refit)
            if write_extra_members:
                write_extra_members(group)

        scale, offset = self.metadata.task.objective.get_output_scale_and_offset(self.metadata.temperature)
        return serialize_hdf5(set_output_scale(self.architecture, scale, offset), weights, write_stagefit_group)


def read_model_artifact(path: Path, with_weights: bool = True) -> ModelArtifact:
    """Read a model file that stagefit wrote. The weights of a `.keras` export are omitted.

    The file is opened once, so a run may replace it concurrently.
    """
    with open_hdf5(_read_attachment(path) or path, path) as file:
        return parse_model_artifact(file, with_weights)


def parse_model_artifact(file: h5py.File, with_weights: bool) -> ModelArtifact:
    group = get_member(file, STAGEFIT_GROUP)
    metadata = _parse_metadata(group)
    architecture = file.attrs["model_config"]
    weights = read_weights_group(get_member(file, "model_weights")) if with_weights else {}
    if is_format_1(group):
        return ModelArtifact(metadata, architecture, weights, migrate_provenance(group))
    return ModelArtifact(
        metadata,
        architecture,
        weights,
        provenance=SplitProvenance.from_arrays(read_array_group(group, "exposure")),
        ood_statistics=read_array_group(group, "extras"),
        weights_before_refit=read_weights_group(get_member(group, "before_refit")),
    )


def read_model_metadata(path: Path) -> ModelMetadata | None:
    """Return the metadata of a model file, or None for a Keras file that stagefit did not write."""
    attachment = _read_attachment(path)
    if is_keras_export(path) and path.is_file() and attachment is None:
        return None
    with open_hdf5(attachment or path, path) as file:
        return _parse_metadata(get_member(file, STAGEFIT_GROUP)) if STAGEFIT_GROUP in file else None


def read_array_group(parent: h5py.Group, name: str) -> dict[str, np.ndarray]:
    return {key: get_member(parent, f"{name}/{key}")[()] for key in get_member(parent, name)}


def is_keras_export(path: Path) -> bool:
    return path.suffix.lower() == ".keras"


def _parse_metadata(group: h5py.Group) -> ModelMetadata:
    record = json.loads(read_text_member(group, "card"))
    return ModelMetadata.model_validate(migrate_metadata(record) if is_format_1(group) else record)


def _read_attachment(path: Path) -> io.BytesIO | None:
    """Return what `attach_to_export` added to a `.keras` file, or None."""
    if is_keras_export(path):
        with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return io.BytesIO(archive.open(_ATTACHMENT_NAME).read(_MAX_ATTACHMENT_BYTES))
    return None
