"""The immutable state of a run. `last.hdf5` stores all of it, as docs/formats.md describes."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from pipeline.analysis.label_issues import LabelIssue
from pipeline.config import STAGE_INDICES, Config, ResolvedConfig
from pipeline.models.artifact import ValidationResult
from pipeline.models.registry import get_train_from
from pipeline.tasks import AnyTask

type RankKey = tuple[float, float]
"""The monitored measure and a tie-breaker. Lower is better."""
# Two stages of one run mostly err on the same images, so their difference has about half the standard error of either.
_PAIRED_ERROR_RATIO = 0.5


class StoredRecord(BaseModel):
    """A frozen record in a checkpoint. A field's alias, or else its name, is its stored key, which never changes."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    def replace_fields(self, **values: Any) -> Self:
        if unknown_names := values.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(unknown_names)}.")
        return self.model_copy(update=values)


class EpochRecord(StoredRecord):
    """One row of log.csv. Epochs count from 1 in each stage."""

    stage: int
    epoch: int
    learning_rate: float
    loss: float
    accuracy: float
    val_loss: float
    val_accuracy: float
    seconds: float


class RangeTest(StoredRecord):
    """The learning-rate finder's curve, and the bounds of the cycle that it suggests."""

    rates: list[float]
    losses: list[float]
    low: float
    high: float


class ComputePolicy(StoredRecord):
    """How a stage computes. A rule chooses it when the stage begins, and the run keeps it."""

    first_cut: int
    """The layer index up to which the layers are frozen in every stage."""
    int8: bool
    precision: str
    xla: bool


class StageState(StoredRecord):
    """The progress of one stage. Stage 0 stands for the weights that the run was started from."""

    policy: ComputePolicy | None = None
    segments: list[tuple[int, int]] = []
    """The first and last epoch of each decay. Extending the stage adds a segment."""
    steps_per_epoch: int = 0
    range_test: RangeTest | None = None
    step: int = 0
    epoch: int = 0
    """The number of epochs that were validated and logged."""
    loss_sum: float = 0
    accuracy_sum: float = 0
    seconds: float = 0
    """This and the two sums cover the current epoch."""
    probe_loss: float | None = None
    """The validation loss of the linear probe that the stage started from."""
    probe_margin: float = 0
    """The margin by which an epoch must beat that probe in the monitored measure."""
    best: ValidationResult | None = None
    early_stopping_best: Annotated[float | None, Field(alias="patience_mark")] = None
    stale_epochs: int = 0
    finished: bool = False

    def get_rank_key(self, result: ValidationResult, monitor: str) -> RankKey:
        """Return the rank of one of this stage's results. The probe is credited with its margin."""
        measure, tie_breaker = _get_rank_key(result, monitor)
        margin = self.probe_margin if result.epoch == 0 else 0
        return measure - margin, tie_breaker


class Diagnosis(StoredRecord):
    """Results of a head that was cross-validated on the training and validation images."""

    stage: int
    epoch: int
    cross_validation: dict[str, Any] | None = None
    learning_curve: list[dict[str, Any]] | None = None
    suspects: list[LabelIssue] = []
    target_outliers: list[tuple[str, float]] = []
    """The path and value of each extreme regression target that its image does not explain, most extreme first."""
    hyperparameters: tuple[str, float] | None = None
    """The kind and penalty of a ridge head."""


class InheritedFit(StoredRecord):
    """What a run takes from the run that it retrains, if too few images have changed to alter it."""

    hyperparameters: tuple[str, float]
    learning_curve: list[dict[str, Any]] | None
    changed_count: int
    """The images that were added, removed or relabelled since these were computed, over all rounds."""


