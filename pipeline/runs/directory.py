"""The run directory. `last.hdf5` is its only commit; the other training files are derived from it."""

import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline import __version__
from pipeline.common.atomic import PARTIAL_SUFFIX, write_atomic
from pipeline.common.cache import compute_fingerprint
from pipeline.common.errors import Argument, UserError, format_command
from pipeline.common.logging import logger
from pipeline.config import STAGE_INDICES, Config
from pipeline.config.loading import ConfigOverrides, build_config, format_config_yaml, read_config_file
from pipeline.data.manifest import ExcludedSample
from pipeline.data.readers.walk import RUN_MARKER
from pipeline.data.spreadsheet import format_csv
from pipeline.models.artifact import ModelArtifact, ValidationResult, read_model_artifact, read_model_metadata
from pipeline.models.hdf5 import FORMAT_VERSION, CorruptCheckpointError
from pipeline.runs.checkpoint import Checkpoint, read_checkpoint
from pipeline.runs.correction_history import CORRECTIONS_DIRECTORY
from pipeline.runs.state import EpochRecord, RunState

LABELS_DIRECTORY = "labels"
"""Holds the label tables that were given in memory."""
_MODEL_FILES = ("best.hdf5", *(f"stage{stage_index}.hdf5" for stage_index in STAGE_INDICES))
_METRICS_FILES = ("metrics.json", "predictions.csv", "suspects.csv")
_EVALUATION_FILES = (*_METRICS_FILES, "report.html")
_RECORD_FILES = (RUN_MARKER, "config.yaml", "log.csv", "split.csv", "left_out.csv")
_LOG_COLUMNS = ("stage", "epoch", "learning_rate", "loss", "accuracy", "val_loss", "val_accuracy", "seconds")
_CONFIG_HEADER = "# The settings of this run. Edits are read like --set. Written as "


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last_path = path / "last.hdf5"
        self.best_path = path / "best.hdf5"
        self.config_path = path / "config.yaml"
        self.plot_directory = path / "plots"

    def get_stage_path(self, stage_index: int) -> Path:
        return self.path / f"stage{stage_index}.hdf5"

    def get_next_free_path(self) -> Path:
        """Return an unused sibling path: runs/a-2 for runs/a, and runs/a-3 for runs/a-2."""
        path = self.path.resolve() if self.path.name in ("", "..") else self.path
        stem = re.sub(r"-\d{1,2}$", "", path.name)
        candidates = (path.with_name(f"{stem}-{suffix}") for suffix in itertools.count(2))
        return next(candidate for candidate in candidates if candidate != path and not candidate.exists())

    def create_references(self, target: Path) -> list[str]:
        """Return a relative and an absolute path to `target`. One survives moving this directory or a common parent."""
        references = [str(target.resolve())]
        with suppress(ValueError):  # on another drive
            references.insert(0, os.path.relpath(target.resolve(), self.path.resolve()))
        return references

    def resolve_reference(self, references: list[str]) -> Path:
        """Return the first of `create_references`' paths that exists, or else the last."""
        paths = [(self.path / reference).resolve() for reference in references]
        return next((path for path in paths if path.exists()), paths[-1])

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and hold its writer lock, which the system releases if the process dies."""
        lock_path = self.path / ".lock"
        is_new = not self.path.exists()
        if not is_new and not (self.path / RUN_MARKER).exists() and (not self.path.is_dir() or self._has_files()):
            raise UserError(
                t"{self.path} is not empty and is not a run directory. Give {Argument('run')} a new directory."
            )
        self.read_marker()  # refuses a newer format before anything is changed
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            file_lock = FileLock(lock_path, timeout=0).acquire()
        except Timeout:
            raise UserError(
                t"Another stagefit process is using {self.path}. Wait for it, or give another {Argument('run')}."
            ) from None
        try:
            with file_lock:
                yield
        finally:
            if is_new and not self._has_files():
                with suppress(OSError):
                    lock_path.unlink(missing_ok=True)
                    self.path.rmdir()

    def _has_files(self) -> bool:
        return any(not path.name.startswith(".") and path.suffix != PARTIAL_SUFFIX for path in self.path.iterdir())

    def read_marker(self) -> dict[str, Any]:
        """Return the content of run.json, or an empty dict if there is none."""
        path = self.path / RUN_MARKER
        if not path.is_file():
            return {}
        try:
            marker = json.loads(path.read_bytes())
            is_newer = marker["format"] > FORMAT_VERSION
        except ValueError, KeyError, TypeError:
            command = format_command("train", "--resume", self.last_path, "--run", self.get_next_free_path())
            raise UserError(f"{path} is damaged. Continue in a new directory: {command}") from None
        if is_newer:
            raise UserError(
                f"{self.path} has format {marker['format']}, newer than this stagefit's {FORMAT_VERSION}. "
                "Upgrade stagefit."
            )
        return marker

    def write_marker(self, marker: dict[str, Any]) -> None:
        if marker:
            self._write_text(RUN_MARKER, json.dumps(marker, indent=2, default=str) + "\n")
        else:
            self.remove_files([RUN_MARKER])

    def update_marker(self, **entries: Any) -> None:
        """Set entries of run.json. None removes an entry."""
        marker = {"data": ""} | self.read_marker() | {"format": FORMAT_VERSION} | entries
        self.write_marker({key: value for key, value in marker.items() if value is not None})

    def get_data_source(self) -> Path | None:
        """Return where the data was last seen or, if it has moved together with this directory, where it is now."""
        marker = self.read_marker()
        if not marker.get("data"):
            return None
        source = Path(marker["data"])
        candidates = [source]
        if "relative_data" in marker:
            candidates.append((self.path / marker["relative_data"]).resolve())
        if source.parent.name == LABELS_DIRECTORY and source.name.startswith("given-"):  # format 2 has no relative path
            candidates.append((self.path / LABELS_DIRECTORY / source.name).absolute())
        return next((candidate for candidate in candidates if candidate.exists()), source)

    def read_checkpoint(self, with_weights: bool = True) -> Checkpoint | None:
        """Return the commit, or None if there is none yet."""
        if not self.last_path.exists():
            if any((self.path / name).exists() for name in _MODEL_FILES):
                raise self._create_corruption_error(f"{self.path} holds results, but its last.hdf5 is missing.")
            return None
        try:
            checkpoint = read_checkpoint(self.last_path, with_weights)
        except CorruptCheckpointError:
            problem = f"{self.last_path} is truncated or damaged. Nothing was changed."
            raise self._create_corruption_error(problem) from None
        if Path(checkpoint.state.source).exists():
            return checkpoint
        source = self.get_data_source()
        return checkpoint.relocate_data(source) if source else checkpoint

    def _create_corruption_error(self, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            t"{problem}\nGive a copy of it to {Argument('resume')}, or start a new run with "
            t"{Argument('weights', self.best_path)} {Argument('run', self.get_next_free_path())}."
        )

    def read_trained_checkpoint(self, with_weights: bool = False) -> Checkpoint:
        """Return the commit, or raise if it has no validated model."""
        self.read_marker()
        checkpoint = self.read_checkpoint(with_weights)
        if checkpoint is None or checkpoint.state.best is None:
            raise UserError(f"{self.path} is not a run directory with a trained model. Run `stagefit train` first.")
        return checkpoint

    def get_verified_best_path(self, checkpoint: Checkpoint) -> Path:
        """Return the path of best.hdf5, or raise if it is not the commit's best model."""
        if _read_validation_result(self.best_path) != checkpoint.state.best:
            raise UserError(
                f"{self.best_path} is missing, damaged or from another run. "
                f"Write it again with: {format_command('report', self.path)}"
            )
        return self.best_path

    def is_config_edited(self) -> bool:
        if not self.config_path.is_file():
            return False
        header, _, body = self.config_path.read_text("utf-8", "replace").partition("\n")
        return header != _format_config_header(body)

    def read_config_with_edits(self, state: RunState) -> ConfigOverrides:
        """Return the commit's settings, with the values that the user has changed in config.yaml."""
        values = state.config.flatten()
        if not self.is_config_edited():
            return values
        written_values = state.resolve_config().flatten()
        edited_values = build_config(written_values, read_config_file(self.config_path)).flatten()
        return values | {key: value for key, value in edited_values.items() if value != written_values[key]}

    def write_config(self, config: Config, overwrite_edits: bool = False) -> None:
        if overwrite_edits or not self.is_config_edited():
            body = format_config_yaml(config)
            self._write_text("config.yaml", f"{_format_config_header(body)}\n{body}")

    def write_excluded_samples(self, excluded: list[ExcludedSample]) -> None:
        rows = [(sample.path, sample.reason) for sample in excluded]
        self._write_text("left_out.csv", format_csv(("path", "reason"), rows))

    def write_sample_tables(self, checkpoint: Checkpoint) -> None:
        """Write split.csv and left_out.csv."""
        task = checkpoint.state.task
        rows = [
            (sample.path, task.to_cell(sample.label), sample.split, group_id)
            for sample, group_id in zip(checkpoint.samples, checkpoint.group_ids)
        ]
        self._write_text("split.csv", format_csv(("path", "label", "split", "group"), rows))
        entries = checkpoint.audit_report["left_out"]
        self.write_excluded_samples([ExcludedSample(entry["path"], entry["reason"]) for entry in entries])

    def commit(self, checkpoint: Checkpoint) -> Checkpoint:
        """Write `checkpoint` as last.hdf5 under a new commit id, update the derived files, and return it."""
        checkpoint = replace(checkpoint, state=checkpoint.state.replace_fields(commit=uuid.uuid4().hex))
        checkpoint.write(self.last_path)
        self.sync_artifacts(checkpoint)
        return checkpoint

    def sync_artifacts(self, checkpoint: Checkpoint) -> None:
        """Make the derived files match the commit. A model file that the commit does not know is set aside."""
        state = checkpoint.state
        entries: dict[str, Any] = {"data": state.source}
        if Path(state.source).exists():
            entries["relative_data"] = self.create_references(Path(state.source))[0]
        if self.last_path.exists():
            entries["intent"] = None
        self.update_marker(**entries)
        self._set_aside_unknown_models(state)
        self._write_model_files(checkpoint)
        self._write_text("log.csv", format_csv(_LOG_COLUMNS, map(_format_log_row, state.log)))
        self.write_config(state.resolve_config())

    def _set_aside_unknown_models(self, state: RunState) -> None:
        known_results: set[tuple[int, int, float | None]] = set()
        known_results |= {(record.stage, record.epoch, record.val_loss) for record in state.log}
        known_results |= {(index, 0, stage_state.probe_loss) for index, stage_state in state.stages.items()}
        unknown_names = []
        for name in _MODEL_FILES:
            result = _read_validation_result(self.path / name)
            if result and result.stage and (result.stage, result.epoch, result.val_loss) not in known_results:
                unknown_names.append(name)
        if unknown_names:
            self._set_aside([self.path / name for name in unknown_names], ", ".join(unknown_names))
            self.remove_files(unknown_names)

    def _write_model_files(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        best = state.best
        if best is None:
            return
        stage_best = state.stages[state.active_stage].best if state.active_stage else None
        if stage_best and stage_best != best:
            stage_path = self.get_stage_path(stage_best.stage)
            if _read_validation_result(stage_path) != stage_best:
                checkpoint.get_model_artifact(stage_best).write(stage_path)
        artifact = checkpoint.get_model_artifact(best)
        if not _is_same_model(self.best_path, artifact):
            self.remove_files(list(_EVALUATION_FILES))
            artifact.write(self.best_path)
        if best.stage and not _is_same_model(self.get_stage_path(best.stage), artifact):
            self.link_file(self.best_path, self.get_stage_path(best.stage))

    def _compute_metrics_checksum(self, state: RunState) -> str | None:
        try:
            digests = [hashlib.sha256((self.path / name).read_bytes()).hexdigest() for name in _METRICS_FILES]
        except FileNotFoundError:
            return None
        return compute_fingerprint(state.commit, __version__, digests).hex()

    def mark_metrics_current(self, state: RunState) -> None:
        """Tie the current metrics.json and its tables to the commit."""
        self.update_marker(measured=self._compute_metrics_checksum(state))

    def has_current_metrics(self, state: RunState) -> bool:
        return self._compute_metrics_checksum(state) == self.read_marker().get("measured", "")

    def discard_stages(self, first_stage: int) -> None:
        """Copy the whole run into set_aside/N, then remove the results of `first_stage` and later stages."""
        names = ["last.hdf5", "stage0.hdf5", *_MODEL_FILES, *_EVALUATION_FILES, *_RECORD_FILES]
        paths = [self.path / name for name in names]
        paths += [*self.plot_directory.glob("*.png"), *self.path.glob(f"{CORRECTIONS_DIRECTORY}/*")]
        self._set_aside(paths, "the run as it was")
        stage_names = [self.get_stage_path(index).name for index in STAGE_INDICES if index >= first_stage]
        self.remove_files(["best.hdf5", *_EVALUATION_FILES, *stage_names])

    def _set_aside(self, paths: list[Path], description: str) -> None:
        candidates = (self.path / "set_aside" / str(index) for index in itertools.count(1))
        target = next(candidate for candidate in candidates if not candidate.exists())
        partial_target = target.with_suffix(PARTIAL_SUFFIX)
        shutil.rmtree(partial_target, ignore_errors=True)
        for path in paths:
            if path.is_file():
                write_atomic(partial_target / path.relative_to(self.path), path.read_bytes())
        partial_target.rename(target)
        logger.info(f"Set aside {description} in {target}")

    def remove_files(self, names: list[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def copy_stage_files(self, source_directory: RunDirectory, state: RunState) -> None:
        """Copy another directory's files of the stages that `state` has."""
        for stage_index, stage_state in state.stages.items():
            source = source_directory.get_stage_path(stage_index)
            target = self.get_stage_path(stage_index)
            if not source.is_file() or source.resolve() == target.resolve():
                continue
            if stage_index == 0 or _read_validation_result(source) == stage_state.best:
                write_atomic(target, source.read_bytes())

    @staticmethod
    def link_file(source: Path, target: Path) -> None:
        """Hard-link `target` to `source`, or else copy it. That is safe because files are only replaced whole."""
        partial_target = target.with_name(target.name + PARTIAL_SUFFIX)
        try:
            if not (target.exists() and target.samefile(source)):
                partial_target.unlink(missing_ok=True)
                partial_target.hardlink_to(source)
                partial_target.replace(target)
        except OSError:  # the file system has no hard links
            write_atomic(target, source.read_bytes())

    def _write_text(self, name: str, text: str) -> None:
        path = self.path / name
        if not path.is_file() or path.read_bytes() != text.encode(errors="replace"):
            write_atomic(path, text)


def _format_config_header(body: str) -> str:
    return _CONFIG_HEADER + compute_fingerprint(body).hex()[:8]


def _read_validation_result(path: Path) -> ValidationResult | None:
    with suppress(CorruptCheckpointError):
        metadata = read_model_metadata(path) if path.exists() else None
        return metadata.score if metadata else None
    return None


def _is_same_model(path: Path, artifact: ModelArtifact) -> bool:
    """Return whether the file gives the same answers as `artifact`."""
    if _read_validation_result(path) != artifact.metadata.score:
        return False
    with suppress(CorruptCheckpointError):
        stored = read_model_artifact(path, with_weights=False)
        has_same_settings = stored.metadata.config.predict == artifact.metadata.config.predict
        return has_same_settings and stored.ood_statistics.keys() >= artifact.ood_statistics.keys()
    return False


def _format_log_row(record: EpochRecord) -> list[float]:
    values = (getattr(record, column) for column in _LOG_COLUMNS)
    return [value if isinstance(value, int) else float(f"{value:.6g}") for value in values]
