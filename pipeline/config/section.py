"""The base class of config sections, their constrained value types, and the scope of a setting."""

import enum
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class ConfigScope(enum.Flag):
    """What a setting affects. A field declares it in its annotation, or else inherits its section's default."""

    NOTHING = 0
    """No weight depends on the setting, so it may change at any time."""
    IMAGES = enum.auto()
    """The set of images, and their labels."""
    SPLIT = enum.auto()
    """The assignment of images to splits."""
    MODEL = enum.auto()
    """The network and its input, which a weights file must match."""
    TRAINING = enum.auto()
    """The training of every stage."""
    STAGE = enum.auto()
    """The training of the setting's own stage."""


def normalize_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def parse_index_or_keyword(value: Any) -> Any:
    if isinstance(value, str) and value.strip().removeprefix("-").isdecimal():
        return int(value)
    return normalize_keyword(value)


def _wrap_scalar(value: Any) -> Any:
    if value is None:
        return ()
    return [value] if isinstance(value, str | int) else value


CaseInsensitive = BeforeValidator(normalize_keyword)
NonNegativeInt = Annotated[int, Field(ge=0, le=1_000_000)]
PositiveInt = Annotated[int, Field(ge=1, le=1_000_000)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
SideLength = Annotated[int, Field(ge=8, le=2048)]
StringTuple = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)]
AutoOrBool = Annotated[Literal["auto"] | bool, CaseInsensitive]


class ConfigSection(BaseModel):
    # Defaults are validated so that an unset 0 and a reloaded 0.0 give the same cache key.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, validate_default=True
    )
    default_scope: ClassVar[ConfigScope]
