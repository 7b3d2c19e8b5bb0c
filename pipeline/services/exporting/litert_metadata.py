"""LiteRT exports with TFLite metadata (schema 1.0.0), which MediaPipe Tasks requires.

The metadata is a flatbuffer inside the model. The files that it names are in a ZIP archive appended to the model.
"""

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import flatbuffers
import numpy as np

from pipeline.graph.backends.litert_writer import is_quantizable, replace_dense_with_conv, serialize_litert
from pipeline.graph.ir import DEFAULT_OUTPUT, INPUT_NAME, Graph

_DESCRIPTION_FILE = "stagefit.json"
_LABELS_FILE = "labels.txt"
_THRESHOLDS_FILE = "thresholds.csv"

# The schema's enumeration values and union tags.
_FILE_TYPES = {_DESCRIPTION_FILE: 1, _LABELS_FILE: 2, _THRESHOLDS_FILE: 4}
_FEATURE_PROPERTIES = 1
_IMAGE_PROPERTIES = 2
_RGB = 1
_NORMALIZATION = 1
_SCORE_CALIBRATION = 2
_SCORE_THRESHOLDING = 3
_INVERSE_LOGISTIC = 2

type _Table = dict[int, Any]
"""A flatbuffer table, as its values by field index. An int is a byte, and a NumPy array is a vector of scalars."""


def serialize_litert_export(graph: Graph, description: Mapping[str, Any], int8: bool) -> bytes:
    """Return a model with a batch size of 1 and metadata, using only operator versions that TFLite 2.14 has.

    `description` is the content of the export's JSON file, and has at least the keys of `Predictor.describe_outputs`.
    """
    if int8:
        graph = replace_dense_with_conv(graph, is_quantizable)
    return serialize_with_metadata(graph, description, lambda metadata: serialize_litert(graph, 1, int8, metadata))


def serialize_with_metadata(graph: Graph, description: Mapping[str, Any], serialize: Callable[[bytes], bytes]) -> bytes:
    """Call `serialize` with the metadata flatbuffer of `graph`, and append the associated files to its result."""
    files = {
        _DESCRIPTION_FILE: json.dumps(description, indent=1),
        _LABELS_FILE: "".join(f"{' '.join(name.splitlines())}\n" for name in description["classes"]),
    }
    thresholds = _get_output_thresholds(description)
    if thresholds:
        # Scale 1, slope 1 and offset 0 leave a score unchanged. A score below the fourth column becomes 0.
        files[_THRESHOLDS_FILE] = "\n".join(f"1,1,0,{threshold:.9g}" for threshold in thresholds)

    output_names = {tensor: name for name, tensor in graph.outputs.items()}
    outputs = [_describe_output(name, description["rule"], thresholds) for name in output_names.values()]
    subgraph = {2: [_describe_input()], 3: outputs}  # SubGraphMetadata: input and output tensor metadata
    # ModelMetadata: name, subgraph_metadata, associated_files, min_parser_version
    model = {0: "stagefit", 3: [subgraph], 6: [_describe_file(_DESCRIPTION_FILE)], 7: "1.0.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_write_object(builder, model), b"M001")

    stream = io.BytesIO(serialize(bytes(builder.Output())))
    stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream, "w") as archive:  # uncompressed, since readers map the files into memory
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return stream.getvalue()


def _get_output_thresholds(description: Mapping[str, Any]) -> list[float]:
    """Return each output's threshold, or none if the decision rule is not one independent threshold per output."""
    if description["task"] == "multi":
        return [description["thresholds"][name] for name in description["classes"]]
    if description["task"] == "anomaly":
        threshold = description["thresholds"][description["classes"][1]]
        return [1 - threshold, threshold]
    return []


def _describe_input() -> _Table:
    content = {0: _IMAGE_PROPERTIES, 1: {0: _RGB}}
    normalization = {0: _NORMALIZATION, 1: {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}}  # mean, std
    statistics = {0: np.full(1, 255, np.float32), 1: np.zeros(1, np.float32)}  # max, min
    # TensorMetadata: name, description, content, process_units, stats
    return {0: INPUT_NAME, 1: "RGB pixels from 0 to 255.", 3: content, 4: [normalization], 5: statistics}


def _describe_output(name: str, rule: str, thresholds: list[float]) -> _Table:
    # TensorMetadata: name (0), description (1), content (3), process_units (4), associated_files (6)
    tensor: _Table = {0: name, 3: {0: _FEATURE_PROPERTIES, 1: {}}}
    if name != DEFAULT_OUTPUT:
        return tensor
    tensor |= {1: rule, 6: [_describe_file(_LABELS_FILE)]}
    if thresholds:
        calibration = {0: _SCORE_CALIBRATION, 1: {0: _INVERSE_LOGISTIC}}
        thresholding = {0: _SCORE_THRESHOLDING, 1: {0: min(thresholds) / 2}}  # drops the scores that became 0
        tensor[4] = [calibration, thresholding]
        tensor[6].append(_describe_file(_THRESHOLDS_FILE))
    return tensor


def _describe_file(name: str) -> _Table:
    return {0: name, 2: _FILE_TYPES[name]}  # AssociatedFile: name, type


def _write_object(builder: flatbuffers.Builder, value: str | np.ndarray | list[_Table] | _Table) -> int:
    """Write a string, vector or table after its children, and return its offset."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        element_offsets = [_write_object(builder, element) for element in value]
        builder.StartVector(4, len(value), 4)
        for offset in reversed(element_offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {index: _write_object(builder, x) for index, x in value.items() if not isinstance(x, int | float)}
    builder.StartObject(max(value, default=-1) + 1)
    for index, field in value.items():
        if index in offsets:
            builder.PrependUOffsetTRelativeSlot(index, offsets[index], 0)
        elif isinstance(field, float):
            builder.PrependFloat32Slot(index, field, 0)
        else:
            builder.PrependUint8Slot(index, field, 0)
    return builder.EndObject()
