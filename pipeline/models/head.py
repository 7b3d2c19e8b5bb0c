"""The layers from a backbone's outputs to the embedding, and from the embedding to the model's outputs.

Every layer here except the last has `layer_names.HEAD_PREFIX`, which distinguishes it from the backbone.
"""

from typing import Any

from pipeline.config import Config
from pipeline.models import layer_names
from pipeline.models.patch_head import build_patch_summary
from pipeline.models.registry import has_patch_head
from pipeline.tasks import Task
from pipeline.tasks.objectives import HuberObjective, Objective, SigmoidObjective


def build_pooled_embedding(layers: Any, backbone_output: Any, pooling: str) -> tuple[Any, list[Any]]:
    """Return the backbone's last output pooled to (batch, features), and the feature map that was pooled."""
    feature_map, vectors = _build_pooling(layers, backbone_output, pooling, layer_names.HEAD_PREFIX.removesuffix("_"))
    return _concatenate_vectors(layers, vectors, layer_names.JOINED), [feature_map]


def build_tapped_embedding(layers: Any, output_by_block: dict[int, Any], pooling: str) -> tuple[Any, list[Any]]:
    """Return the concatenated taps of the given blocks, as (batch, features), and the feature map of each."""
    taps = [_build_tap(layers, x, pooling, layer_names.get_tap_name(block)) for block, x in output_by_block.items()]
    embedding = _concatenate_vectors(layers, [vector for vector, _ in taps], layer_names.JOINED)
    return embedding, [feature_map for _, feature_map in taps]


def _build_tap(layers: Any, x: Any, pooling: str, name: str) -> tuple[Any, Any]:
    """Return a block's pooled output with each channel's spatial deviation, which captures texture, and its map."""
    is_sequence = len(x.shape) == 3
    if is_sequence:  # a transformer's activations grow with depth, and only its last block is normalized
        x = layers.LayerNormalization(epsilon=1e-6, center=False, scale=False, name=f"{name}_norm")(x)
    patches, vectors = _build_pooling(layers, x, pooling, name)
    average_pooling = layers.GlobalAveragePooling1D if is_sequence else layers.GlobalAveragePooling2D
    # Half the mean absolute deviation, since no built-in layer takes a square root.
    mean = average_pooling(keepdims=True, name=layer_names.get_mean_name(name))(patches)
    centered = layers.Subtract(name=f"{name}_centred")([patches, mean])
    positive_part = layers.ReLU(name=f"{name}_above")(centered)
    deviation = average_pooling(name=f"{name}_spread")(positive_part)
    return _concatenate_vectors(layers, [*vectors, deviation], name), patches


def _build_pooling(layers: Any, x: Any, pooling: str, name: str) -> tuple[Any, list[Any]]:
    """Return `x` without any class token, and the vectors that `pooling` selects."""
    if len(x.shape) == 4:
        pooling_class = layers.GlobalMaxPooling2D if pooling == "max" else layers.GlobalAveragePooling2D
        return x, [pooling_class(name=f"{name}_pool")(x)]
    vectors = []
    if pooling.startswith("token"):
        token = layers.Cropping1D((0, x.shape[1] - 1), name=f"{name}_token")(x)
        vectors.append(layers.Flatten(name=f"{name}_token_flat")(token))
    patches = layers.Cropping1D((1, 0), name=f"{name}_patches")(x)
    if pooling != "token":
        pooling_class = layers.GlobalMaxPooling1D if pooling == "max" else layers.GlobalAveragePooling1D
        vectors.append(pooling_class(name=f"{name}_pool")(patches))
    return patches, vectors


def _concatenate_vectors(layers: Any, vectors: list[Any], name: str) -> Any:
    return layers.Concatenate(name=name)(vectors) if len(vectors) > 1 else vectors[0]


def build_head(layers: Any, embedding: Any, feature_maps: list[Any], config: Config, task: Task) -> Any:
    """Return the model's outputs, (batch, outputs). A head whose kind or size is unresolved is built linear."""
    model_config = config.model
    x = layers.Dropout(0.0, name=layer_names.POOL_DROPOUT)(embedding)  # each stage sets its own rate
    if has_patch_head(config):
        x = layers.Concatenate(name="head_patch_joined")([x, build_patch_summary(layers, feature_maps, config)])
    elif model_config.head == "kernel" and model_config.centres != "auto":
        x = _build_kernel_features(layers, x, model_config.centres)
    elif model_config.hidden_units:
        x = layers.Dense(model_config.hidden_units, activation="relu", name=layer_names.HIDDEN)(x)
    x = layers.Dropout(model_config.dropout, name=layer_names.DROPOUT)(x)
    logits = layers.Dense(
        len(task.classes),
        # Small, so that the initial loss is ln(classes) at any feature scale.
        kernel_initializer={"class_name": "RandomNormal", "config": {"stddev": 0.001}},
        kernel_regularizer={"class_name": "L2", "config": {"l2": model_config.l2}} if model_config.l2 else None,
        name=layer_names.LOGITS,
    )(x)
    scale, offset = task.objective.get_output_scale_and_offset()
    scaled_logits = layers.Rescaling(scale, offset, name=layer_names.TEMPERATURE)(logits)
    return build_output_layers(layers, scaled_logits, task.objective)


def _build_kernel_features(layers: Any, x: Any, center_count: int) -> Any:
    """Return exp(cosine - 1) between the standardized embedding and each center."""
    x = layers.BatchNormalization(
        epsilon=1e-12, center=False, scale=False, trainable=False, name=layer_names.STANDARDIZE
    )(x)
    x = layers.UnitNormalization(name=layer_names.UNIT_NORM)(x)
    return layers.Dense(
        center_count, "exponential", kernel_initializer="zeros", trainable=False, name=layer_names.KERNEL
    )(x)


def build_output_layers(layers: Any, scaled_logits: Any, objective: Objective) -> Any:
    """Apply `objective.compute_outputs` as layers without weights."""
    if isinstance(objective, HuberObjective):
        span = objective.high - objective.low
        low = objective.low - objective.output_offset
        fraction = layers.Rescaling(1 / span, -low / span, name=layer_names.RANGE_FRACTION)(scaled_logits)
        clipped = layers.ReLU(max_value=1.0, name=layer_names.CLIP)(fraction)
        return layers.Rescaling(span, low, name=layer_names.OUTPUT)(clipped)
    if isinstance(objective, SigmoidObjective):
        return layers.Activation("sigmoid", name=layer_names.OUTPUT)(scaled_logits)
    return layers.Softmax(name=layer_names.OUTPUT)(scaled_logits)
