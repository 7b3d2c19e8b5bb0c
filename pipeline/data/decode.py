"""Decoding of image files as a viewer shows them: upright, sRGB, 8 bits a channel, composited over white.

Nothing here changes Pillow's process-wide state.
"""

import functools
import io
import math
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin, UnidentifiedImageError

from pipeline.common.logging import logger
from pipeline.config import DataConfig
from pipeline.data.bit_depth import scale_samples
from pipeline.data.decode_errors import (
    DAMAGED_REASON,
    RAW_REASON,
    UNSUPPORTED_REASON,
    check_pixel_count,
    describe_unsupported_file,
    has_raw_signature,
)
from pipeline.data.decode_errors import ImageDecodeError as ImageDecodeError
from pipeline.data.decode_errors import ImageTooLargeError as ImageTooLargeError
from pipeline.data.deep_color import DEEP_COLOR_FORMATS, decode_with_opencv, has_deep_color
from pipeline.data.exif import AXIS_SWAPPING_TRANSPOSES, get_transpose, read_capture_time
from pipeline.data.pillow_settings import MAX_PIXELS, configure_pillow

if TYPE_CHECKING:
    from pipeline.data.dicom import DicomReader
    from pipeline.data.tiff import TiffReader

MAX_CONCURRENT_PIXELS = 200_000_000
# These formats, and HEIF, start with a signature that is long enough to identify a file with any name.
_SIGNATURE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "QOI", "PSD")
_FORMATS = (*_SIGNATURE_FORMATS, "DDS", "ICNS", "SGI", "SUN", "XBM", "XPM", "DCX", "PCX", "DIB", "ICO", "TGA")
_EXTENSIONS = (
    "jpg jpeg jpe jfif mpo png apng webp bmp dib gif tif tiff heic heif hif avif ppm pgm pbm pnm "
    "jp2 j2k j2c jpc jpf jpx qoi psd dds icns sgi ras xbm xpm dcx pcx ico tga dcm dicom"
)
SUFFIXES = frozenset(f".{extension}" for extension in _EXTENSIONS.split())
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw", ".x3f")
_DEVELOPED_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG", ".heic", ".HEIC")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEADER_BYTES = 512
_BYTES_PER_PIXEL_RATIO = 4  # the memory of samples in NumPy arrays, relative to an 8-bit image
_LOSSY_FORMATS = ("WEBP", "HEIF", "AVIF", "JPEG2000", "GIF")
_ASSUMED_QUANTIZATION_STEP = 16  # for lossy formats that do not state theirs; JPEG's at quality 40
_WHITE_IS_ZERO_KEY = "white_is_zero"  # in the `info` of an image whose samples are still to be inverted

ImageSource = Path | bytes | Image.Image

_reservation_condition = threading.Condition()
_reserved_pixel_counts: list[int] = []  # one entry for each image that is being decoded


def _reset_reservations() -> None:
    """Drop the reservations of threads that do not exist in a forked child."""
    global _reservation_condition
    _reservation_condition = threading.Condition()
    _reserved_pixel_counts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_reservations)


class FileProperties(NamedTuple):
    size: tuple[int, int]  # (width, height) at full resolution, as stored
    encoding: str = ""  # the format and any quantization tables
    quantization_step: float = 0  # of the lowest frequencies of the luma; 0 for a lossless format
    page_count: int = 1


class DecodedImage(NamedTuple):
    image: Image.Image  # RGB, possibly downscaled, in its stored orientation
    transpose: Image.Transpose | None  # makes `image` upright
    extent: tuple[float, float]  # the size of `image`, less the partial pixels that downscaling leaves at two edges
    properties: FileProperties
    used_bits: int  # how many bits of a 16-bit file's samples are in use; 0 for other files
    capture_time: float | None

    @property
    def upright_size(self) -> tuple[int, int]:
        """The (width, height) of the upright image at full resolution."""
        size = self.properties.size
        return size[::-1] if self.transpose in AXIS_SWAPPING_TRANSPOSES else size

    def apply_orientation(self, image: Image.Image) -> Image.Image:
        return image if self.transpose is None else image.transpose(self.transpose)


class _DecodeOptions(NamedTuple):
    min_side: int  # downscaling keeps both sides at least this long, in pixels
    bit_depth: int | None  # None scales a 16-bit file by its own maximum
    is_scan: bool = False  # read the capture time, and never substitute an embedded thumbnail
    max_pixels: int = MAX_PIXELS


