"""Broadcasting the chief's checkpoint. The other workers never read the run directory, so no disk is shared."""

import tempfile
from pathlib import Path

from pipeline.common.errors import UserError
from pipeline.runs.checkpoint import Checkpoint, read_checkpoint
from pipeline.training.gradient.distributed import get_distributed_context

_CHECKPOINT_TAG = b"C"
_ERROR_TAG = b"E"


def broadcast_checkpoint(checkpoint: Checkpoint) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "last.hdf5")
        checkpoint.write(path)
        get_distributed_context().broadcast_bytes(_CHECKPOINT_TAG + path.read_bytes())


def broadcast_error(error: UserError) -> None:
    get_distributed_context().broadcast_bytes(_ERROR_TAG + str(error).encode(errors="replace"))


def receive_checkpoint() -> Checkpoint:
    """Return the chief's checkpoint, or raise the error that it broadcast."""
    message = get_distributed_context().broadcast_bytes(b"")
    if message.startswith(_ERROR_TAG):
        raise UserError(f"The chief stopped: {message.removeprefix(_ERROR_TAG).decode()}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "last.hdf5")
        path.write_bytes(message.removeprefix(_CHECKPOINT_TAG))
        return read_checkpoint(path)
