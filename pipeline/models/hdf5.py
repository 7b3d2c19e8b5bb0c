"""Keras's `.hdf5` layout, written from and read into NumPy arrays, with one additional group for stagefit."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from pipeline.common.errors import UserError

FORMAT_VERSION = 3
STAGEFIT_GROUP = "stagefit"
Weights = dict[str, list[np.ndarray]]
"""Arrays by layer name. They are never modified in place, so they can be shared."""
GroupWriter = Callable[[h5py.Group], None]


class CorruptCheckpointError(UserError):
    """A model file is truncated, corrupt or of another type."""


def serialize_hdf5(architecture: str, weights: Weights, write_stagefit_group: GroupWriter) -> memoryview:
    """Return the bytes of a model file. `write_stagefit_group` populates the group that Keras ignores."""
    buffer = io.BytesIO()  # the HDF5 library does not handle a full disk reliably
    with h5py.File(buffer, "w") as file:
        file.attrs["model_config"] = architecture
        weights_group = file.create_group("model_weights")
        for group in (file, weights_group):
            group.attrs.update(backend="tensorflow", keras_version=version("keras"))
        write_weights_group(weights_group, weights)
        file.create_group(STAGEFIT_GROUP).attrs["format"] = FORMAT_VERSION
        write_stagefit_group(file[STAGEFIT_GROUP])
    return buffer.getbuffer()


@contextmanager
def open_hdf5(source: Path | io.BytesIO, path: Path | None = None) -> Iterator[h5py.File]:
    """Open `source` for reading. `path` names the file that a buffer came from.

    Read and parse errors inside the context are raised as `CorruptCheckpointError`.
    """
    path = path or Path(str(source))
    if not path.is_file():
        raise UserError(f"{path} does not exist or is not a file. Give a checkpoint, such as a run's best.hdf5.")
    try:
        with h5py.File(source, "r", locking=False) as file:
            if STAGEFIT_GROUP in file and (file_format := int(file[STAGEFIT_GROUP].attrs["format"])) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {file_format}, and this stagefit reads up to {FORMAT_VERSION}. "
                    "Upgrade stagefit."
                )
            yield file
    except (OSError, KeyError, RuntimeError, ValidationError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise CorruptCheckpointError(
            f"{path} is truncated, damaged or not a checkpoint. Use another copy of it."
        ) from error


def get_member(group: h5py.Group, name: str) -> Any:
    """Return `group[name]`. Raise `KeyError` for links and external storage, which could read another file."""
    member = group
    for part in name.split("/"):
        if not isinstance(member.get(part, getlink=True), h5py.HardLink):
            raise KeyError(name)
        member = member[part]
    if isinstance(member, h5py.Dataset) and (member.external or member.is_virtual):
        raise KeyError(name)
    return member


def read_name_list(group: h5py.Group, attribute: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in group.attrs[attribute]]


def write_text_member(group: h5py.Group, name: str, text: str) -> None:
    group[name] = np.frombuffer(text.encode(errors="replace"), np.uint8)


def read_text_member(group: h5py.Group, name: str) -> str:
    return get_member(group, name)[()].tobytes().decode()


def write_weights_group(group: h5py.Group, weights: Weights) -> None:
    group.attrs["layer_names"] = np.array(list(weights), "S")
    for layer_name, arrays in weights.items():
        layer_group = group.create_group(layer_name)
        layer_group.attrs["weight_names"] = np.array([str(index) for index in range(len(arrays))], "S")
        for index, array in enumerate(arrays):
            layer_group[str(index)] = array


def read_weights_group(group: h5py.Group) -> Weights:
    weights = {}
    for layer_name in read_name_list(group, "layer_names"):
        layer_group = get_member(group, layer_name)
        weight_names = read_name_list(layer_group, "weight_names")
        weights[layer_name] = [get_member(layer_group, name)[()] for name in weight_names]
    return weights
