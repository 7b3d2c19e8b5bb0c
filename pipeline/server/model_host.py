"""The model that a server answers with, which is replaced when its file is."""

import asyncio
import ctypes
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pipeline.common.logging import logger
from pipeline.common.parallel import CPU_COUNT
from pipeline.inference.predictor import Predictor, resolve_model_path
from pipeline.server.batching import DynamicBatcher

_POLL_INTERVAL_SECONDS = 0.5


class LoadedModel(NamedTuple):
    """A request keeps the one that it started with, so all of its answers come from one model."""

    predictor: Predictor
    batcher: DynamicBatcher
    version: str
    """The file's modification time, in ISO 8601."""


class _FileSignature(NamedTuple):
    inode: int
    size: int
    modified_time: float


class ModelHost:
    """Holds `current`, which has already run once, so that no request waits for it to load."""

    def __init__(self, model_path: Path, overrides: Mapping[str, Any] | None = None) -> None:
        self._path = resolve_model_path(model_path)
        self._overrides = overrides
        self._executor = ThreadPoolExecutor(CPU_COUNT, "stagefit-inference")
        self._signature = self._read_signature()
        self.current = self._load_model()

    async def watch_model_file(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            with suppress(OSError):  # a run that redoes a stage has no best model for a while
                signature = self._read_signature()
                if signature != self._signature:
                    self._signature = signature
                    await asyncio.to_thread(self._replace_model)
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS)  # the old model's last requests release it
                    await asyncio.to_thread(_release_free_memory)

    def _replace_model(self) -> None:
        try:
            self.current = self._load_model()
        except Exception as error:  # whatever the file holds, the current model must keep answering
            logger.warning(f"Kept the model of {self.current.version}, because the new one failed to load: {error}")
        else:
            logger.info(f"Switched to the model of {self.current.version}.")

    def _read_signature(self) -> _FileSignature:
        status = self._path.stat()
        return _FileSignature(status.st_ino, status.st_size, status.st_mtime)

    def _load_model(self) -> LoadedModel:
        predictor = Predictor(self._path, self._overrides)
        predictor.check_thresholds()
        predictor.infer_pixels([np.zeros((*predictor.config.data.shape, 3), np.uint8)], unbatched=True)
        version = datetime.fromtimestamp(self._signature.modified_time, UTC).isoformat(timespec="milliseconds")
        return LoadedModel(predictor, DynamicBatcher(predictor, self._executor), version)


def _release_free_memory() -> None:
    """glibc keeps freed blocks in each thread's arena, so every model switch would otherwise add to the process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