def is_image_file(path: str) -> bool:
    """Return whether `path` has the suffix or the signature of an image.

    A RAW file counts, so that it is refused by name, unless the camera saved a developed image beside it.
    """
    if has_image_suffix(path):
        return True
    file = Path(path)
    if file.suffix.lower() in _RAW_SUFFIXES:
        return not any(file.with_suffix(suffix).exists() for suffix in _DEVELOPED_SUFFIXES)
    try:
        with file.open("rb") as stream:
            if _has_dicom_signature(stream.read(_HEADER_BYTES)):
                return file.name != "DICOMDIR"
            _open_image(stream, _SIGNATURE_FORMATS).close()
    except Image.DecompressionBombError, Warning:  # raised only after the signature has matched
        return True
    except Exception:
        return False
    return True


def _has_dicom_signature(header: bytes) -> bool:
    return header[128:132] == b"DICM"


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def decode_image(
    source: ImageSource, min_side: int, bit_depth: int | str = 16, max_pixels: int = MAX_PIXELS
) -> tuple[Image.Image, tuple[int, int]]:
    """Return an RGB image, downscaled to no less than `min_side` pixels, and its full upright (width, height)."""
    decoded = _decode_source(source, _DecodeOptions(min_side, _resolve_bit_depth(bit_depth), max_pixels=max_pixels))
    if decoded.properties.page_count > 1:
        _warn_of_ignored_pages(decoded.properties.page_count)
    return decoded.apply_orientation(decoded.image), decoded.upright_size


@functools.cache
def _warn_of_ignored_pages(page_count: int) -> None:
    logger.warning(f"A TIFF file has {page_count} pages of different sizes. Only the first is decoded.")


def decode_for_scan(source: ImageSource, min_side: int) -> DecodedImage:
    """Decode the primary image independently of all settings. A file that passes is decodable at any size."""
    return _decode_source(source, _DecodeOptions(min_side, bit_depth=None, is_scan=True))


def copy_pil_image(image: Image.Image) -> Image.Image | bytes:
    """Return a source that no longer depends on `image` or its file, and that decodes as that file does.

    That is the file's content if Pillow holds only the upper 8 bits of its samples.
    """
    with _translate_errors():
        content = _read_deep_color_file(image)
        try:
            copy = image.copy()
        except ValueError, AttributeError, AssertionError:  # which one depends on the plugin
            raise ImageDecodeError("a PIL image that was closed before its pixels were loaded") from None
        if content:
            with _open_image(io.BytesIO(content), DEEP_COLOR_FORMATS) as original:
                if original.tobytes() == copy.tobytes():  # the caller has not edited the pixels
                    return content
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        copy.info[_WHITE_IS_ZERO_KEY] = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
    return copy


def _read_deep_color_file(image: Image.Image) -> bytes | None:
    """Return the content of the file that `image` was opened from, if it has 16-bit color and is still readable."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in DEEP_COLOR_FORMATS or "RGB" not in image.mode:
        return None
    with suppress(OSError, ValueError):
        if image.fp and not image.filename:
            position = image.fp.tell()
            image.fp.seek(0)
            content = image.fp.read()
            image.fp.seek(position)
        else:
            content = Path(os.fsdecode(image.filename)).read_bytes()
        with _open_image(io.BytesIO(content), DEEP_COLOR_FORMATS) as original:
            return content if has_deep_color(original) else None
    return None


def _resolve_bit_depth(bit_depth: int | str) -> int:
    return bit_depth if isinstance(bit_depth, int) else 16


def _decode_source(source: ImageSource, options: _DecodeOptions) -> DecodedImage:
    """Decode `source` under stagefit's pixel limit, whatever limit and warning filters the host process has.

    Pillow's plugins read both from global state, which cannot be overridden for one thread. An image that the host's
    settings reject is therefore decoded in a subprocess.
    """
    try:
        return _decode_in_process(source, options)
    except Image.DecompressionBombError:
        if Image.MAX_IMAGE_PIXELS and 2 * Image.MAX_IMAGE_PIXELS >= MAX_PIXELS:
            raise ImageTooLargeError(f"over the limit of {options.max_pixels / 10**6:g} megapixels") from None
    except Warning:
        pass
    return _decode_in_subprocess(source, options)


def _decode_in_process(source: ImageSource, options: _DecodeOptions) -> DecodedImage:
    with _translate_errors():
        if isinstance(source, Image.Image):
            if 0 in source.size:
                raise ImageDecodeError(f"an image without pixels ({source.width} x {source.height})")
            check_pixel_count(source.size, options.max_pixels)
            return _normalize_image(source, FileProperties(source.size), options)
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            return _decode_file(file, options)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert a decoder's exception to `ImageDecodeError`, except those that the host's settings cause."""
    try:
        yield
    except ImageDecodeError, Image.DecompressionBombError, Warning:
        raise
    except MemoryError:
        raise ImageDecodeError("too large for this machine's memory") from None
    except Exception as error:  # decoders raise many exception types on corrupt files
        if system_message := getattr(error, "strerror", None):
            raise ImageDecodeError(f"cannot be opened ({system_message})") from None
        if str(error).startswith("Unsupported"):
            raise ImageDecodeError(UNSUPPORTED_REASON) from None
        raise ImageDecodeError(DAMAGED_REASON) from None


