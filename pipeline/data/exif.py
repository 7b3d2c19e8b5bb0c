"""The EXIF fields that stagefit uses. Corrupt values count as absent, as they do in viewers."""

import struct
from contextlib import suppress
from datetime import UTC, datetime

from PIL import ExifTags, Image

_EXIF_ERRORS = (SyntaxError, ValueError, TypeError, OSError, struct.error)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPPING_TRANSPOSES = {_TRANSPOSE_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)}


def get_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that makes `image` upright, if it needs one."""
    with suppress(*_EXIF_ERRORS):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def read_capture_time(image: Image.Image) -> float | None:
    """Return DateTimeOriginal in seconds since 1970, with the camera's clock taken as UTC.

    DateTime is not a fallback: editors set it, so it would be nearly equal for files converted in one batch.
    """
    with suppress(*_EXIF_ERRORS):
        fields = image.getexif().get_ifd(ExifTags.IFD.Exif)
        if text := fields.get(ExifTags.Base.DateTimeOriginal):
            capture_time = datetime.strptime(text[:19], "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC)
            fraction_digits = str(fields.get(ExifTags.Base.SubsecTimeOriginal, "")).strip(" \0")
            return capture_time.timestamp() + (float(f"0.{fraction_digits}") if fraction_digits.isdecimal() else 0)
    return None
