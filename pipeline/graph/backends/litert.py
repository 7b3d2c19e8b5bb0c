"""Execution of a LiteRT model, which needs no TensorFlow."""

import ctypes
import math
import threading
import weakref

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from pipeline.common.parallel import CPU_COUNT, call_after_fork
from pipeline.graph.ir import RunFunction

# Each interpreter holds a copy of the weights.
_MAX_INTERPRETER_COUNT = 8
_MAX_POOL_BYTES = 2**30


def create_interpreter(content: bytes, thread_count: int) -> RunFunction:
    """Load a serialized model. The function returned is not thread-safe."""
    interpreter = Interpreter(model_content=content, num_threads=thread_count)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    # The signature names the outputs. Its runner must not be kept: `invoke` refuses to run while one exists.
    output_details = interpreter.get_signature_runner().get_output_details()
    output_indices = {name: details["index"] for name, details in output_details.items()}

    def run_batch(batch: np.ndarray) -> dict[str, np.ndarray]:
        interpreter.tensor(input_index)()[...] = batch
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in output_indices.items()}

    return run_batch


def create_interpreter_pool(content: bytes) -> RunFunction:
    """Return a thread-safe function for throughput. One interpreter per core is faster than one that uses all cores."""
    pool_size = min(CPU_COUNT, _MAX_INTERPRETER_COUNT, max(1, _MAX_POOL_BYTES // len(content)))
    return InterpreterPool(content, pool_size, math.ceil(CPU_COUNT / pool_size)).run_batch


class InterpreterPool:
    """Up to `size` interpreters of one model, created on first use. It is thread-safe and survives a fork."""

    def __init__(self, content: bytes, size: int, thread_count: int) -> None:
        self._content = content
        self._size = size
        self._thread_count = thread_count
        self._interpreters: list[RunFunction] = []
        self._idle_interpreters: list[RunFunction] = []
        self._semaphore = threading.Semaphore(size)
        _live_pools.add(self)

    def run_batch(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        with self._semaphore:
            try:
                interpreter = self._idle_interpreters.pop()
            except IndexError:
                interpreter = create_interpreter(self._content, self._thread_count)
                self._interpreters.append(interpreter)
            try:
                return interpreter(batch)
            finally:
                self._idle_interpreters.append(interpreter)

    def reset_after_fork(self) -> None:
        """Keep only the idle interpreters without worker threads, whose weights stay shared with the parent."""
        self._semaphore = threading.Semaphore(self._size)
        if self._thread_count > 1:
            # A deliberate leak, even at exit: their destructors would wait for threads that the child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._interpreters))
            self._idle_interpreters = []
        self._interpreters = list(self._idle_interpreters)


def _reset_live_pools() -> None:
    for pool in _live_pools:
        pool.reset_after_fork()


_live_pools: weakref.WeakSet[InterpreterPool] = weakref.WeakSet()
call_after_fork(_reset_live_pools)
