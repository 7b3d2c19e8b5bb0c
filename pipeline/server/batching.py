"""Scheduling of concurrent requests: one image at a time on all cores when idle, a batch for each core under load."""

import asyncio
import functools
from collections import deque
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from pipeline.common.parallel import CPU_COUNT
from pipeline.inference.predictor import InferenceResult, Predictor


class _QueuedImage(NamedTuple):
    pixels: np.ndarray
    future: asyncio.Future[InferenceResult]


class DynamicBatcher:
    """Groups the images that queue up while the model is busy. It has no timer, so an idle model starts at once.

    It must be used from one event loop. `executor` needs `CPU_COUNT` threads.
    """

    def __init__(self, predictor: Predictor, executor: Executor) -> None:
        self._predictor = predictor
        self._executor = executor
        self._queue: deque[_QueuedImage] = deque()
        self._idle_core_count = CPU_COUNT

    async def infer_pixels(self, images: list[np.ndarray]) -> list[InferenceResult]:
        """Return a result for each output of `Predictor.load_pixels`."""
        futures = [asyncio.get_running_loop().create_future() for _ in images]
        self._queue.extend(map(_QueuedImage, images, futures))
        self._dispatch_queue()
        return await asyncio.gather(*futures)

    def _dispatch_queue(self) -> None:
        engine = self._predictor.engine
        if self._idle_core_count == CPU_COUNT and 0 < len(self._queue) <= engine.max_unbatched_count:
            self._start_job([self._queue.popleft()], unbatched=True)
        # Fewer images wait for more to arrive, or for the running batches to finish.
        min_image_count = min(engine.batch_size, engine.max_unbatched_count + 1)
        while self._idle_core_count and len(self._queue) >= min_image_count:
            image_count = min(engine.batch_size, len(self._queue))
            self._start_job([self._queue.popleft() for _ in range(image_count)], unbatched=False)

    def _start_job(self, batch: list[_QueuedImage], unbatched: bool) -> None:
        core_count = CPU_COUNT if unbatched else 1
        self._idle_core_count -= core_count
        pixels = [image.pixels for image in batch]
        job = asyncio.wrap_future(self._executor.submit(self._predictor.infer_pixels, pixels, unbatched))
        job.add_done_callback(functools.partial(self._finish_job, batch, core_count))

    def _finish_job(
        self, batch: list[_QueuedImage], core_count: int, job: asyncio.Future[list[InferenceResult]]
    ) -> None:
        self._idle_core_count += core_count
        self._dispatch_queue()
        error = job.exception()
        for index, image in enumerate(batch):
            if image.future.cancelled():
                continue
            if error:
                image.future.set_exception(error)
            else:
                image.future.set_result(job.result()[index])
