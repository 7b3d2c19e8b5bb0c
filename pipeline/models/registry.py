"""The backbone registry. It imports no heavy library, so that an invalid setting is reported immediately."""

import math
from dataclasses import dataclass, field
from typing import Any

from pipeline.common.errors import Argument, Setting, UserError, suggest_closest
from pipeline.config import STAGE_INDICES, Config, Normalization


@dataclass(frozen=True)
class BackboneSpec:
    module: str
    """The name of a module in `pipeline.models`.

    Its `build_blocks(layers, x, **options)` lazily yields each block's output, then the backbone's.
    With a `hub_source`, its `convert_weights(layer, tensors, input_shape)` returns a layer's pretrained weights.
    """
    blocks: tuple[int | str, ...]
    """The start of each block that `model.taps` can name, as a value of `train_from`."""
    normalization: Normalization
    default_train_from: tuple[int | str, int | str]
    """The values of `train_from=auto` for stages 2 and 3."""
    hub_source: tuple[str, str] | None = None
    """The Hugging Face repository of the weights, and the revision that was verified."""
    early_feature_map: str = "relu1"
    """The layer whose activations show low-level features."""
    attention_inputs: tuple[str, ...] = ()
    """For a transformer, the layer that feeds each block's attention. Grad-CAM reads the last one that is built."""
    min_size: int = 32
    patch_size: int = 0
    """In pixels. 0 for a convolutional network."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_keras(self) -> bool:
        """Whether its definition is Keras's own, so that it cannot be described symbolically."""
        return self.module.startswith("keras.")


