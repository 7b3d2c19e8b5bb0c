"""Training, prediction and export for a labelling session. Training and export are `stagefit` subprocesses."""

import io
import re
import subprocess
import sys
import tempfile
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from pipeline.common.atomic import write_atomic
from pipeline.common.cache import compute_fingerprint
from pipeline.common.errors import Setting, UserError, format_command
from pipeline.common.logging import logger
from pipeline.config.loading import build_config
from pipeline.inference.predictor import Predictor
from pipeline.reporting.predictions import format_prediction
from pipeline.runs.directory import RunDirectory
from pipeline.services.labelling.project import Project
from pipeline.services.labelling.tables import LabelTable

EXPORT_FILE_NAMES = {"litert": "model.tflite", "onnx": "model.onnx", "keras": "model.keras"}
_STAGEFIT_COMMAND = (sys.executable, "-P", "-c", "from pipeline.cli import main; main()")
_LOG_TAIL_LINE_COUNT = 14
# These settings say how to read IMAGES. Their result is already in the table, to which they must not apply again.
_READER_KEYS = (
    *("data.layout", "data.path_column", "data.label_column", "data.label_separator", "data.label_pattern"),
    *("data.group_column", "data.image_folder", "data.classes", "data.exclude", "data.rename", "data.value_map"),
    *("data.group_pattern", "data.predefined_splits"),
)


class _TrainingRecord(BaseModel):
    """The last training command. It is stored, so that its result outlives the server."""

    arguments: list[str]
    run: list[str]
    """From `RunDirectory.create_references`."""
    revision: int
    tests_on_checks: bool


class TrainingStatus(NamedTuple):
    state: Literal["none", "running", "failed", "finished"]
    command: str = ""
    log: str = ""
    revision: int = 0
    """Of the journal, when training began."""
    tests_on_checks: bool = False


class Finisher:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._run_directory = RunDirectory(project.run_path)
        self._record_path = project.directory / "training.json"
        self._log_path = project.directory / "training.log"
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._predictor: Predictor | None = None
        self._record = None
        with suppress(FileNotFoundError, ValidationError):
            self._record = _TrainingRecord.model_validate_json(self._record_path.read_bytes())

    def start_training(self, table: LabelTable, revision: int) -> None:
        """Store `table` under a name that its content gives, and run the `train` command on it."""
        with self._lock:
            if self._process and self._process.poll() is None:
                raise UserError("Training is already running. Wait for it to end.")
            table_path = self._project.directory / f"labels-{compute_fingerprint(table.text).hex()[:8]}.csv"
            write_atomic(table_path, table.text)
            extends_run = self._project.settings.extends_run
            run_path = self._run_directory.get_next_free_path() if extends_run else self._project.run_path
            record = _TrainingRecord(
                arguments=self._list_train_arguments(table, table_path, run_path),
                run=self._run_directory.create_references(run_path),
                revision=revision,
                tests_on_checks=table.tests_on_checks,
            )
            write_atomic(self._record_path, record.model_dump_json(indent=1))
            logger.info(f"Training: {format_command(*record.arguments)}")
            with self._log_path.open("wb") as log_file:  # unlike a pipe, it lets training outlive a killed server
                self._process = subprocess.Popen(
                    [*_STAGEFIT_COMMAND, *record.arguments], stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
                )
            self._record = record
            self._predictor = None

    def _list_train_arguments(self, table: LabelTable, table_path: Path, run_path: Path) -> list[str]:
        project = self._project
        settings = project.settings
        if settings.extends_run:
            arguments = ["train", "--from", project.run_path, "--run", run_path]
            overrides = {"data.corrections": [str(table_path)]}
        else:
            arguments = ["train", table_path, "--run", run_path]
            values = project.config.flatten()
            default_values = build_config().flatten()
            overrides = {key: default_values[key] for key in _READER_KEYS if values[key] != default_values[key]}
            overrides["task"] = project.task_name  # type: ignore[assignment]
            if table.has_groups:
                overrides["data.group_column"] = "group"  # type: ignore[assignment]
            if self._run_directory.last_path.exists():
                arguments += ["--redo", "1"]
        if settings.config:
            arguments += ["--config", settings.config]
        assignments = [assignment for assignment in settings.overrides if assignment.partition("=")[0] not in overrides]
        for assignment in [*assignments, *(Setting(key, value) for key, value in overrides.items())]:
            arguments += ["--set", str(assignment)]
        return [str(argument) for argument in arguments]

    def get_status(self) -> TrainingStatus:
        with self._lock:
            record = self._record
            exit_status = self._process.poll() if self._process else 0
        if record is None:
            return TrainingStatus("none")
        log_lines = []
        with suppress(OSError):
            log_lines = self._log_path.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINE_COUNT:]
        state: Literal["running", "failed", "finished"] = "failed"
        if exit_status is None:
            state = "running"
        elif exit_status == 0 and self._has_result(record):
            state = "finished"
        command = format_command(*record.arguments)
        return TrainingStatus(state, command, "\n".join(log_lines), record.revision, record.tests_on_checks)

    def _has_result(self, record: _TrainingRecord) -> bool:
        """Return whether the report is of the recorded command, and not of the one before."""
        run_directory = RunDirectory(self._run_directory.resolve_reference(record.run))
        if not (run_directory.path / "report.html").exists():
            return False
        source = run_directory.get_data_source() or Path()
        return self._project.settings.extends_run or source.name == Path(record.arguments[1]).name

    def get_finished_run_path(self) -> Path:
        if self._record is None or self.get_status().state != "finished":
            raise UserError("There is no trained model yet. Train one first.")
        return self._run_directory.resolve_reference(self._record.run)

    def predict_image(self, content: bytes) -> str:
        """Return the trained model's answer for the bytes of an image file, as lines of text."""
        run_path = self.get_finished_run_path()
        predictor = self._predictor = self._predictor or Predictor(run_path)
        (prediction,) = predictor.predict(content, top=3)
        lines = re.split(r" {2,}", format_prediction(predictor.task, prediction).strip())
        if prediction.familiar is False:
            lines.append("It is unlike the training photos, so the answer is unreliable.")
        return "\n".join(lines)

    def create_export_archive(self, format_name: str) -> bytes:
        """Return a zip file of the export and its metadata."""
        if format_name not in EXPORT_FILE_NAMES:
            raise UserError(f"Invalid format {format_name!r}: expected one of {', '.join(EXPORT_FILE_NAMES)}.")
        run_path = self.get_finished_run_path()
        archive_bytes = io.BytesIO()
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(archive_bytes, "w") as archive:
            output_path = Path(directory, EXPORT_FILE_NAMES[format_name])
            arguments = ["export", str(run_path), "--format", format_name, "--out", str(output_path)]
            result = subprocess.run([*_STAGEFIT_COMMAND, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
            if result.returncode:
                raise UserError(result.stderr.decode(errors="replace").strip())
            for path in sorted(Path(directory).rglob("*")):
                archive.write(path, path.relative_to(directory))
        return archive_bytes.getvalue()

    def stop_training(self) -> None:
        if self._process and self._process.poll() is None:
            self._process.terminate()
            self._process.wait()
