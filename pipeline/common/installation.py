"""The error for a command that the prediction-only installation cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.common.errors import UserError

# The modules of the packages that requirements.txt has and requirements-predict.txt omits.
TRAINING_MODULES = frozenset({
    "cv2", "huggingface_hub", "imutils", "jinja2", "keras", "matplotlib", "openpyxl", "pyarrow", "safetensors", "scipy",
    "sklearn", "tensorflow", "threadpoolctl",
})  # fmt: skip


@contextmanager
def report_missing_packages() -> Iterator[None]:
    """Raise a `UserError` instead of the `ModuleNotFoundError` for one of `TRAINING_MODULES`."""
    try:
        yield
    except ModuleNotFoundError as error:
        module_name = (error.name or "").partition(".")[0]
        if module_name not in TRAINING_MODULES:
            raise
        raise UserError(
            f"This needs the module {module_name}, which is not installed. The prediction-only installation runs "
            "predict, serve and pipeline.load. For the rest, run this in stagefit's source directory: pip install ."
        ) from None
