"""Batched execution of a graph: in LiteRT on a CPU, and in TensorFlow for GPUs, XLA and reduced precision."""

import functools
import math
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np

from pipeline.common.parallel import CPU_COUNT, call_after_fork
from pipeline.graph.backends.litert import InterpreterPool, create_interpreter_pool
from pipeline.graph.backends.litert_writer import serialize_litert
from pipeline.graph.ir import DEFAULT_OUTPUT, Graph, RunFunction
from pipeline.graph.winograd import apply_winograd

_CACHE_VERSION = 3  # increment when a change in this package alters results
MAX_BATCH_SIZE = 32
_MIN_WEIGHT_REUSE = 256  # multiplications per weight and batch; with fewer, a core is memory-bound
_MIN_MACS_PER_THREAD = 10**7  # with fewer, synchronizing a thread costs more than it saves
_MAX_THREAD_COUNT = 16  # for one image
_MIN_SHARED_MAC_COUNT = 10**8  # so that a head does not displace its backbone

type Inputs = Sequence[np.ndarray] | np.ndarray

_compile_lock = threading.Lock()
_shared_functions: dict[str, RunFunction] | None = None
"""Inside `share_compiled_graphs`, the last large graph that was compiled, by its cache key."""


@contextmanager
def share_compiled_graphs() -> Iterator[None]:
    """Inside the block, consecutive runners of one backbone share its interpreters, which are slow to create."""
    global _shared_functions
    _shared_functions = {}
    try:
        yield
    finally:
        _shared_functions = None


class GraphRunner:
    """Runs a graph at one fixed batch size, so an image's result is bit-identical whatever else is in its batch.

    It computes in the calling thread, and is thread-safe. The runtime is loaded on first use.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        int8: bool = False,
        precision: str = "float32",
        xla: bool = False,
        gpu: bool = False,
        max_gpu_batch_size: int = MAX_BATCH_SIZE,
    ) -> None:
        self.graph = graph
        self.on_gpu = gpu and not int8
        self.batch_size = min(max_gpu_batch_size, MAX_BATCH_SIZE) if self.on_gpu else _select_cpu_batch_size(graph)
        self._int8 = int8
        self._precision = precision
        self._xla = xla
        self._uses_tensorflow = not int8 and (gpu or xla or precision != "float32")
        self._run_functions: dict[bool, RunFunction] = {}

    @functools.cached_property
    def cache_key(self) -> list[Any]:
        """Everything that determines a result, besides the input."""
        if self._uses_tensorflow:
            runtime = [version("tensorflow"), self._precision, self._xla]
        else:
            runtime = [version("ai-edge-litert"), self._int8]
        device = "gpu" if self.on_gpu else platform.machine()
        return [_CACHE_VERSION, self.graph.compute_digest(), self.batch_size, device, runtime]

    def compute_outputs(self, inputs: Inputs, unbatched: bool = False) -> dict[str, np.ndarray]:
        """Return every output by name, as float32 (len(inputs), *output shape).

        With `unbatched`, each input runs alone on several cores, with no padding. That has the lowest latency, but its
        rounding may differ on some processors, so its results must not be cached.
        """
        batch_size = 1 if unbatched else self.batch_size
        outputs = {
            name: np.empty((len(inputs), *tensor.shape[1:]), np.float32) for name, tensor in self.graph.outputs.items()
        }
        for start in range(0, len(inputs), batch_size):
            batch_inputs = inputs[start : start + batch_size]
            count = len(batch_inputs)
            batch = np.zeros((batch_size, *self.graph.input.shape[1:]), np.float32)
            for row, values in zip(batch, batch_inputs):
                row[...] = values.reshape(row.shape)
            for name, values in self._get_run_function(unbatched)(batch).items():
                outputs[name][start : start + count] = values[:count]
        return outputs

    def compute_output(self, inputs: Inputs, name: str = DEFAULT_OUTPUT, unbatched: bool = False) -> np.ndarray:
        return self.compute_outputs(inputs, unbatched)[name]

    def _get_run_function(self, unbatched: bool) -> RunFunction:
        if unbatched not in self._run_functions:
            with _compile_lock:
                if unbatched not in self._run_functions:
                    self._run_functions[unbatched] = self._compile_unless_shared(unbatched)
        return self._run_functions[unbatched]

    def _compile_unless_shared(self, unbatched: bool) -> RunFunction:
        shared_functions = _shared_functions
        if shared_functions is None or unbatched or self.graph.mac_count < _MIN_SHARED_MAC_COUNT:
            return self._compile_graph(unbatched)
        key = repr([self.cache_key, *self.graph.outputs])  # the function returns the outputs by name
        if key not in shared_functions:
            shared_functions.clear()
            shared_functions[key] = self._compile_graph(unbatched)
        return shared_functions[key]

    def _compile_graph(self, unbatched: bool) -> RunFunction:
        batch_size = 1 if unbatched else self.batch_size
        if self._uses_tensorflow:
            from pipeline.graph.backends.tensorflow import create_tf_function

            return create_tf_function(self.graph, batch_size, self._precision, self._xla)
        # The transforms are selected for `self.batch_size` in both forms, so that they do the same arithmetic.
        graph = self.graph if self._int8 else apply_winograd(self.graph, self.batch_size)
        content = serialize_litert(graph, batch_size, self._int8)
        if not unbatched:
            return create_interpreter_pool(content)
        thread_count = min(max(self.graph.mac_count // _MIN_MACS_PER_THREAD, 1), CPU_COUNT, _MAX_THREAD_COUNT)
        return InterpreterPool(content, 1, thread_count).run_batch


def _select_cpu_batch_size(graph: Graph) -> int:
    """Return the smallest efficient batch size, which keeps a core's data in its cache and needs little padding."""
    efficient_size = _MIN_WEIGHT_REUSE * graph.weight_count / max(graph.mac_count, 1)
    return 2 ** int(math.log2(min(max(efficient_size, 1), MAX_BATCH_SIZE)))


def _replace_compile_lock() -> None:
    global _compile_lock
    _compile_lock = threading.Lock()


call_after_fork(_replace_compile_lock)