def _decode_in_subprocess(source: ImageSource, options: _DecodeOptions) -> DecodedImage:
    script = f"from {__name__} import _serve_decode_request; _serve_decode_request()"
    with _reserve_pixels(MAX_CONCURRENT_PIXELS):
        process = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", script],
            input=pickle.dumps((source, options)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            check=False,
        )
    if process.returncode:
        raise ImageDecodeError(f"cannot be opened (the decoder exited with status {process.returncode})")
    result: DecodedImage | ImageDecodeError = pickle.loads(process.stdout)
    if isinstance(result, ImageDecodeError):
        raise result
    return result


def _serve_decode_request() -> None:
    """Read one request from stdin, and write the `DecodedImage` or the error to stdout."""
    configure_pillow()
    result: DecodedImage | ImageDecodeError
    try:
        result = _decode_source(*pickle.load(sys.stdin.buffer))
    except ImageDecodeError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


def _open_image(file: IO[bytes], formats: tuple[str, ...]) -> ImageFile.ImageFile:
    """Open a file in one of `formats` or in HEIF, without registering the HEIF plugin with Pillow."""
    try:
        return Image.open(file, formats=formats)
    except UnidentifiedImageError:
        file.seek(0)
        if pillow_heif.is_supported(file):
            with suppress(SyntaxError):  # a plugin's signal for a file in another format
                return pillow_heif.HeifImageFile(file)
        raise


def _decode_file(file: IO[bytes], options: _DecodeOptions) -> DecodedImage:
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    page_count = 1
    if has_raw_signature(header):
        raise ImageDecodeError(RAW_REASON)
    if _has_dicom_signature(header):
        from pipeline.data.dicom import DicomReader

        return _decode_with_reader(DicomReader(file), page_count, options)
    if header.startswith(_TIFF_SIGNATURES):
        from pipeline.data.tiff import TiffReader

        reader = TiffReader(file)
        page_count = reader.page_count
        if not reader.is_readable_by_pillow():
            return _decode_with_reader(reader, page_count, options)
    try:
        image = _open_image(file, _FORMATS)
    except UnidentifiedImageError:
        raise ImageDecodeError(describe_unsupported_file(header)) from None
    with closing(image):  # closing frees the pixels
        return _decode_with_pillow(file, image, _read_properties(image, page_count), options)


def _decode_with_reader(reader: DicomReader | TiffReader, page_count: int, options: _DecodeOptions) -> DecodedImage:
    check_pixel_count(reader.size, options.max_pixels)
    with _reserve_pixels(_BYTES_PER_PIXEL_RATIO * math.prod(reader.size)):
        image, used_bits = reader.read_image(options.bit_depth)
        properties = FileProperties(image.size, type(reader).__name__, page_count=page_count)
        return _normalize_image(image, properties, options)._replace(used_bits=used_bits)


def _read_properties(image: Image.Image, page_count: int) -> FileProperties:
    tables = getattr(image, "quantization", None) or {}
    step: float = _ASSUMED_QUANTIZATION_STEP if image.format in _LOSSY_FORMATS else 0
    if luma_table := tables.get(0):
        step = sum(luma_table[index] for index in (0, 1, 8, 9)) / 4
    return FileProperties(image.size, f"{image.format} {tables}", step, page_count)