def _list_block_names(prefix: str, *depths: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{group}_{block}" for group, depth in enumerate(depths, 1) for block in range(depth))


_TRANSFORMER_BLOCKS = tuple(f"block{block}" for block in range(12))
_ATTENTION_INPUTS = tuple(f"{block}_norm1" for block in _TRANSFORMER_BLOCKS)
BACKBONES = {
    "inception_v3": BackboneSpec(
        "keras.inception", ("all", 41, 64, 87, 101, 133, 165, 197, 229, 249, 280), "symmetric", (249, 290),
        ("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c"), min_size=75,
        early_feature_map="activation",
    ),
    "resnet18": BackboneSpec(
        "backbones.resnet", _list_block_names("layer", 2, 2, 2, 2), "imagenet", ("layer4", "layer4_1"),
        ("timm/resnet18.tv_in1k", "bbd144b3e5565108aad885f145491d11bc6ce807"), options={"depths": (2, 2, 2, 2)},
    ),
    "resnet34": BackboneSpec(
        "backbones.resnet", _list_block_names("layer", 3, 4, 6, 3), "imagenet", ("layer4", "layer4_2"),
        ("timm/resnet34.tv_in1k", "1b7b21cca82ff974d341713f777bf740c2db38c4"), options={"depths": (3, 4, 6, 3)},
    ),
    "resnet50": BackboneSpec(
        "backbones.resnet", _list_block_names("layer", 3, 4, 6, 3), "imagenet", ("layer4", "layer4_2"),
        ("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
        options={"depths": (3, 4, 6, 3), "bottleneck": True},
    ),
    "dinov2_small": BackboneSpec(
        "backbones.dinov2", _TRANSFORMER_BLOCKS, "imagenet", ("block10", "block11"),
        ("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"), min_size=28, patch_size=14,
        options={"width": 384}, early_feature_map="block1_norm1", attention_inputs=_ATTENTION_INPUTS,
    ),
    "dinov2_base": BackboneSpec(
        "backbones.dinov2", _TRANSFORMER_BLOCKS, "imagenet", ("block10", "block11"),
        ("facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"), min_size=28, patch_size=14,
        options={"width": 768}, early_feature_map="block1_norm1", attention_inputs=_ATTENTION_INPUTS,
    ),
    "mobilenet_v3": BackboneSpec(
        "backbones.mobilenet", ("all", *_list_block_names("blocks_", 2, 3, 4, 2, 3, 1)), "imagenet",
        ("blocks_5", "blocks_6"),
        ("timm/mobilenetv3_large_100.ra_in1k", "96f46a1c52932f27492dff66c72378eb99b443a7"), early_feature_map="act1",
    ),
    "plain_cnn": BackboneSpec(
        "backbones.plain", ("block1", "block2", "block3"), "symmetric", ("block2", "block3"), min_size=8,
        early_feature_map="block1_relu",
    ),
    "small_resnet": BackboneSpec(
        "backbones.resnet", _list_block_names("layer", 1, 1, 1), "imagenet", ("layer3", "layer3_0_conv2"), min_size=8,
        options={"depths": (1, 1, 1), "width": 32, "small": True},
    ),
}  # fmt: skip

AUTO_BACKBONES = ("dinov2_small", "dinov2_base")
"""The candidates for `model.backbone: auto`. The first is used until the choice is made."""


def get_backbone_name(config: Config) -> str:
    return AUTO_BACKBONES[0] if config.model.backbone == "auto" else config.model.backbone


def get_backbone(config: Config) -> BackboneSpec:
    return BACKBONES[get_backbone_name(config)]


def get_tap_blocks(config: Config) -> tuple[int, ...]:
    """Return the blocks that the head reads, counted from 1. Unresolved `auto` is the last block of each quarter."""
    if config.model.taps != "auto":
        return config.model.taps
    block_count = len(get_backbone(config).blocks)
    return tuple(sorted({math.ceil(block_count * quarter / 4) for quarter in range(1, 5)}))


def get_train_from(config: Config, stage: int) -> int | str:
    """Return the `train_from` of `stage`, with `auto` resolved."""
    train_from = config.get_stage(stage).train_from
    if train_from != "auto":
        return train_from
    backbone = get_backbone(config)
    built_blocks = backbone.blocks[: max(get_tap_blocks(config), default=None)]
    if built_blocks == backbone.blocks:
        defaults = ("head", *backbone.default_train_from)
    else:
        last_two = built_blocks[-2:]
        defaults = ("head", last_two[0], last_two[-1])
    return defaults[stage - 1]


def _list_enabled_stages(config: Config) -> list[int]:
    return [stage for stage in STAGE_INDICES if config.get_stage(stage).epochs]


def list_gradient_stages(config: Config) -> list[int]:
    """Return the stages that have epochs and train by gradient descent."""
    return [stage for stage in _list_enabled_stages(config) if config.get_stage(stage).method == "gradient"]


def has_patch_head(config: Config) -> bool:
    """Return whether the head scores each patch, as the memory bank of `task: anomaly` does too."""
    return config.task == "anomaly" or config.model.head == "patch"


def list_head_kinds(config: Config) -> list[str]:
    """Return the kinds of head that a solved stage may choose between."""
    if config.model.head != "auto":
        return [config.model.head]
    return ["linear", "kernel"] if len(_list_enabled_stages(config)) == 1 else ["linear"]


def check_model_config(config: Config) -> None:
    """Raise `UserError` for settings that are incompatible with the backbone, without building it."""
    name = get_backbone_name(config)
    if name not in BACKBONES:
        raise UserError(
            f"model.backbone is {name!r}, but there is no such backbone. {suggest_closest(name, BACKBONES)}"
        )
    _check_input_size(config, name)
    if config.model.pooling.startswith("token") and not BACKBONES[name].patch_size:
        raise UserError(f"model.pooling is {config.model.pooling!r}, but {name} has no class token. Use max or avg.")
    last_tap = max(get_tap_blocks(config), default=0)
    block_count = len(BACKBONES[name].blocks)
    if last_tap > block_count:
        raise UserError(
            f"model.taps names block {last_tap}, but {name} has blocks 1 to {block_count}. Use those, or auto."
        )
    _check_stage_methods(config)


def _check_input_size(config: Config, name: str) -> None:
    min_size = BACKBONES[name].min_size
    multiple = BACKBONES[name].patch_size or 1
    height, width = (round(max(side, min_size) / multiple) * multiple for side in config.data.shape)
    if (height, width) == config.data.shape:
        return
    size = config.data.size
    actual_size = size if isinstance(size, int) else list(size)
    hint = Setting("data.size", height if isinstance(size, int) else [height, width])
    if min(config.data.shape) < min_size:
        raise UserError(t"data.size is {actual_size}, too small for {name}. Use {hint} or more.")
    raise UserError(t"data.size is {actual_size}, but {name} needs a multiple of {multiple}. Use {hint}.")


def _check_stage_methods(config: Config) -> None:
    stages = _list_enabled_stages(config)
    gradient_stages = list_gradient_stages(config)
    if config.model.head == "patch" and (gradient_stages or len(stages) > 1):
        raise UserError(
            t"model.head is patch, which is solved in a single stage, but the stages with epochs are {stages}. "
            t"Use {Argument('config', 'fast')}, and leave its stages unchanged."
        )
    has_unsolved_kernel = config.model.head == "kernel" and config.model.centres == "auto"
    if has_unsolved_kernel and stages and stages[0] in gradient_stages:
        raise UserError(
            t"model.head is kernel, which has to be solved, but the first stage trains by gradient. "
            t"Use {Argument('config', 'fast')}, or {Setting('model.head', 'linear')}."
        )
    for stage in stages:
        if stage in gradient_stages:
            continue
        if config.model.hidden_units or get_train_from(config, stage) != "head" or config.get_stage(stage).epochs > 1:
            raise UserError(
                f"stage{stage}.optimizer is lbfgs, which solves the head in a single epoch. It needs "
                f"model.hidden_units=0, stage{stage}.train_from=head and stage{stage}.epochs=1."
            )
        if config.loss.label_smoothing and not gradient_stages:
            raise UserError("loss.label_smoothing has no effect on lbfgs, the only stage. Set it to 0.")
