"""`last.hdf5`: a model file that also holds everything needed to resume."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from pipeline.common.errors import Argument, UserError
from pipeline.data.audit import AuditReport
from pipeline.data.corrections import relocate_path
from pipeline.data.manifest import Sample
from pipeline.data.provenance import SplitProvenance
from pipeline.models.artifact import (
    ModelArtifact,
    ModelMetadata,
    ValidationResult,
    parse_model_artifact,
    read_array_group,
)
from pipeline.models.hdf5 import (
    STAGEFIT_GROUP,
    Weights,
    get_member,
    open_hdf5,
    read_text_member,
    read_weights_group,
    write_text_member,
    write_weights_group,
)
from pipeline.models.migrations import is_format_1
from pipeline.runs.migrations import migrate_group_ids, migrate_run_state
from pipeline.runs.state import RunState


@dataclass(frozen=True)
class Checkpoint:
    state: RunState
    samples: list[Sample]
    group_ids: list[int]
    """For each sample, an id that it shares with the samples that every split and fold must keep it with."""
    audit_report: AuditReport
    provenance: SplitProvenance
    """The run's images, and those that its initial weights had seen."""
    architecture: str
    weights: Weights
    optimizer_state: list[np.ndarray] = field(default_factory=list)
    stage_best_weights: Weights = field(default_factory=dict)
    stage_start_weights: Weights = field(default_factory=dict)
    """This and `stage_best_weights` hold only the layers that the active stage trains."""
    refit_weights: Weights = field(default_factory=dict)
    """The head at `state.refit_position`, fitted again with the validation images."""
    ood_statistics: dict[str, np.ndarray] = field(default_factory=dict)
    """Those of the model at `state.ood_position`."""

    def get_group_ids(self, samples: list[Sample]) -> np.ndarray:
        """Return the group ids of some of the run's samples, (samples,)."""
        group_id_by_sample = dict(zip(self.samples, self.group_ids))
        return np.array([group_id_by_sample[sample] for sample in samples], np.int64)

    def relocate_data(self, source: Path) -> Checkpoint:
        """Return the checkpoint with its data at `source`, and with the added images that have moved along with it."""
        old_source = Path(self.state.source)
        if source == old_source:
            return self
        samples = [sample._replace(path=relocate_path(sample.path, old_source, source)) for sample in self.samples]
        return replace(self, state=self.state.replace_fields(source=str(source)), samples=samples)

    def get_weights_at(self, result: ValidationResult | None) -> Weights:
        """Return the weights of `result`: the active stage's best, or the run's best, which that stage started from."""
        is_of_active_stage = result is not None and result.stage == self.state.active_stage
        return self.weights | (self.stage_best_weights if is_of_active_stage else self.stage_start_weights)

    def get_model_artifact(self, result: ValidationResult | None) -> ModelArtifact:
        """Return the model to predict with, as of `result`."""
        state = self.state
        weights = self.get_weights_at(result)
        refit_weights = self.refit_weights if result and result.position == state.refit_position else {}
        ood_statistics = self.ood_statistics if result and result.position == state.ood_position else {}
        metadata = ModelMetadata(
            config=state.resolve_config(), task=state.task, score=result, tuned=state.is_fine_tuned_at(result)
        )
        weights_before_refit = {name: weights[name] for name in refit_weights}
        return ModelArtifact(
            metadata, self.architecture, weights | refit_weights, self.provenance, ood_statistics, weights_before_refit
        )

    def write(self, path: Path) -> None:
        """Replace the file at `path` atomically."""
        metadata = ModelMetadata(config=self.state.resolve_config(), task=self.state.task, score=None, tuned=True)
        artifact = ModelArtifact(metadata, self.architecture, self.weights, self.provenance)
        artifact.write(path, self._write_training_members)

    def _write_training_members(self, group: h5py.Group) -> None:
        write_text_member(group, "state", self.state.model_dump_json())
        write_text_member(group, "samples", json.dumps(self.samples))
        write_text_member(group, "units", json.dumps(self.group_ids))
        write_text_member(group, "findings", json.dumps(self.audit_report))
        group.create_group("best_extras").update(self.ood_statistics)
        best = self.state.best
        is_best_from_earlier_stage = best is not None and best.stage != self.state.active_stage
        weights_by_member = {
            "slots": {"all": self.optimizer_state},
            "best": self.stage_best_weights,
            "start": self.stage_start_weights if is_best_from_earlier_stage else {},
            "refit": self.refit_weights,
        }
        for name, weights in weights_by_member.items():
            write_weights_group(group.create_group(name), weights)


def read_checkpoint(path: Path, with_weights: bool = True) -> Checkpoint:
    """Read a `last.hdf5` of any format. Unless `with_weights`, every weights field is left empty."""
    with open_hdf5(path) as file:
        if f"{STAGEFIT_GROUP}/state" not in file:
            raise UserError(
                t"{path} holds a model but no training state: expected a last.hdf5. "
                t"To start a new run from this file, pass {Argument('weights', path)}."
            )
        group = get_member(file, STAGEFIT_GROUP)
        artifact = parse_model_artifact(file, with_weights)

        def read_json(name: str) -> Any:
            return json.loads(read_text_member(group, name))

        def read_weights(name: str) -> Weights:
            return read_weights_group(get_member(group, name)) if with_weights else {}

        samples = [Sample(*fields) for fields in read_json("samples")]
        audit_report = read_json("findings")
        is_legacy = is_format_1(group)
        return Checkpoint(
            state=RunState.model_validate(migrate_run_state(read_json("state")) if is_legacy else read_json("state")),
            samples=samples,
            group_ids=migrate_group_ids(samples, audit_report) if is_legacy else read_json("units"),
            audit_report=audit_report,
            provenance=artifact.provenance,
            architecture=artifact.architecture,
            weights=artifact.weights,
            optimizer_state=read_weights("slots").get("all", []),
            stage_best_weights=read_weights("best"),
            stage_start_weights=read_weights("start"),
            refit_weights={} if is_legacy else read_weights("refit"),
            ood_statistics={} if is_legacy else read_array_group(group, "best_extras"),
        )
