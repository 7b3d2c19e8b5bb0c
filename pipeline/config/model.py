"""The settings of the network."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pipeline.config.section import (
    CaseInsensitive,
    ConfigScope,
    ConfigSection,
    Fraction,
    NonNegativeFloat,
    PositiveInt,
    normalize_keyword,
)

Normalization = Literal["backbone", "symmetric", "imagenet", "unit", "mean", "samplewise", "none"]


class ModelConfig(ConfigSection):
    default_scope = ConfigScope.MODEL

    backbone: Annotated[str, CaseInsensitive] = "inception_v3"
    weights: str = "pretrained"
    normalization: Annotated[Normalization, CaseInsensitive] = "backbone"
    pooling: Annotated[Literal["max", "avg", "token", "token_avg"], CaseInsensitive] = "max"
    taps: tuple[PositiveInt, ...] | Literal["auto"] = ()
    head: Annotated[Literal["linear", "kernel", "patch", "auto"], CaseInsensitive] = "linear"
    centres: Annotated[Annotated[int, Field(ge=2, le=8192)] | Literal["auto"], CaseInsensitive] = "auto"
    choose_for: Annotated[Literal["speed", "accuracy"], CaseInsensitive] = "speed"
    hidden_units: Annotated[int, Field(ge=0, le=16384)] = 128
    centre_hidden: bool = False
    dropout: Fraction = 0.3
    l2: NonNegativeFloat = 0

    @field_validator("taps", mode="before")
    @classmethod
    def _parse_taps(cls, taps: Any) -> Any:
        if taps is None:
            return ()
        return [taps] if isinstance(taps, int) else normalize_keyword(taps)

    @field_validator("taps")
    @classmethod
    def _sort_taps(cls, taps: tuple[int, ...] | str) -> tuple[int, ...] | str:
        return taps if isinstance(taps, str) else tuple(sorted(set(taps)))
