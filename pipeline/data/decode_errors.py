"""The reasons for which an image cannot be decoded."""

import re

from pipeline.common.errors import UserError

DAMAGED_REASON = "truncated or damaged"
UNSUPPORTED_REASON = "not an image in a supported format"
RAW_REASON = "a camera RAW file, which must first be developed to JPEG or TIFF"

_RAW_SIGNATURE = re.compile(rb"II\*\x00.{4}CR\x02|IIR[OS]|MMOR|IIU\x00|FUJIFILMCCD-RAW|.{4}ftypcrx |FOVb", re.DOTALL)
_UNSUPPORTED_SIGNATURES = {
    "JPEG XL": rb"\xff\x0a|.{4}JXL ",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "FITS": rb"SIMPLE  =",
    "NIfTI": rb".{344}n[i+]1\x00",
    "NumPy array": rb"\x93NUMPY",
    "PDF": rb"%PDF",
    "SVG": rb".*<svg[\s>]",
    "video": rb".{4}ftyp(isom|mp4|qt  |M4V )|RIFF.{4}AVI |\x1aE\xdf\xa3",
    "Git LFS pointer": rb"version https://git-lfs",
}


class ImageDecodeError(UserError):
    """The message is only the reason. docs/images.md lists the reasons."""


class ImageTooLargeError(ImageDecodeError):
    """The image has more pixels than the limit."""


def check_pixel_count(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels:
        raise ImageTooLargeError(f"over the limit of {max_pixels / 10**6:g} megapixels ({width} x {height})")


def has_raw_signature(header: bytes) -> bool:
    """Return whether `header` starts a camera RAW file. Those that are plain TIFF are identified by their tags."""
    return bool(_RAW_SIGNATURE.match(header))


def describe_unsupported_file(header: bytes) -> str:
    """Return the reason for a file that no decoder accepts, with its format if `header` identifies one."""
    for name, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return f"{UNSUPPORTED_REASON} ({name})"
    return UNSUPPORTED_REASON