def _decode_with_pillow(
    file: IO[bytes], image: ImageFile.ImageFile, properties: FileProperties, options: _DecodeOptions
) -> DecodedImage:
    check_pixel_count(image.size, options.max_pixels)
    extent = None
    if not (options.is_scan and image.format == "HEIF"):  # the draft of a HEIF file is its embedded thumbnail
        draft = image.draft(None, (options.min_side, options.min_side))  # JPEG decodes at 1/2, 1/4 or 1/8 scale
        extent = draft and draft[1][2:]
    with _reserve_pixels(image.width * image.height), closing(image):
        if options.bit_depth == 16 or not has_deep_color(image):
            return _normalize_image(image, properties, options, extent)
        file.seek(0)
        samples = decode_with_opencv(file.read())
        image.load()
        if samples is None or samples.dtype != np.uint16 or samples.ndim != 3 or samples.shape[1::-1] != image.size:
            raise ImageDecodeError(DAMAGED_REASON)
        pixels, used_bits = scale_samples(samples[..., :3], options.bit_depth)
        alpha = np.asarray(_convert_to_8_bits(image, None)[0])[..., 3:]
        scaled_image = Image.fromarray(np.dstack([pixels, alpha]))
        scaled_image.info = {key: value for key, value in image.info.items() if key != "transparency"}
        return _normalize_image(scaled_image, properties, options)._replace(used_bits=used_bits)


@contextmanager
def _reserve_pixels(pixel_count: int) -> Iterator[None]:
    """Block until all threads together hold at most `MAX_CONCURRENT_PIXELS`. A larger image is decoded alone."""

    def has_capacity() -> bool:
        return not _reserved_pixel_counts or sum(_reserved_pixel_counts) + pixel_count <= MAX_CONCURRENT_PIXELS

    with _reservation_condition:
        _reservation_condition.wait_for(has_capacity)
        _reserved_pixel_counts.append(pixel_count)
    try:
        yield
    finally:
        with _reservation_condition:
            _reserved_pixel_counts.remove(pixel_count)
            _reservation_condition.notify_all()


def _normalize_image(
    image: Image.Image, properties: FileProperties, options: _DecodeOptions, extent: tuple[float, float] | None = None
) -> DecodedImage:
    """Load `image`, downscale it, and convert it to 8-bit sRGB. `extent` is that of a draft."""
    image.load()
    width, height = extent or image.size
    transpose = get_transpose(image)
    capture_time = read_capture_time(image) if options.is_scan else None
    icc_profile = image.info.get("icc_profile")
    image, used_bits = _convert_to_8_bits(image, options.bit_depth)
    if (reduction_factor := min(image.size) // options.min_side) > 1:
        image = image.reduce(reduction_factor)
        width /= reduction_factor
        height /= reduction_factor
    alpha = image.getchannel("A") if image.mode in ("RGBA", "LA") else None
    if alpha is not None:
        image = image.convert(image.mode.removesuffix("A"))
    color_transform = _build_srgb_transform(icc_profile, image.mode) if isinstance(icc_profile, bytes) else None
    image = color_transform.apply(image) if color_transform else image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return DecodedImage(image, transpose, (width, height), properties, used_bits, capture_time)


def _convert_to_8_bits(image: Image.Image, bit_depth: int | None) -> tuple[Image.Image, int]:
    """Return `image` in mode L, LA, RGB, RGBA or CMYK, and `DecodedImage.used_bits`."""
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)
        gray_samples, used_bits = scale_samples(samples, bit_depth)
        if image.info.get(_WHITE_IS_ZERO_KEY):
            gray_samples = 255 - gray_samples
        gray_samples[samples == image.info.get("transparency", -1)] = 255
        return Image.fromarray(gray_samples), used_bits
    if image.has_transparency_data:
        return image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA"), 0
    if image.mode in ("L", "RGB", "CMYK"):
        return image, 0
    return image.convert("L" if image.mode == "1" else "RGB"), 0


@functools.lru_cache(maxsize=64)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is sRGB already, is corrupt or does not match `mode`."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if (source_profile.profile.profile_description or "").startswith("sRGB"):
            return None
        srgb_profile = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source_profile, srgb_profile, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except OSError, ImageCms.PyCMSError:
        return None


def describe_preprocessing(config: DataConfig) -> dict[str, Any]:
    """Return the settings that determine `load_pixels`. `size` is one integer for a square, else [height, width].

    `crop` is present only if it is set, so that other cache keys and exports do not depend on it.
    """
    height, width = config.shape
    description: dict[str, Any] = {
        "size": height if height == width else [height, width],
        "resize": config.resize,
        "resize_to": config.resize_to or min(height, width),
        "interpolation": config.interpolation,
        "bit_depth": _resolve_bit_depth(config.bit_depth),
    }
    if config.crop:
        description["crop"] = list(config.crop)
    return description


