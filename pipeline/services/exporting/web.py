"""The web export: a directory for a static host, with the ONNX model, ONNX Runtime Web, a module and a page."""

import base64
import hashlib
import json
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.common.cache import get_cached_directory
from pipeline.common.errors import UserError
from pipeline.common.logging import logger

MODEL_FILE_NAME = "model.onnx"
RUNTIME_PACKAGE = "onnxruntime-web@1.31.1"
# `npm view PACKAGE dist.integrity` prints this value.
_RUNTIME_INTEGRITY = "sha512-5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
# File names in the export and in the package. Some static hosts serve .mjs with a media type that browsers reject.
_RUNTIME_FILES = {
    "ort.js": "package/dist/ort.wasm.bundle.min.mjs",
    "ort-wasm-simd-threaded.wasm": "package/dist/ort-wasm-simd-threaded.wasm",
}
_DOWNLOAD_TIMEOUT_SECONDS = 600
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_STATIC_FILES = (
    *(_STATIC_DIRECTORY / name for name in ("index.html", "index.js", "stagefit.js", "preprocessing.js")),
    _PACKAGE_DIRECTORY / "reporting/templates/page.css",
    _PACKAGE_DIRECTORY / "server/static/predict.css",
    _PACKAGE_DIRECTORY / "server/static/predict_view.js",
)


def write_web_export(output_directory: Path, onnx_content: bytes, metadata: Mapping[str, Any]) -> None:
    """Create `output_directory`. `metadata` is the export's JSON description, which stagefit.js reads."""
    runtime_directory = get_cached_directory([_RUNTIME_INTEGRITY, _RUNTIME_FILES], _download_runtime)
    output_directory.mkdir()
    (output_directory / "runtime").mkdir()
    for name in _RUNTIME_FILES:
        shutil.copyfile(runtime_directory / name, output_directory / "runtime" / name)
    for path in _STATIC_FILES:
        shutil.copyfile(path, output_directory / path.name)
    (output_directory / MODEL_FILE_NAME).write_bytes(onnx_content)
    (output_directory / "model.json").write_text(f"{json.dumps(metadata, indent=1)}\n", encoding="utf-8")


def _download_runtime(runtime_directory: Path) -> None:
    """Create `runtime_directory` from the pinned package. None of the package's code is run."""
    with tempfile.TemporaryDirectory() as download_directory:
        archive_path = _download_package(Path(download_directory))
        integrity = f"sha512-{base64.b64encode(hashlib.sha512(archive_path.read_bytes()).digest()).decode()}"
        if integrity != _RUNTIME_INTEGRITY:
            raise UserError(
                f"The download of {RUNTIME_PACKAGE} has the hash {integrity}: expected {_RUNTIME_INTEGRITY}. "
                "Check the registry that `npm config get registry` prints."
            )
        file_names = {member_name: file_name for file_name, member_name in _RUNTIME_FILES.items()}
        runtime_directory.mkdir()
        with tarfile.open(archive_path, "r|gz") as archive:
            for member in archive:
                if member.name in file_names:
                    archive.extract(member.replace(name=file_names[member.name]), runtime_directory)


def _download_package(download_directory: Path) -> Path:
    """Return the package's archive. npm applies the user's registry, proxy and credentials."""
    npm_path = shutil.which("npm")
    if npm_path is None:
        raise UserError(
            f"The first web export downloads {RUNTIME_PACKAGE} with npm, which is not on PATH. "
            "Install Node.js, then repeat the command."
        )
    logger.info(f"Downloading {RUNTIME_PACKAGE} (35 MB) into the cache.")
    try:
        process = subprocess.run(
            [npm_path, "pack", RUNTIME_PACKAGE, "--ignore-scripts", "--prefer-offline", "--loglevel=error"],
            cwd=download_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_DOWNLOAD_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UserError(
            f"`npm pack {RUNTIME_PACKAGE}` timed out after {_DOWNLOAD_TIMEOUT_SECONDS} s. "
            "Check the network connection, then repeat the command."
        ) from None
    archive_path = next(download_directory.glob("*.tgz"), None)
    if process.returncode or archive_path is None:
        raise UserError(
            f"Could not download {RUNTIME_PACKAGE}, which the web export includes. `npm pack` exited with status "
            f"{process.returncode}:\n{process.stderr.decode(errors='replace').strip()}"
        )
    return archive_path
