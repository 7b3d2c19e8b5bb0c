"""Saved models of every task, and real `stagefit serve` processes on loopback."""

import io
import os
import subprocess
import zipfile
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import tiny

ANOMALY_SETTINGS = {
    "task": "anomaly",
    "data.size": 32,
    "model.backbone": "plain_cnn",
    "model.taps": [],
    "model.pooling": "max",
}
_FIXTURE_RUNS = {"single": "parent", "multi": "multi", "number": "number"}


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    client: httpx.Client


def create_run(task_name, directory):
    """Return a new run directory in `directory`, with a best model."""
    run_directory = directory / task_name
    if task_name == "anomaly":
        data_directory = tiny.write_classes(directory / "normal_images", ["good"], range(20))
        return tiny.train_run(data_directory, run_directory, base=ANOMALY_SETTINGS).run
    run_directory.mkdir()
    with zipfile.ZipFile(tiny.FIXTURES / "format2.zip") as archive:
        (run_directory / "best.hdf5").write_bytes(archive.read(f"{_FIXTURE_RUNS[task_name]}/best.hdf5"))
    return run_directory


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@contextmanager
def start_server(model_path, *options, command=tiny.COMMAND, env=None):
    """Yield a server on a free port, once it is ready."""
    arguments = [*command, "serve", str(model_path), "--port", "0", *options]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield Server(url, process, client)
        finally:
            process.kill()
