"""The training and prediction settings, and the `Config` that holds every section."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.config.data import AugmentConfig, DataConfig
from pipeline.config.model import ModelConfig
from pipeline.config.section import (
    AutoOrBool,
    CaseInsensitive,
    ConfigScope,
    ConfigSection,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    parse_index_or_keyword,
)

STAGE_INDICES = (1, 2, 3)
_STAGE_SECTIONS = {f"stage{index}": index for index in STAGE_INDICES}


class StageConfig(ConfigSection):
    default_scope = ConfigScope.STAGE

    train_from: Annotated[int | str, BeforeValidator(parse_index_or_keyword)] = "auto"
    epochs: NonNegativeInt = 0
    min_epoch_steps: NonNegativeInt = 0
    start_from_probe: AutoOrBool = False
    optimizer: Annotated[Literal["sgd", "nesterov", "adam", "adamw", "lbfgs"], CaseInsensitive] = "sgd"
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat | None = None
    learning_rate: Annotated[Literal["auto"] | PositiveFloat, CaseInsensitive] = "auto"
    schedule: Annotated[Literal["constant", "poly", "step", "cosine", "one_cycle", "cyclic"], CaseInsensitive] = "poly"
    warmup_epochs: NonNegativeFloat = 0
    power: PositiveFloat = 1
    hold_epochs: NonNegativeFloat = 0
    step_epochs: PositiveFloat = 10
    step_factor: Annotated[float, Field(gt=0, le=1)] = 0.25
    min_learning_rate: PositiveFloat | None = None
    half_cycle_epochs: PositiveFloat = 8
    cycle_mode: Annotated[Literal["triangular", "triangular2", "exp_range"], CaseInsensitive] = "triangular"
    cycle_gamma: Annotated[float, Field(gt=0, le=1)] = 1
    pool_dropout: Fraction = 0
    batch_norm: Annotated[Literal["update", "frozen"], CaseInsensitive] = "update"
    patience: PositiveInt | None = None
    min_delta: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _check_cycle_bounds(self) -> Self:
        low, high = self.min_learning_rate, self.learning_rate
        if self.schedule == "cyclic" and low and high != "auto" and low > high:
            raise ValueError(f"min_learning_rate ({low}) is above learning_rate ({high}), the maximum of the cycle")
        return self

    @property
    def method(self) -> Literal["gradient", "ridge"]:
        """Whether the stage trains by gradient descent, or solves a regularized head on fixed features."""
        return "ridge" if self.optimizer == "lbfgs" else "gradient"


class LossConfig(ConfigSection):
    default_scope = ConfigScope.TRAINING

    label_smoothing: Fraction = 0
    class_balanced: bool = False


class FinderConfig(ConfigSection):
    default_scope = ConfigScope.NOTHING

    start: PositiveFloat = 1e-5
    end: PositiveFloat = 10
    steps: Annotated[int, Field(ge=10, le=100_000)] = 60
    head_steps: Annotated[int, Field(ge=10, le=100_000)] = 300
    max_epochs: PositiveInt = 8

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.start >= self.end:
            raise ValueError(f"start ({self.start}) must be below end ({self.end})")
        return self


class PredictConfig(ConfigSection):
    default_scope = ConfigScope.NOTHING

    flip: bool = False
    calibrate: bool = True
    recall: dict[str, Annotated[float, Field(gt=0, le=1)]] = {}
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] = 0.05


class SpeedConfig(ConfigSection):
    default_scope = ConfigScope.TRAINING

    int8: AutoOrBool = "auto"
    xla: AutoOrBool = "auto"
    precision: Annotated[Literal["auto", "float32", "float16", "bfloat16"], CaseInsensitive] = "auto"
    store_gb: Annotated[NonNegativeFloat, ConfigScope.NOTHING] = 20
    save_seconds: Annotated[NonNegativeFloat, ConfigScope.NOTHING] = 45


class Config(ConfigSection):
    """Every setting of a run, as requested. Some values may be `auto`."""

    default_scope = ConfigScope.TRAINING

    seed: Annotated[int, Field(ge=0, lt=2**31), ConfigScope.SPLIT | ConfigScope.TRAINING] = 0
    task: Annotated[Literal["auto", "single", "multi", "number", "anomaly"], CaseInsensitive, ConfigScope.IMAGES] = (
        "single"
    )
    batch_size: Annotated[int, Field(ge=1, le=65536)] = 64
    monitor: Annotated[Literal["val_loss", "val_accuracy"], CaseInsensitive] = "val_loss"
    notes: Annotated[str | None, ConfigScope.NOTHING] = None
    tensorboard: Annotated[bool, ConfigScope.NOTHING] = False
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    stage1: StageConfig = StageConfig()
    stage2: StageConfig = StageConfig()
    stage3: StageConfig = StageConfig()
    finder: FinderConfig = FinderConfig()
    predict: PredictConfig = PredictConfig()
    speed: SpeedConfig = SpeedConfig()

    def get_stage(self, stage_index: int) -> StageConfig:
        """Return the settings of stage 1, 2 or 3."""
        return (self.stage1, self.stage2, self.stage3)[stage_index - 1]

    def flatten(self) -> dict[str, Any]:
        """Return the JSON value of every setting, by dotted key."""
        settings: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            if isinstance(value, dict):
                settings |= {f"{name}.{key}": section_value for key, section_value in value.items()}
            else:
                settings[name] = value
        return settings

    def replace_settings(self, values: Mapping[str, Any]) -> Self:
        """Return a validated copy with `values`, by dotted key, in place of the current ones."""
        return self.model_validate(nest_settings({**self.flatten(), **values}))

    def resolve(self, choices: Mapping[str, Any]) -> ResolvedConfig:
        """Return a validated copy with a run's `choices`, by dotted key, in place of `auto`."""
        return ResolvedConfig.model_validate(nest_settings({**self.flatten(), **choices}))

    def __eq__(self, other: object) -> bool:
        """Compare values only, so that a `Config` equals a `ResolvedConfig` with the same settings."""
        if not isinstance(other, Config):
            return NotImplemented
        return dict(self) == dict(other)


class ResolvedConfig(Config):
    """A config in which a run's choices have replaced `auto`. `Config.resolve` creates it."""


def nest_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values`, which are by dotted key, grouped into one dict for each section."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section_name, _, field_name = key.rpartition(".")
        section = nested.setdefault(section_name, {}) if section_name else nested
        section[field_name] = value
    return nested


class SettingEffect(NamedTuple):
    scope: ConfigScope
    first_stage: int
    """The first stage whose result depends on the setting."""


def _iterate_effects(section: ConfigSection, prefix: str = "", stage: int = 1) -> Iterator[tuple[str, SettingEffect]]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, ConfigSection):
            yield from _iterate_effects(value, f"{name}.", _STAGE_SECTIONS.get(name, 1))
        else:
            declared_scopes = (item for item in field.metadata if isinstance(item, ConfigScope))
            yield prefix + name, SettingEffect(next(declared_scopes, section.default_scope), stage)


SETTING_EFFECTS = dict(_iterate_effects(Config()))
"""The effect of each setting, by dotted key."""


def filter_keys_by_scope(keys: Iterable[str], scope: ConfigScope) -> list[str]:
    """Return the dotted `keys` whose settings affect any flag of `scope`."""
    return [key for key in keys if SETTING_EFFECTS[key].scope & scope]
