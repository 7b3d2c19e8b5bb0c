"""Isolating the global state of Keras, TensorFlow and the random generators between stagefit and its caller."""

import json
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.common.errors import UserError

_KERAS_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


@contextmanager
def isolate_keras_state() -> Iterator[None]:
    """Reset Keras to its defaults inside the context, and restore seeds, random states and settings on exit.

    Keras is not imported for this unless its configuration file changes a setting.
    """
    file_settings = _read_keras_json()
    if "keras" in sys.modules:
        backend = sys.modules["keras"].config.backend()
    else:
        backend = os.environ.get("KERAS_BACKEND") or file_settings.get("backend", "tensorflow")
    if backend != "tensorflow":
        raise UserError(
            f"Keras's back end is {backend} in this process, and stagefit trains with TensorFlow. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported, or run the stagefit command, which sets it for itself."
        )
    with ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        file_changes_defaults = any(file_settings.get(name, value) != value for name, value in _KERAS_DEFAULTS.items())
        if "keras" in sys.modules or file_changes_defaults:
            import keras

            for name, value in _KERAS_DEFAULTS.items():
                setter = getattr(keras.config, f"set_{name}")
                cleanup.callback(setter, getattr(keras.config, name)())
                setter(value)
        previous_state = _swap_global_state(_GlobalState({}, None, None))
        cleanup.callback(_swap_global_state, previous_state)
        yield


def _read_keras_json() -> dict[str, object]:
    with suppress(OSError, ValueError, RuntimeError):
        return json.loads(Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser().read_bytes())
    return {}


class _GlobalState(NamedTuple):
    keras_state: dict[str, object]
    """Keras's seed, dtype policy and layer name counters."""
    tensorflow_seed: int | None
    tensorflow_rng: random.Random | None


def _swap_global_state(new_state: _GlobalState) -> _GlobalState:
    """Install `new_state` in the libraries that are loaded, and return their previous state.

    Neither library has a public way to read its seed.
    """
    previous_state = _GlobalState({}, None, None)
    if keras_module := sys.modules.get("keras.src.backend.common.global_state"):
        keras_state = vars(keras_module.GLOBAL_STATE_TRACKER)
        previous_state.keras_state.update(keras_state)
        keras_state.clear()
        keras_state.update(new_state.keras_state)
    if eager_module := sys.modules.get("tensorflow.python.eager.context"):
        context = eager_module.context()
        previous_state = _GlobalState(previous_state.keras_state, context._seed, getattr(context, "_rng", None))
        eager_module.set_global_seed(new_state.tensorflow_seed)
        context._rng = new_state.tensorflow_rng or context._rng
    return previous_state
