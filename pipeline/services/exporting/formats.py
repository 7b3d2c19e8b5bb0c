"""The export formats: how each is written, and how its own runtime loads it."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.common.errors import Argument, UserError
from pipeline.common.parallel import CPU_COUNT
from pipeline.graph.backends.litert import create_interpreter
from pipeline.graph.ir import Graph, RunFunction
from pipeline.inference.predictor import Predictor
from pipeline.services.exporting.disclosure import redact_artifact
from pipeline.services.exporting.full_int8 import PixelLoader, load_full_int8, serialize_full_int8
from pipeline.services.exporting.litert_metadata import serialize_litert_export
from pipeline.services.exporting.outputs import OUTPUT_BY_LAYER, build_keras_export, lower_export_graph
from pipeline.services.exporting.web import MODEL_FILE_NAME, write_web_export


class ExportJob(NamedTuple):
    """What a writer needs."""

    predictor: Predictor
    metadata: dict[str, Any]
    """The contents of the JSON side file."""
    familiar: bool
    with_provenance: bool
    calibration_loaders: Sequence[PixelLoader]
    """Empty unless the export is integer-only."""

    def lower_graph(self) -> Graph:
        return lower_export_graph(self.predictor, self.familiar)


class ExportFormat(NamedTuple):
    write: Callable[[ExportJob, Path], None]
    load: Callable[[Path], RunFunction]
    """The function that it returns holds no file open."""
    suffix: str
    batch_size: int | None = None
    """None if the export takes a batch of any size."""


def get_export_format(name: str, int8: bool, full_int8: bool = False) -> ExportFormat:
    """Return the format `name`. Raise `UserError` if it cannot be quantized so, or its packages are missing."""
    if int8 and full_int8:
        raise UserError(t"Pass {Argument('int8')} or {Argument('full_int8')}, not both.")
    if (int8 or full_int8) and name != "litert":
        option = Argument("int8" if int8 else "full_int8")
        raise UserError(t"{option} requires {Argument('format', 'litert')}, but the format is {name}.")
    if full_int8:
        return ExportFormat(_write_full_int8, load_full_int8, ".tflite", batch_size=1)
    if name in ("onnx", "web") and not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError(f"The format {name} requires two more packages. Run `pip install onnx onnxruntime`.")
    formats = {
        "keras": ExportFormat(_write_keras, _load_keras, ".keras"),
        "savedmodel": ExportFormat(_write_saved_model, _load_saved_model, ""),
        "litert": ExportFormat(partial(_write_litert, int8=int8), _load_litert, ".tflite", batch_size=1),
        "onnx": ExportFormat(_write_onnx, _load_onnx, ".onnx"),
        "web": ExportFormat(_write_web, _load_web, ""),
    }
    return formats[name]


def _write_keras(job: ExportJob, path: Path) -> None:
    build_keras_export(job.predictor, job.familiar).save(path)
    artifact = job.predictor.artifact
    (artifact if job.with_provenance else redact_artifact(artifact)).attach_to_export(path)


def _load_keras(path: Path) -> RunFunction:
    from pipeline.graph.backends.tensorflow import load_keras_model

    return load_keras_model(path, OUTPUT_BY_LAYER)


def _write_saved_model(job: ExportJob, path: Path) -> None:
    from pipeline.graph.backends.tensorflow import write_saved_model

    write_saved_model(job.lower_graph(), path)


def _load_saved_model(path: Path) -> RunFunction:
    from pipeline.graph.backends.tensorflow import load_saved_model

    return load_saved_model(path)


def _write_litert(job: ExportJob, path: Path, int8: bool) -> None:
    path.write_bytes(serialize_litert_export(job.lower_graph(), job.metadata, int8))


def _load_litert(path: Path) -> RunFunction:
    return create_interpreter(path.read_bytes(), CPU_COUNT)


def _write_full_int8(job: ExportJob, path: Path) -> None:
    path.write_bytes(serialize_full_int8(job.lower_graph(), job.metadata, job.calibration_loaders))


def _write_onnx(job: ExportJob, path: Path) -> None:
    from pipeline.graph.backends.onnx import serialize_onnx

    path.write_bytes(serialize_onnx(job.lower_graph()))


def _load_onnx(path: Path) -> RunFunction:
    from pipeline.graph.backends.onnx import create_onnx_session

    return create_onnx_session(path.read_bytes(), CPU_COUNT)


def _write_web(job: ExportJob, path: Path) -> None:
    from pipeline.graph.backends.onnx import serialize_onnx

    write_web_export(path, serialize_onnx(job.lower_graph()), job.metadata)


def _load_web(path: Path) -> RunFunction:
    return _load_onnx(path / MODEL_FILE_NAME)
