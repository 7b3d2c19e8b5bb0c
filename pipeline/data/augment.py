"""Random augmentation. All geometric options are composed into one bilinear warp."""

import math

import cv2
import numpy as np

from pipeline.config import AugmentConfig, DataConfig

_BORDER_MODES = {
    "nearest": cv2.BORDER_REPLICATE,
    "constant": cv2.BORDER_CONSTANT,
    "reflect": cv2.BORDER_REFLECT,
    "wrap": cv2.BORDER_WRAP,
}


def get_source_config(data_config: DataConfig, augment: AugmentConfig) -> DataConfig:
    """Return the decoding settings for the input of `augment_image`.

    A random crop needs the uncropped image at a higher resolution.
    """
    if augment.crop_area is None:
        return data_config
    size = tuple(round(1.25 * side) for side in data_config.scaled_shape)
    resize = "pad" if data_config.resize == "pad" else "squash"
    return data_config.model_copy(update={"size": size, "resize": resize, "resize_to": None})


def build_affine_matrix(
    *, degrees: float, shift: tuple[float, float], shear: float, zoom: tuple[float, float], flip: tuple[bool, bool]
) -> np.ndarray:
    """Return the 3x3 map from output to source (x, y), relative to the center, in ImageDataGenerator's order."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    shear_radians = math.radians(shear)
    scale_x, scale_y = (-scale if flipped else scale for scale, flipped in zip(zoom, flip))
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return rotation @ np.array(
        [
            [scale_x, -math.sin(shear_radians) * scale_y, shift[0]],
            [0, math.cos(shear_radians) * scale_y, shift[1]],
            [0, 0, 1],
        ]
    )


def warp_image(source: np.ndarray, matrix: np.ndarray, shape: tuple[int, int], augment: AugmentConfig) -> np.ndarray:
    """Apply a `matrix` from `build_affine_matrix` to the uint8 `source`. Return uint8 (*shape, 3)."""
    linear = matrix[:2, :2]
    offset = matrix[:2, 2] + (_get_xy_size(source.shape) - 1) / 2 - (linear * (_get_xy_size(shape) - 1)).sum(1) / 2
    return cv2.warpAffine(
        source,
        np.column_stack([linear, offset]),
        shape[::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=_BORDER_MODES[augment.fill_mode],
        borderValue=(augment.cval,) * 3,
    )


def augment_image(
    source: np.ndarray, aspect: float, data_config: DataConfig, augment: AugmentConfig, rng: np.random.Generator
) -> np.ndarray:
    """Return one random view, uint8 (height, width, 3), of a `source` decoded with `get_source_config`.

    `aspect` is the width / height of the image, or of its region `data.crop`.
    """
    rotation, shift_x, shift_y, shear, zoom_x, zoom_y, flip_x, flip_y = rng.uniform(-1, 1, 8).tolist()
    height, width = data_config.shape
    matrix = build_affine_matrix(
        degrees=rotation * augment.rotation_range,
        shift=(
            shift_x * _convert_shift_to_pixels(augment.width_shift_range, width),
            shift_y * _convert_shift_to_pixels(augment.height_shift_range, height),
        ),
        shear=shear * augment.shear_range,
        zoom=(1 + zoom_x * augment.zoom_range, 1 + zoom_y * augment.zoom_range),
        flip=(augment.horizontal_flip and flip_x > 0, augment.vertical_flip and flip_y > 0),
    )
    if augment.crop_area is not None:
        # crop_ratio is relative to the model's input, whose aspect a padded source already has.
        relative_aspect = 1 if data_config.resize == "pad" else aspect * (height / width)
        crop_fractions = _sample_crop_fractions(relative_aspect, augment.crop_area, augment.crop_ratio, rng)
        center = (1 - crop_fractions) * rng.uniform(-0.5, 0.5, 2) * _get_xy_size(source.shape)
        scale = crop_fractions * _get_xy_size(source.shape) / _get_xy_size(data_config.scaled_shape)
        matrix = np.array([[scale[0], 0, center[0]], [0, scale[1], center[1]], [0, 0, 1]]) @ matrix
    view = warp_image(source, matrix, data_config.shape, augment)
    if augment.noise_stddev:
        noise = rng.standard_normal(view.shape, np.float32) * augment.noise_stddev
        view = np.rint(view + noise).clip(0, 255).astype(np.uint8)
    return view


def _convert_shift_to_pixels(shift_range: float, side: int) -> float:
    return shift_range * side if shift_range < 1 else shift_range


def _get_xy_size(shape: tuple[float, ...]) -> np.ndarray:
    """Return [width, height], the order of a matrix's (x, y)."""
    return np.array([shape[1], shape[0]])


def _sample_crop_fractions(
    aspect: float, area_range: tuple[float, float], ratio_range: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Return the fractions of the width and the height that a random resized crop covers."""
    for _ in range(10):
        area = rng.uniform(*area_range)
        ratio = math.exp(rng.uniform(*np.log(ratio_range)))
        fractions = np.sqrt([area * ratio / aspect, area * aspect / ratio])
        if fractions.max() <= 1:
            return fractions
    # The image is too elongated for that area: use the largest crop that fits.
    ratio = min(max(aspect, ratio_range[0]), ratio_range[1])
    return np.minimum([ratio / aspect, aspect / ratio], 1)
