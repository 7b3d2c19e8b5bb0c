"""The TIFF files that Pillow rejects or misreads: stacks, RAW files, extra bands, floats and 16-bit color."""

from typing import IO, Any

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffPage

from pipeline.data.bit_depth import scale_samples
from pipeline.data.decode_errors import RAW_REASON, ImageDecodeError
from pipeline.data.deep_color import decode_with_opencv

_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


class TiffReader:
    """The first page of a TIFF file. The constructor raises `ImageDecodeError` if that is not the whole image."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        tiff = tifffile.TiffFile(file)  # it does not own `file`, so it needs no closing
        self._page = tiff.pages.first
        self.size = (self._page.imagewidth, self._page.imagelength)
        self._check_not_raw()
        self._check_bands()
        other_pages = [page.keyframe for page in tiff.pages[1:]]
        shapes = [page.shape for page in other_pages if page and not (page.is_reduced or page.is_mask)]
        self.page_count = 1 + len(shapes)
        if set(shapes) == {self._page.shape}:
            raise ImageDecodeError(
                f"a TIFF stack of {self.page_count} pages, of which only the first would be decoded; "
                "save the page to use, or up to three as RGB, as a single image"
            )

    def _check_not_raw(self) -> None:
        pages = [self._page, *(self._page.pages or ())]
        has_sensor_data = any(getattr(page, "photometric", None) in _RAW_PHOTOMETRICS for page in pages)
        is_preview = self._page.is_reduced and len(pages) > 1
        if has_sensor_data or is_preview or self._page.is_dng:
            raise ImageDecodeError(RAW_REASON)

    def _check_bands(self) -> None:
        page = self._page
        if page.photometric in _GRAY_PHOTOMETRICS:
            is_supported = page.samplesperpixel - self._has_alpha() in (1, 3)
        else:
            is_supported = page.samplesperpixel <= (5 if page.photometric == PHOTOMETRIC.SEPARATED else 4)
        if not is_supported:
            raise ImageDecodeError(
                f"a TIFF with {page.samplesperpixel} bands of {page.bitspersample} bits; save one band, or three as RGB"
            )

    def _has_alpha(self) -> bool:
        return bool(self._page.extrasamples) and self._page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED

    def is_readable_by_pillow(self) -> bool:
        page = self._page
        if page.photometric not in (*_GRAY_PHOTOMETRICS, PHOTOMETRIC.RGB) or not isinstance(page.bitspersample, int):
            return True
        if page.sampleformat != SAMPLEFORMAT.UINT:
            return False
        if page.bitspersample <= 8:
            return page.photometric == PHOTOMETRIC.RGB or page.samplesperpixel <= 2
        return page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1 and page.bitspersample <= 16

    def read_image(self, bit_depth: int | None) -> tuple[Image.Image, int]:
        """Return an 8-bit image that carries the file's orientation and ICC profile, and the number of bits in use."""
        page = self._page
        samples, orientation = self._read_samples()
        color_samples = samples[..., : 3 if samples.shape[2] >= 3 else 1]
        pixels, used_bits = (color_samples, 0) if samples.dtype == np.uint8 else scale_samples(color_samples, bit_depth)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            pixels = 255 - pixels
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        if self._has_alpha() and samples.shape[2] in (2, 4):
            alpha = samples[..., -1]
            alpha_image = Image.fromarray(alpha if alpha.dtype == np.uint8 else scale_samples(alpha, 16).pixels)
            is_premultiplied = page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA
            mode = image.mode + ("a" if is_premultiplied else "A")
            image = Image.merge(mode, [*image.split(), alpha_image]).convert(mode.upper())
        image.info["icc_profile"] = page.iccprofile
        image.getexif()[ExifTags.Base.Orientation] = orientation
        return image, used_bits

    def _read_samples(self) -> tuple[np.ndarray, Any]:
        """Return (height, width, bands) samples, and the EXIF orientation that is still to be applied."""
        page = self._page
        if _has_builtin_codecs(page):
            samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, interleaved bands)
            samples = np.moveaxis(samples, 0, -1).reshape(*samples.shape[1:3], -1)
            return samples, int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        is_planar = page.samplesperpixel > 1 and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
        self._file.seek(0)
        decoded = None if is_planar else decode_with_opencv(self._file.read())  # OpenCV misreads separate planes
        if decoded is None or decoded.dtype != page.dtype or decoded.size != page.size:
            compression = getattr(page.compression, "name", page.compression)
            raise ImageDecodeError(
                f"a TIFF that is damaged or must be saved without compression ({compression}, {page.dtype} samples)"
            )
        return np.atleast_3d(decoded), 1


def _has_builtin_codecs(page: TiffPage) -> bool:
    return page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in (1, 2)
