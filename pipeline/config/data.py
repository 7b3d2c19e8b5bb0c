"""The settings of the data and of its augmentation."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pipeline.config.section import (
    CaseInsensitive,
    ConfigScope,
    ConfigSection,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SideLength,
    StringTuple,
)

_PROVISIONAL_SIDE = 224
_Share = Annotated[float, Field(ge=0, le=1)]


class DataConfig(ConfigSection):
    default_scope = ConfigScope.IMAGES

    size: Annotated[
        SideLength | tuple[SideLength, SideLength] | Literal["auto"], CaseInsensitive, ConfigScope.MODEL
    ] = 96
    resize: Annotated[Literal["squash", "crop", "pad"], CaseInsensitive, ConfigScope.MODEL] = "squash"
    resize_to: Annotated[SideLength | None, ConfigScope.MODEL] = None
    interpolation: Annotated[Literal["bicubic", "bilinear", "nearest"], CaseInsensitive, ConfigScope.MODEL] = "bicubic"
    bit_depth: Annotated[Annotated[int, Field(ge=8, le=16)] | Literal["auto"], CaseInsensitive, ConfigScope.MODEL] = 16
    crop: Annotated[tuple[_Share, _Share, _Share, _Share] | None, ConfigScope.MODEL] = None
    layout: Annotated[Literal["auto", "table", "names", "folders", "classes", "splits", "food101"], CaseInsensitive] = (
        "auto"
    )
    path_column: str | None = None
    label_column: str | tuple[str, ...] | None = None
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    label_pattern: str | None = None
    group_column: Annotated[str | None, ConfigScope.SPLIT] = None
    group_pattern: Annotated[str | None, ConfigScope.SPLIT] = None
    infer_groups: Annotated[bool, ConfigScope.SPLIT] = False
    predefined_splits: Annotated[Literal["keep", "ignore"], CaseInsensitive, ConfigScope.SPLIT] = "keep"
    image_folder: str | None = None
    corrections: StringTuple = ()
    classes: StringTuple = ()
    exclude: StringTuple = ()
    rename: dict[str, str] = {}
    value_map: dict[str, str] = {}
    normal_class: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1), ConfigScope.SPLIT] = 0.15
    test_fraction: Annotated[Fraction, ConfigScope.SPLIT] = 0.15
    train_per_class: Annotated[PositiveInt | None, ConfigScope.SPLIT] = None
    val_per_class: Annotated[PositiveInt | None, ConfigScope.SPLIT] = None
    near_duplicates: Annotated[Literal["together", "ignore"], CaseInsensitive, ConfigScope.SPLIT] = "together"
    training_copies: Annotated[Literal["keep", "leave_out"], CaseInsensitive] = "keep"
    max_lost_fraction: Annotated[float, Field(ge=0, le=1), ConfigScope.NOTHING] = 0.05

    @field_validator("corrections", mode="before")
    @classmethod
    def _convert_paths_to_strings(cls, paths: Any) -> Any:
        if paths is None:
            return []
        if not isinstance(paths, list | tuple):
            paths = [paths]
        return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]

    @field_validator("label_pattern", "group_pattern")
    @classmethod
    def _check_capture_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is None or re.compile(pattern).groups == 1:
                return pattern
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from None
        raise ValueError("it needs exactly one capture group, around the part to use, as in ^([a-z]+)_")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on; lower one")
        if self.resize_to is not None and self.resize_to < min(self.shape):
            raise ValueError(f"resize_to ({self.resize_to}) must be at least size ({min(self.shape)})")
        if self.resize_to is not None and self.resize == "pad":
            raise ValueError("resize_to would crop the image that resize=pad keeps whole; set resize_to to null")
        if self.crop and not (self.crop[0] < self.crop[2] and self.crop[1] < self.crop[3]):
            raise ValueError(f"crop ({list(self.crop)}) must be [left, top, right, bottom], and cover some area")
        if self.group_column and self.group_pattern:
            raise ValueError("set group_column or group_pattern, not both")
        if (self.train_per_class is None) != (self.val_per_class is None):
            raise ValueError("set both train_per_class and val_per_class, or neither")
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of the model input, in pixels. `auto` has a provisional shape until it is resolved."""
        size = _PROVISIONAL_SIDE if self.size == "auto" else self.size
        return (size, size) if isinstance(size, int) else size

    @property
    def scaled_shape(self) -> tuple[float, float]:
        """The (height, width) of an image before the center crop to `shape`. `resize_to` is the shorter side."""
        height, width = self.shape
        short_side = min(height, width)
        scaled_side = self.resize_to or short_side
        return height * scaled_side / short_side, width * scaled_side / short_side


class AugmentConfig(ConfigSection):
    default_scope = ConfigScope.TRAINING

    rotation_range: NonNegativeFloat = 0
    width_shift_range: NonNegativeFloat = 0
    height_shift_range: NonNegativeFloat = 0
    shear_range: Annotated[float, Field(ge=0, lt=90)] = 0
    zoom_range: Fraction = 0
    horizontal_flip: bool = False
    vertical_flip: bool = False
    fill_mode: Annotated[Literal["nearest", "constant", "reflect", "wrap"], CaseInsensitive] = "nearest"
    cval: Annotated[float, Field(ge=0, le=255)] = 0
    crop_area: tuple[PositiveFloat, Annotated[float, Field(gt=0, le=1)]] | None = None
    crop_ratio: tuple[PositiveFloat, PositiveFloat] = (0.75, 1.3333)
    noise_stddev: NonNegativeFloat = 0
    views: Annotated[Literal["fresh", "auto"] | NonNegativeInt, CaseInsensitive] = "fresh"

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for low, high in (self.crop_area or (0, 0), self.crop_ratio):
            if low > high:
                raise ValueError(f"[{low}, {high}] must give the smaller number first")
        return self

    @property
    def changes_images(self) -> bool:
        return self.views != 0 and any(self.model_dump(exclude={"fill_mode", "cval", "crop_ratio", "views"}).values())
