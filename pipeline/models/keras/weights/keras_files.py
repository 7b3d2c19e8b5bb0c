"""Weights from Keras 2 and 3 files, matched to a model's layers by structure. Only arrays are read: no code runs."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np

from pipeline.common.errors import Setting, UserError
from pipeline.models import layer_names
from pipeline.models.architecture_json import index_layers
from pipeline.models.hdf5 import Weights, get_member, open_hdf5, read_name_list
from pipeline.models.registry import AUTO_BACKBONES, BACKBONES

_MAX_WEIGHTS_BYTES = 2**33
_MAX_CONFIG_BYTES = 2**24
_ATTENTION_PROJECTIONS = ("query_dense", "key_dense", "value_dense", "output_dense")  # in the order of the weights


class _StoredLayer(NamedTuple):
    name: str
    arrays: list[Any]
    """HDF5 datasets while the file is open, then float32 arrays."""


class _LayerGroup(NamedTuple):
    """The model's and the file's layers of one kind, paired by position."""

    kind: str
    model_layers: list[keras.Layer]
    stored_layers: list[_StoredLayer]


def infer_model_settings(path: Path) -> dict[str, Any]:
    """Return the settings that may be `auto`, as the layers of a stagefit `.keras` export imply them.

    The result is empty for any other file.
    """
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            model_config = json.loads(file.read(_MAX_CONFIG_BYTES))
        if model_config["config"]["name"] != layer_names.MODEL:
            return {}
        layers = {name: layer["config"] for name, layer in index_layers(model_config).items()}
        _, height, width, _ = layers[layer_names.INPUT]["batch_shape"]
        tap_matches = (re.fullmatch(rf"{layer_names.TAP_PREFIX}(\d+)", name) for name in layers)
        settings = {
            "data.size": height if height == width else [height, width],
            "model.taps": [int(match[1]) for match in tap_matches if match],
            "model.head": "kernel" if layer_names.KERNEL in layers else "linear",
            "model.centres": layers.get(layer_names.KERNEL, {}).get("units", "auto"),
        }
        if "embedding" in layers:
            backbone_by_width = {BACKBONES[name].options["width"]: name for name in AUTO_BACKBONES}
            settings["model.backbone"] = backbone_by_width[layers["embedding"]["output_shape"][-1]]
        return settings
    except OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError:  # `_read_stored_layers` reports the cause
        return {}


def match_keras_weights(path: Path, layers: list[keras.Layer]) -> Weights:
    """Return weights from `path` for `layers`, which are in model order.

    The last layer's width may differ, and the file may have no head.
    """
    if settings := infer_model_settings(path):
        return _match_by_name(path, layers, settings)
    groups_in_file_order = _group_by_kind(layers, _read_stored_layers(path, use_layer_names=False))
    # A partly frozen, nested model is saved out of order, but its automatic names count up in order of creation.
    groups_in_creation_order = [_sort_by_auto_name(group) for group in groups_in_file_order]
    groups = min(groups_in_file_order, groups_in_creation_order, key=lambda groups: len(list(_find_mismatches(groups))))
    if mismatch := next(_find_mismatches(groups), None):
        raise UserError(
            f"{path} does not fit this model: {mismatch}.\nSet model.backbone and model.hidden_units to the file's."
        )
    return {
        layer.name: stored.arrays for group in groups for layer, stored in zip(group.model_layers, group.stored_layers)
    }


def find_mismatch_by_name(layers: list[keras.Layer], weights: Weights) -> str | None:
    """Describe the first of `layers` that is missing from `weights` or has other shapes there, if any."""
    for layer in layers:
        if layer.name not in weights:
            return f"its layer {layer.name!r} is missing"
        if mismatch := _describe_shape_mismatch(layer, _StoredLayer(layer.name, weights[layer.name])):
            return mismatch
    return None


def _read_stored_layers(path: Path, use_layer_names: bool) -> list[_StoredLayer]:
    """Return each layer that has weights, with nested models flattened."""
    size_error = UserError(f"{path} holds over 8 GiB of weights, far more than any of stagefit's models.")
    source: Path | io.BytesIO = path
    if path.suffix.lower() == ".keras" and zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.getinfo("model.weights.h5").file_size > _MAX_WEIGHTS_BYTES:
                    raise size_error
                source = io.BytesIO(archive.read("model.weights.h5"))
        except KeyError, zipfile.BadZipFile:
            raise UserError(f"{path} is damaged or holds no weights. Use another copy of it.") from None
    with open_hdf5(source, path) as file:
        root = get_member(file, "model_weights") if "model_weights" in file else file
        is_legacy = "layer_names" in root.attrs
        layers = _list_legacy_layers(root) if is_legacy else _list_keras3_layers(root, use_layer_names)
        if sum(dataset.nbytes for layer in layers for dataset in layer.arrays) > _MAX_WEIGHTS_BYTES:
            raise size_error
        return [
            _StoredLayer(name, [np.asarray(dataset[()], np.float32) for dataset in datasets])
            for name, datasets in layers
            if datasets
        ]


def _list_legacy_layers(root: h5py.Group) -> list[_StoredLayer]:
    datasets_by_layer = defaultdict(list)
    for group_name in read_name_list(root, "layer_names"):
        group = get_member(root, group_name)
        for weight_path in read_name_list(group, "weight_names"):
            # A nested model's weights share one group, and only their paths distinguish the layers.
            layer_name = weight_path.split("/")[-2] if "/" in weight_path else group_name
            datasets_by_layer[group_name, layer_name].append(get_member(group, weight_path))
    return [_StoredLayer(layer_name, datasets) for (_, layer_name), datasets in datasets_by_layer.items()]


def _list_keras3_layers(model_group: h5py.Group, use_layer_names: bool = False) -> list[_StoredLayer]:
    """Name each layer by its group, which is its class and an index, or with `use_layer_names` by its own name."""
    stored_layers = []
    layer_groups = get_member(model_group, "layers")
    for group_name in sorted(layer_groups, key=layer_names.parse_auto_name):
        layer_group = get_member(layer_groups, group_name)
        if "layers" in layer_group:
            stored_layers += _list_keras3_layers(layer_group)
        elif "vars" in layer_group:
            paths = [f"{name}/vars" for name in _ATTENTION_PROJECTIONS if name in layer_group] or ["vars"]
            variable_groups = [get_member(layer_group, path) for path in paths]
            datasets = [get_member(group, str(index)) for group in variable_groups for index in range(len(group))]
            name = str(get_member(layer_group, "vars").attrs["name"]) if use_layer_names else group_name
            stored_layers.append(_StoredLayer(name, datasets))
    return stored_layers


def _infer_layer_kind(first_weight_shape: tuple[int, ...]) -> str:
    if len(first_weight_shape) == 4:
        return "depthwise convolution" if first_weight_shape[3] == 1 else "convolution"
    return {1: "normalization", 2: "dense"}.get(len(first_weight_shape), "other")


def _group_by_kind(model_layers: list[keras.Layer], stored_layers: list[_StoredLayer]) -> list[_LayerGroup]:
    """Group both lists by kind of layer. Dense layers are omitted unless both have some, since a head is optional."""
    groups: dict[str, _LayerGroup] = {}
    for layer in model_layers:
        kind = _infer_layer_kind(layer.weights[0].shape)
        groups.setdefault(kind, _LayerGroup(kind, [], [])).model_layers.append(layer)
    for stored in stored_layers:
        kind = _infer_layer_kind(stored.arrays[0].shape)
        groups.setdefault(kind, _LayerGroup(kind, [], [])).stored_layers.append(stored)
    return [group for group in groups.values() if group.kind != "dense" or (group.model_layers and group.stored_layers)]


def _sort_by_auto_name(group: _LayerGroup) -> _LayerGroup:
    if group.kind == "dense":
        return group
    return _LayerGroup(
        group.kind,
        sorted(group.model_layers, key=lambda layer: layer_names.parse_auto_name(layer.name)),
        sorted(group.stored_layers, key=lambda layer: layer_names.parse_auto_name(layer.name)),
    )


def _match_by_name(path: Path, layers: list[keras.Layer], settings: dict[str, Any]) -> Weights:
    weights = {layer.name: layer.arrays for layer in _read_stored_layers(path, use_layer_names=True)}
    model_has_kernel_head = any(layer.name == layer_names.KERNEL for layer in layers)
    if (layer_names.KERNEL in weights) != model_has_kernel_head:  # a head of the other kind must be solved again
        layers = [layer for layer in layers if not layer_names.is_head_layer(layer.name)]
    if mismatch := find_mismatch_by_name(layers, weights):
        message = t"{path} does not fit this model: {mismatch}.\nUse the config that it was trained with, and"
        for key, value in settings.items():
            message += t" {Setting(key, value)}"
        raise UserError(message)
    return {layer.name: weights[layer.name] for layer in layers}


def _find_mismatches(groups: list[_LayerGroup]) -> Iterator[str]:
    for kind, model_layers, stored_layers in groups:
        for layer, stored in zip(model_layers, stored_layers):
            if mismatch := _describe_shape_mismatch(layer, stored):
                yield mismatch
        if len(model_layers) != len(stored_layers):
            yield f"it has {len(stored_layers)} {kind} layers, and the model has {len(model_layers)}"


def _describe_shape_mismatch(layer: keras.Layer, stored: _StoredLayer) -> str | None:
    actual = [array.shape for array in stored.arrays]
    expected = [tuple(variable.shape) for variable in layer.weights]
    compared_axes = slice(-1) if layer.name == layer_names.LOGITS else slice(None)  # the class count may differ
    if [shape[compared_axes] for shape in actual] == [shape[compared_axes] for shape in expected]:
        return None
    return f"its layer {stored.name!r} has the shapes {actual}, but {layer.name!r} needs {expected}"
