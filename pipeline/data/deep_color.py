"""Reading of color images with 16 bits a channel, of which Pillow keeps only the upper 8."""

import re

import numpy as np
from PIL import ExifTags, ImageFile, TiffImagePlugin

from pipeline.data.decode_errors import ImageDecodeError

DEEP_COLOR_FORMATS = ("PNG", "TIFF", "PPM", "JPEG2000")
_CODESTREAM_START = b"\xff\x4f\xff\x51"  # JPEG 2000's SOC and SIZ markers
_PRECISION_OFFSET = 42  # of the first component's bit count minus one


def has_deep_color(image: ImageFile.ImageFile) -> bool:
    """Return whether `image`, which must not be loaded yet, is stored as color with 16 bits a channel."""
    if image.format not in DEEP_COLOR_FORMATS or image.mode not in ("RGB", "RGBA") or not (image.tile and image.fp):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "JPEG2000":
        position = image.fp.tell()
        image.fp.seek(0)
        _, _, codestream = image.fp.read(2**16).partition(_CODESTREAM_START)
        image.fp.seek(position)
        return codestream[_PRECISION_OFFSET - len(_CODESTREAM_START) :].startswith(b"\x0f")
    return bool(re.search(r";16B|\b65535\b", str(image.tile[0].args)))  # PNG's raw mode, or PPM's maximum


def decode_with_opencv(content: bytes) -> np.ndarray | None:
    """Return the stored samples as (height, width) or as (height, width, channels) in RGB(A) order, or None."""
    try:
        import cv2
    except ModuleNotFoundError:
        raise ImageDecodeError("samples that only OpenCV decodes: pip install opencv-python-headless") from None

    samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None or samples.ndim == 2:
        return samples
    return samples[..., [2, 1, 0, 3][: samples.shape[2]]]