class RunState(StoredRecord):
    config: Config
    """The settings as requested, with `auto` where a rule chooses."""
    task: AnyTask
    source: str
    choices: dict[str, Any] = {}
    """The values that the rules chose, by dotted key."""
    larger_size: int | list[int] | None = None
    """A `data.size` that would probably be more accurate than the one that was chosen for speed."""
    stages: dict[int, StageState] = {}
    active_stage: Annotated[int | None, Field(alias="live")] = None
    """The stage that the checkpoint's optimizer state and stage weights belong to."""
    log: list[EpochRecord] = []
    refit_position: Annotated[tuple[int, int] | None, Field(alias="refit_of")] = None
    """The (stage, epoch) of the head that the checkpoint's `refit_weights` belong to."""
    ood_position: Annotated[tuple[int, int] | None, Field(alias="extras_of")] = None
    """The (stage, epoch) of the model that the checkpoint's `ood_statistics` belong to."""
    diagnosis: Diagnosis | None = None
    started_fine_tuned: Annotated[bool, Field(alias="began_tuned")] = False
    previous: list[str] = []
    """References to the run that this one retrained on other data."""
    inherited_fit: InheritedFit | None = None
    commit: str = ""
    # The remaining fields distinguish a repeated command from a new one.
    run_id: Annotated[str, Field(alias="identity")] = ""
    origin: list[str] = []
    """Identifiers of the run or the weights file that this run started from."""
    data_fingerprint: str | None = None
    resumed_from: str | None = None
    redone_stage: Annotated[int | None, Field(alias="redone")] = None

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @property
    def latest_stage(self) -> int:
        """The last stage that has begun, or 0."""
        return max(self.stages, default=0)

    @property
    def remaining_stages(self) -> list[int]:
        """The stages that have training left."""
        is_latest_unfinished = self.latest_stage > 0 and not self.stages[self.latest_stage].finished
        first_stage = self.latest_stage if is_latest_unfinished else self.latest_stage + 1
        return [index for index in STAGE_INDICES if index >= first_stage and self.config.get_stage(index).epochs]

    @property
    def best(self) -> ValidationResult | None:
        best = None
        for _, stage_state in sorted(self.stages.items()):
            if stage_state.best and self._replaces(stage_state.best, best):
                best = stage_state.best
        return best

    def is_new_best(self, result: ValidationResult) -> bool:
        """Return whether an epoch that is not yet recorded beats the run's best."""
        return self._replaces(result, self.best)

    def _replaces(self, result: ValidationResult, earlier: ValidationResult | None) -> bool:
        """A stage must beat an earlier stage's epoch by more than noise. A probe's rank already has its margin."""
        if earlier is None:
            return True
        measure, tie_breaker = self.get_rank_key(earlier)
        if earlier.epoch and earlier.stage < result.stage:
            measure -= _PAIRED_ERROR_RATIO * earlier.standard_error
        return self.get_rank_key(result) < (measure, tie_breaker)

    def is_fine_tuned_at(self, result: ValidationResult | None) -> bool:
        """Return whether backbone layers had trained as of `result`, in this run or in the one it started from."""
        if self.started_fine_tuned or result is None:
            return self.started_fine_tuned
        config = self.resolve_config()
        return any(get_train_from(config, index) != "head" for index in self.stages if 0 < index <= result.stage)

    def get_rank_key(self, result: ValidationResult) -> RankKey:
        return self.stages.get(result.stage, StageState()).get_rank_key(result, self.config.monitor)

    def get_choices(self) -> dict[str, Any]:
        """Return the choices, including the finder's learning rates."""
        return self.choices | {
            f"stage{stage_index}.learning_rate": stage_state.range_test.high
            for stage_index, stage_state in self.stages.items()
            if stage_state.range_test
        }

    def resolve_config(self) -> ResolvedConfig:
        return self.config.resolve(self.get_choices())


def _get_rank_key(result: ValidationResult, monitor: str) -> RankKey:
    return (result.val_loss, 0) if monitor == "val_loss" else (-result.val_accuracy, result.val_loss)


def rank_runs(states: Sequence[RunState]) -> tuple[list[int], str]:
    """Return the indices of trained runs, best first, and the measure: the one that all monitored, or val_loss."""
    monitors = {state.config.monitor for state in states}
    monitor = monitors.pop() if len(monitors) == 1 else "val_loss"
    rank_keys = {index: _get_rank_key(state.best, monitor) for index, state in enumerate(states) if state.best}
    return sorted(rank_keys, key=rank_keys.__getitem__), monitor
