"""Training batches through tf.data, prefetched ahead of the step that consumes them."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from pipeline.data.sampler import Sampler
from pipeline.inference.feature_store import FeatureExtractor

_PARALLEL_BATCH_COUNT = 2  # batches in progress, so that no core idles at the end of one
_PREFETCH_BATCH_COUNT = 2
# In deviations. The Huber loss has the same gradient beyond it, and an outlier's loss would look like divergence.
_MAX_TARGET_MAGNITUDE = 500

type Batch = tuple[tf.Tensor, ...]
"""Rows (batch, width), targets (batch, outputs) and sample weights (batch,)."""


@contextmanager
def stream_batches(
    sampler: Sampler, extractor: FeatureExtractor, input_spec: tf.TensorSpec, stage_index: int, steps: range
) -> Iterator[Iterator[Batch]]:
    """Yield an iterator over the batches of `steps`. A batch depends only on (seed, stage, step)."""
    batch_size = sampler.worker_batch_size
    get_pass_batches = functools.lru_cache(_PARALLEL_BATCH_COUNT)(functools.partial(sampler.get_batches, stage_index))
    semaphore = threading.Semaphore(_PARALLEL_BATCH_COUNT)
    is_closed = threading.Event()
    errors: list[Exception] = []

    def compute_batch(step: np.int64) -> tuple[np.ndarray, ...]:
        with semaphore:
            if is_closed.is_set():
                raise StopIteration
            pass_index, batch_index = divmod(int(step), sampler.steps_per_pass)
            items = get_pass_batches(pass_index)[batch_index]
            samples = [sample for sample, _ in items]
            try:
                rows = extractor.compute_rows(items)
                targets = sampler.encode_targets(samples).clip(-_MAX_TARGET_MAGNITUDE, _MAX_TARGET_MAGNITUDE)
                return rows, targets, sampler.get_sample_weights(samples)
            except Exception as error:  # TensorFlow would wrap it in an error of its own
                errors.append(error)
                is_closed.set()
                raise StopIteration from None

    @tf.autograph.experimental.do_not_convert
    def load_batch(step: tf.Tensor) -> Batch:
        tensors = tf.numpy_function(compute_batch, [step], (input_spec.dtype, tf.float32, tf.float32))
        shapes = [(batch_size, input_spec.shape[1]), (batch_size, len(sampler.task.classes)), (batch_size,)]
        return tuple(map(tf.ensure_shape, tensors, shapes))

    options = tf.data.Options()
    # `compute_batch` runs TensorFlow, so it must not occupy a shared thread.
    options.threading.private_threadpool_size = _PARALLEL_BATCH_COUNT
    options.autotune.enabled = False
    dataset = tf.data.Dataset.range(steps.start, steps.stop).map(load_batch, _PARALLEL_BATCH_COUNT)
    iterator = iter(dataset.prefetch(_PREFETCH_BATCH_COUNT).with_options(options))

    def iterate_batches() -> Iterator[Batch]:
        for _ in steps:
            try:
                yield next(iterator)
            except (StopIteration, tf.errors.OpError) as error:
                raise (errors[0] if errors else error) from None

    try:
        yield iterate_batches()
    finally:
        is_closed.set()
        for _ in range(_PARALLEL_BATCH_COUNT):  # a batch in progress must not outlive the stage's weights
            semaphore.acquire()
        semaphore.release(_PARALLEL_BATCH_COUNT)