def load_pixels(source: ImageSource, config: DataConfig, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """Return the model's input for `source`: uint8 RGB, (height, width, 3).

    Raise `ImageTooLargeError`, before decoding, if the image has more than `max_pixels` pixels.
    """
    # Decode at twice the size, so that the final filter does the anti-aliasing.
    image = decode_region(source, round(2 * max(config.scaled_shape)), config, max_pixels)
    height, width = config.shape
    resampling = Image.Resampling[config.interpolation.upper()]
    if config.resize == "pad":
        return np.asarray(_resize_with_padding(image, width, height, resampling))
    return np.asarray(image.resize((width, height), resampling, _compute_crop_box(image.size, config)))


def decode_region(source: ImageSource, min_side: int, config: DataConfig, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return the region `config.crop` of the upright image, downscaled to no less than `min_side` pixels."""
    if not config.crop:
        return decode_image(source, min_side, config.bit_depth, max_pixels)[0]
    left, top, right, bottom = config.crop
    full_min_side = math.ceil(min_side / min(right - left, bottom - top))
    image, _ = decode_image(source, full_min_side, config.bit_depth, max_pixels)
    x_start, x_stop = _compute_pixel_range(left, right, image.width)
    y_start, y_stop = _compute_pixel_range(top, bottom, image.height)
    # Image.crop would apply the host's pixel limit.
    size = (x_stop - x_start, y_stop - y_start)
    return image.resize(size, Image.Resampling.NEAREST, (x_start, y_start, x_stop, y_stop))


def _compute_pixel_range(start_share: float, stop_share: float, length: int) -> tuple[int, int]:
    """Return the nearest pixel boundaries that enclose at least one pixel."""
    start = min(round(start_share * length), length - 1)
    return start, max(round(stop_share * length), start + 1)


def compute_region_aspect(aspect: float, config: DataConfig) -> float:
    """Return the width / height of the region `config.crop`, given the `aspect` of the whole image."""
    left, top, right, bottom = config.crop or (0, 0, 1, 1)
    return aspect * (right - left) / (bottom - top)


def locate_input(image_size: tuple[int, int], config: DataConfig) -> tuple[float, float, float, float]:
    """Return the (left, top, right, bottom) box that the model's input covers in an upright image, in its pixels.

    `image_size` is (width, height). With `resize: pad`, the box extends beyond the image or its region `crop`.
    """
    left, top, right, bottom = config.crop or (0, 0, 1, 1)
    x_start, x_stop = _compute_pixel_range(left, right, image_size[0])
    y_start, y_stop = _compute_pixel_range(top, bottom, image_size[1])
    region_size = (x_stop - x_start, y_stop - y_start)
    if config.resize == "pad":
        height, width = config.shape
        (content_width, content_height), (x_offset, y_offset) = _compute_padded_layout(region_size, width, height)
        x_scale = region_size[0] / content_width
        y_scale = region_size[1] / content_height
        box = (-x_offset * x_scale, -y_offset * y_scale, (width - x_offset) * x_scale, (height - y_offset) * y_scale)
    else:
        box = _compute_crop_box(region_size, config)
    return x_start + box[0], y_start + box[1], x_start + box[2], y_start + box[3]


def _resize_with_padding(image: Image.Image, width: int, height: int, resampling: Image.Resampling) -> Image.Image:
    content_size, offset = _compute_padded_layout(image.size, width, height)
    padded = Image.new("RGB", (width, height), "black")
    padded.paste(image.resize(content_size, resampling), offset)
    return padded


def _compute_padded_layout(size: tuple[int, int], width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the size and the (x, y) offset of an image of `size` that is fitted into `width` x `height` pixels."""
    scale = min(width / size[0], height / size[1])
    content_width, content_height = (max(1, round(side * scale)) for side in size)
    return (content_width, content_height), ((width - content_width) // 2, (height - content_height) // 2)


def _compute_crop_box(size: tuple[int, int], config: DataConfig) -> tuple[float, float, float, float]:
    """Return the centered (left, top, right, bottom) region of an image of `size` that becomes the model's input."""
    image_width, image_height = size
    height, width = config.shape
    scaled_height, scaled_width = config.scaled_shape
    region_width: float = image_width
    region_height: float = image_height
    if config.resize == "crop":
        region_width = min(image_width, image_height * width / height)
        region_height = min(image_height, image_width * height / width)
    half_width = region_width * width / scaled_width / 2
    half_height = region_height * height / scaled_height / 2
    center_x = image_width / 2
    center_y = image_height / 2
    return (
        max(0, center_x - half_width),
        max(0, center_y - half_height),
        min(image_width, center_x + half_width),
        min(image_height, center_y + half_height),
    )
