import io
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps
from tiny import generate_image

from pipeline.config import DataConfig
from pipeline.data import decode
from pipeline.data.decode import ImageDecodeError, describe_preprocessing, load_pixels, locate_input
from pipeline.data.scan import read_image_metadata

IMAGE = generate_image(1, 1, 96).resize((96, 64))
DATA_CONFIG = DataConfig(size=32)

pillow_heif.register_heif_opener()  # for encoding; decode.py does not use the registered opener


def encode_image(image, image_format, **options):
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def compute_mean_error(content, image):
    return np.abs(
        load_pixels(content, DATA_CONFIG).astype(int) - np.asarray(image.convert("RGB").resize((32, 32)))
    ).mean()


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        *(("JPEG", mode, {"quality": 95}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True, "quality": 95}),
        *(("PNG", mode, {}) for mode in ("RGB", "P", "L", "RGBA")),
        *((image_format, "RGB", {}) for image_format in ("WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF")),
    ],
)
def test_each_format_decodes(image_format, mode, options):
    image = IMAGE.convert(mode)
    assert (
        compute_mean_error(encode_image(image, image_format, **options), image)
        < 4
        < compute_mean_error(encode_image(image, image_format), ImageOps.mirror(image))
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(IMAGE, "PNG", exif=exif))))
    options = {"exif": exif} if image_format == "TIFF" else {"exif": exif.tobytes(), "quality": 95}
    assert compute_mean_error(encode_image(IMAGE, image_format, **options), upright) < 4


@pytest.mark.parametrize("orientation", [0, 9, 255])
def test_an_invalid_orientation_is_ignored(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert compute_mean_error(encode_image(IMAGE, "JPEG", exif=exif, quality=95), IMAGE) < 4


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    assert (
        load_pixels(encode_image(Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), "PNG"), DATA_CONFIG).mean() == 128
    )
    assert load_pixels(encode_image(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "PNG"), DATA_CONFIG).min() == 255
    assert load_pixels(encode_image(Image.new("P", (9, 9)), "GIF", transparency=0), DATA_CONFIG).min() == 255


def test_resize_then_crop_keeps_the_center():
    image = Image.new("RGB", (200, 100), "black")
    image.paste("white", (70, 20, 130, 80))
    assert load_pixels(image, DataConfig(size=16, resize="crop", resize_to=32)).min() > 240


def test_bad_files_are_rejected_with_a_reason():
    header = b"IHDR" + struct.pack(">IIBBBBB", 30000, 30000, 8, 2, 0, 0, 0)
    oversized_png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    for content, reason in (
        (oversized_png, "megapixels"),
        (encode_image(IMAGE, "JPEG")[:-300], "truncated"),
        (b"<html>", "not an image"),
    ):
        with pytest.raises(ImageDecodeError, match=reason):
            load_pixels(content, DATA_CONFIG)


@pytest.mark.parametrize("image_format", ["TGA", "JPEG2000", "PCX", "QOI", "SGI", "DDS", "PPM"])
def test_the_rarer_formats_decode(image_format):
    assert compute_mean_error(encode_image(IMAGE, image_format), IMAGE) < 4


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "JPEG2000", "TIFF"])
def test_a_file_corrupted_anywhere_is_decoded_or_gets_a_reason(image_format):
    content = encode_image(IMAGE, image_format)
    rejected_count = 0
    for offset in range(0, 400, 40):
        for corrupted in (content[:offset], content[:offset] + b"\xff" * 24 + content[offset + 24 :]):
            try:
                assert len(read_image_metadata(corrupted).thumbnail) == 16 * 16 * 3
            except ImageDecodeError:
                rejected_count += 1
    assert rejected_count >= 10


def test_rectangles_are_squashed_cropped_or_padded():
    image = Image.new("RGB", (120, 120), "white")
    image.paste("red", (0, 0, 120, 20))
    squashed, cropped, padded = (
        load_pixels(image, DataConfig(size=(12, 24), resize=mode)) for mode in ("squash", "crop", "pad")
    )
    assert squashed.shape == cropped.shape == padded.shape == (12, 24, 3)
    assert squashed[0, 0].tolist() == [255, 0, 0]
    assert cropped.min() == 255
    assert padded[6, :, 1].tolist() == [0] * 6 + [255] * 12 + [0] * 6


def test_large_images_are_not_decoded_concurrently(monkeypatch):
    monkeypatch.setattr(decode, "MAX_CONCURRENT_PIXELS", 2 * 96 * 64)
    normalize_image = decode._normalize_image
    concurrent_counts = []

    def record_concurrency(*arguments):
        time.sleep(0.01)
        concurrent_counts.append(len(decode._reserved_pixel_counts))
        return normalize_image(*arguments)

    monkeypatch.setattr(decode, "_normalize_image", record_concurrency)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: load_pixels(content, DATA_CONFIG), [encode_image(IMAGE, "PNG")] * 16))
    assert max(concurrent_counts) <= 2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_crop_selects_a_region_of_the_upright_image_at_full_detail(image_format):
    region = generate_image(2, 3, 32)
    upright = Image.new("RGB", (1280, 640), "white")
    upright.paste(region, (960, 160))
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(upright.rotate(90, expand=True), image_format, exif=exif, quality=98, subsampling=0)
    config = DataConfig(size=32, crop=(0.75, 0.25, 0.775, 0.3))
    assert np.abs(load_pixels(content, config).astype(int) - np.asarray(region)).mean() < 2
    assert describe_preprocessing(config) == describe_preprocessing(DATA_CONFIG) | {"crop": [0.75, 0.25, 0.775, 0.3]}
    assert "crop" not in describe_preprocessing(DATA_CONFIG)


def test_a_crop_smaller_than_a_pixel_gives_that_pixel():
    pixels = load_pixels(IMAGE, DataConfig(size=8, crop=(0.999, 0.999, 1, 1)))
    assert (pixels == IMAGE.getpixel((95, 63))).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF"])
@pytest.mark.parametrize(("text", "expected"), [("1970:01:02 00:00:05", 86405.25), ("0000:00:00 00:00:00", None)])
def test_capture_time_is_read_from_exif(image_format, text, expected):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: text, ExifTags.Base.SubsecTimeOriginal: "25"}
    assert read_image_metadata(encode_image(IMAGE, image_format, exif=exif.tobytes())).capture_time == expected
    assert read_image_metadata(encode_image(IMAGE, image_format)).capture_time is None


@pytest.mark.parametrize("resize", ["squash", "crop", "pad"])
@pytest.mark.parametrize("crop", [None, (0.25, 0.125, 0.75, 0.625)])
def test_locate_input_gives_the_box_that_load_pixels_shows(resize, crop):
    image = Image.new("RGB", (192, 96))
    image.paste(IMAGE.resize((96, 48)), (48, 12))  # black elsewhere, like the padding
    config = DataConfig(size=48, resize=resize, crop=crop)
    expected = image.crop(locate_input(image.size, config)).resize((48, 48))
    assert np.abs(load_pixels(image, config).astype(int) - np.asarray(expected)).mean() < 2
