"""The environment variables that configure TensorFlow and other libraries, most of which read them on import."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.common.logging import logger
from pipeline.common.parallel import CPU_COUNT


def get_default_environment() -> dict[str, str]:
    """Return the value that each variable should have unless the user has set it."""
    variables = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_THREAD_TIMEOUT": "16",  # an idle thread sleeps after 2**16 cycles, and does not spin for 2**26
    }
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow disables oneDNN without AVX-512, although it is faster there too.
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
    host_cpu_count = os.process_cpu_count() or 1
    if host_cpu_count > CPU_COUNT:
        # Under a CPU quota, TensorFlow, BLAS and OpenCV would each start a thread for every core of the host.
        variables["TF_NUM_INTRAOP_THREADS"] = str(CPU_COUNT)
        variables["TF_NUM_INTEROP_THREADS"] = str(max(CPU_COUNT, 2))
        variables["OMP_NUM_THREADS"] = str(CPU_COUNT)
        variables["OPENCV_FOR_THREADS_NUM"] = str(CPU_COUNT)
    return variables


def apply_default_environment() -> None:
    """Set the unset variables for the rest of the process. Call it before NumPy and TensorFlow are imported."""
    for name, value in get_default_environment().items():
        os.environ.setdefault(name, value)


def warn_if_onednn_is_disabled() -> None:
    """TensorFlow reads TF_ENABLE_ONEDNN_OPTS once, so the value has no effect if the host imported it earlier."""
    platform_module = sys.modules.get("tensorflow.python.util._pywrap_util_port")
    if platform_module and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and not platform_module.IsMklEnabled():
        logger.warning(
            "TensorFlow was imported without oneDNN, so training is slower than the command line's and rounds "
            "differently. Set the environment variable TF_ENABLE_ONEDNN_OPTS=1 before importing TensorFlow or Keras."
        )


@contextmanager
def use_default_environment() -> Iterator[None]:
    """Set the unset variables inside the block, then restore `os.environ`.

    That also reverts the variables that TensorFlow, OpenCV and scikit-learn set when they are imported.
    """
    previous_variables = dict(os.environ)
    apply_default_environment()
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_variables.keys():
            del os.environ[name]
        for name, value in previous_variables.items():
            if os.environ.get(name) != value:
                os.environ[name] = value
