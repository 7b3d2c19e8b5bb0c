"""Detection of CPU features and GPUs."""

import ctypes
import functools
import os
import platform
import shutil
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from pipeline.common.parallel import CPU_COUNT

_INT8_DOT_PRODUCTS = {"avx512vnni", "avxvnni", "asimddp"}


@functools.cache
def get_cpu_features() -> frozenset[str]:
    """Return feature names in lower case, without underscores. Linux lists some that NumPy does not detect."""
    cpuinfo = Path("/proc/cpuinfo")
    linux_features = cpuinfo.read_text().split() if cpuinfo.exists() else []
    numpy_features = [name for name, is_present in __cpu_features__.items() if is_present]
    return frozenset(name.lower().replace("_", "") for name in {*linux_features, *numpy_features})


def has_int8_dot_product() -> bool:
    """Return whether the CPU has 8-bit dot product instructions, without which int8 is no faster than float32."""
    return not _INT8_DOT_PRODUCTS.isdisjoint(get_cpu_features())


def has_bfloat16() -> bool:
    """Return whether TensorFlow would use the CPU's native bfloat16 instructions."""
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and "avx512bf16" in get_cpu_features()


@functools.cache
def list_gpus() -> list[str]:
    """Return the names of the GPUs that TensorFlow can use. Every other module asks this function."""
    if not _may_have_gpu():  # avoids importing TensorFlow on most machines
        return []
    from pipeline.graph.backends.tensorflow import list_gpu_names

    return list_gpu_names()


def _may_have_gpu() -> bool:
    """Return False only if TensorFlow cannot have a GPU: through CUDA, ROCm or a device plugin such as Metal's."""
    if _has_nvidia_driver() and not _get_gpu_disabled_reason():
        return True
    return Path("/dev/kfd").exists() or any(Path(sysconfig.get_path("purelib")).glob("tensorflow-plugins/*"))


def _has_nvidia_driver() -> bool:
    """Containers and Jetson boards may have the library that TensorFlow loads without having nvidia-smi."""
    if shutil.which("nvidia-smi"):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def has_gpu() -> bool:
    return bool(list_gpus())


def describe_device() -> str:
    """Return a sentence that names the compute device and, if an NVIDIA driver is installed but unused, the reason."""
    if names := list_gpus():
        gpus = "the GPU" if len(names) == 1 else f"{len(names)} GPUs"
        return f"Using {gpus} ({', '.join(sorted(set(names)))})."
    cores = "1 core" if CPU_COUNT == 1 else f"{CPU_COUNT} cores"
    text = f"Using the CPU ({cores})"
    if _has_nvidia_driver():
        return f"{text} and not the NVIDIA GPU, because {_get_gpu_disabled_reason() or _diagnose_gpu_failure()}."
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return f"{text}; only NVIDIA GPUs are supported."
    return f"{text}."


def _get_gpu_disabled_reason() -> str | None:
    if sys.platform == "win32":
        return "TensorFlow cannot use one on Windows itself; it can in WSL 2"
    return "CUDA_VISIBLE_DEVICES hides it" if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else None


def _diagnose_gpu_failure() -> str:
    if not any(package.name.startswith("nvidia-cudnn") for package in distributions()):
        return 'TensorFlow cannot open it, and its CUDA libraries are not installed: pip install "tensorflow[and-cuda]"'
    return "TensorFlow cannot open it; STAGEFIT_DEBUG=1 TF_CPP_MIN_LOG_LEVEL=0 shows its reasons"
