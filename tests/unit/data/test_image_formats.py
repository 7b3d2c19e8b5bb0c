import io
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from tiny import generate_image

from pipeline.config import DataConfig
from pipeline.data.bit_depth import choose_bit_depth
from pipeline.data.decode import (
    ImageDecodeError,
    ImageTooLargeError,
    copy_pil_image,
    decode_image,
    is_image_file,
    load_pixels,
)
from pipeline.data.scan import describe_ignored_pages, read_image_metadata

RGB = np.asarray(generate_image(1, 1, 64))[:48]
GRAY = RGB[..., 1].copy()
RGB_12_BITS = RGB.astype(np.uint16) * 16


def decode_pixels(source, bit_depth=16):
    return np.asarray(decode_image(source, 1000, bit_depth)[0]).astype(int)


def encode_tiff(samples, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, samples, **options)
    return content.getvalue()


def encode_with_opencv(suffix, samples):
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples, options)[1].tobytes()


def encode_dicom(samples, photometric="MONOCHROME2", stored_bits=16, syntax=None, **elements):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(samples, photometric, stored_bits)
    dataset.update(elements)
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = encapsulate([b"\0\0"])
    content = io.BytesIO()
    dataset.save_as(content, enforce_file_format=True)
    return content.getvalue()


DEEP_COLOR_FILES = {
    **{suffix: encode_with_opencv(suffix, RGB_12_BITS) for suffix in (".png", ".ppm", ".jp2", ".tif")},
    "big-endian": encode_tiff(RGB_12_BITS, byteorder=">"),
    "planar": encode_tiff(np.moveaxis(RGB_12_BITS, 2, 0), photometric="rgb", planarconfig="separate"),
    "deflate": encode_tiff(RGB_12_BITS, compression="zlib", predictor=True, tile=(16, 16)),
    "rotated": encode_tiff(np.rot90(RGB_12_BITS), extratags=[(274, "H", 1, 6)]),
    "alpha": encode_tiff(np.dstack([RGB_12_BITS, np.full(GRAY.shape, 65535, np.uint16)]), extrasamples=[2]),
}


@pytest.mark.parametrize("name", DEEP_COLOR_FILES)
def test_sixteen_bit_color_is_equal_by_every_route(name, tmp_path):
    content = DEEP_COLOR_FILES[name]
    path = tmp_path / "image"
    path.write_bytes(content)
    with Image.open(path) as loaded, Image.open(io.BytesIO(content)) as unloaded:
        loaded.load()
        for source in (content, path, copy_pil_image(loaded), copy_pil_image(unloaded)):
            assert (decode_pixels(source, 12) == RGB).all()
    assert read_image_metadata(content).used_bits == 12


def test_an_edited_pil_image_is_not_read_from_its_file_again(tmp_path):
    (tmp_path / "image.png").write_bytes(DEEP_COLOR_FILES[".png"])
    with Image.open(tmp_path / "image.png") as image:
        image.paste("red", (0, 0, 8, 8))
        assert decode_pixels(copy_pil_image(image))[0, 0].tolist() == [255, 0, 0]


def test_orientation_is_applied_once_to_a_tiff_that_opencv_decodes():
    content = bytearray(DEEP_COLOR_FILES[".tif"])
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        offset = tiff.pages.first.tags["PlanarConfiguration"].offset
    content[offset : offset + 12] = struct.pack("<HHII", 274, 3, 1, 6)
    assert (decode_pixels(bytes(content), 12) == np.rot90(RGB, -1)).all()


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_white_is_zero_is_not_a_negative(dtype, white, byteorder):
    content = encode_tiff((white - GRAY * (white / 255)).astype(dtype), photometric="miniswhite", byteorder=byteorder)
    sources = [content, copy_pil_image(Image.open(io.BytesIO(content)))] if byteorder == "<" else [content]
    for source in sources:
        assert np.abs(decode_pixels(source)[..., 0] - GRAY).max() <= 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_span_black_to_white(dtype):
    for pixels in (GRAY, RGB):
        samples = (pixels / 255).astype(dtype)
        assert (decode_pixels(encode_tiff(samples)) == np.atleast_3d(pixels)).all()
    samples[0, 0] = np.nan
    assert decode_pixels(encode_tiff(samples))[0, 0].tolist() == [0, 0, 0]


def test_compressed_floats_and_whole_numbers_of_any_type_are_read():
    content = io.BytesIO()
    Image.fromarray(GRAY / np.float32(255)).save(content, "TIFF", compression="tiff_lzw")
    assert (decode_pixels(content.getvalue())[..., 0] == GRAY).all()
    for dtype in (np.int16, np.int32, np.float32):
        assert (decode_pixels(encode_tiff(RGB_12_BITS[..., 1].astype(dtype)), 12)[..., 0] == GRAY).all()


def test_hot_pixels_do_not_set_the_bit_depth():
    samples = RGB_12_BITS[..., 1].copy()
    samples[3, 3] = samples[:, 20] = 65535
    assert read_image_metadata(encode_with_opencv(".png", samples)).used_bits == 12
    used_bits = {f"{index}.png": 11 for index in range(40)} | {"8-bit.jpg": 0}
    assert choose_bit_depth(used_bits, "auto") == (12, ["The 16-bit files use 12 bits, so 4,095 is taken as white."])
    bit_depth, notes = choose_bit_depth(used_bits | {"glare.png": 16}, "auto")
    assert bit_depth == 12
    assert "glare.png" in notes[1]
    assert choose_bit_depth(used_bits | dict.fromkeys("abc", 16), "auto") == (16, [])
    assert "too dark" in choose_bit_depth(used_bits, 16)[1][0]
    assert choose_bit_depth({"8-bit.jpg": 0}, "auto") == (None, [])


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_dicom_applies_rescale_window_and_photometric_interpretation(photometric):
    samples = np.array([[0, 824, 1064, 1264, 3000]], np.int16)
    elements = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": [40, 600], "WindowWidth": [400, 50]}
    pixels = decode_pixels(encode_dicom(samples, photometric, **elements))[0, :, 0]
    assert (pixels if photometric == "MONOCHROME2" else 255 - pixels).tolist() == [0, 0, 128, 255, 255]


def test_dicom_without_a_window_uses_its_stored_range_or_its_lookup_table():
    assert (decode_pixels(encode_dicom(RGB, "RGB", 8)) == RGB).all()
    assert (decode_pixels(encode_dicom(GRAY, stored_bits=8))[..., 0] == GRAY).all()
    samples = RGB_12_BITS[..., 1].copy()
    assert np.abs(decode_pixels(encode_dicom(samples, stored_bits=12))[..., 0] - GRAY).max() <= 1
    assert (decode_pixels(encode_dicom(samples), 12)[..., 0] == GRAY).all()
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [3, 1, 8])
    table.add_new("LUTData", "US", [0, 50, 255])
    content = encode_dicom(np.array([[0, 2, 9]], np.uint16), VOILUTSequence=[table])
    assert decode_pixels(content)[0, :, 0].tolist() == [0, 50, 255]


def encode_raw():
    """Return a TIFF whose first page is a preview, with sensor data in a sub-IFD."""
    content = io.BytesIO()
    with tifffile.TiffWriter(content) as writer:
        writer.write(RGB, subifds=1)
        writer.write(RGB_12_BITS[..., 0], photometric="cfa")
    return content.getvalue()


UNSUPPORTED_FILES = {
    "stack of 4 pages": encode_tiff(np.stack([GRAY] * 4), photometric="minisblack"),
    "13 bands of 16 bits": encode_tiff(np.ones((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig"),
    "5 bands of 8 bits": encode_tiff(np.ones((5, 8, 8), np.uint8), photometric="minisblack", planarconfig="separate"),
    "float32 from -1 to 40.5": encode_tiff(np.array([[-1, 40.5]], np.float32)),
    "int16 from -5 to 9": encode_tiff(np.array([[-5, 9]], np.int16)),
    "camera RAW": encode_raw(),
    "RAW file": encode_tiff(RGB, extratags=[(50706, "B", 4, (1, 4, 0, 0))]),
    "developed": b"FUJIFILMCCD-RAW 0201",
    "3 frames": encode_dicom(np.zeros((3, 8, 8), np.uint16)),
    "MPEG2": encode_dicom(GRAY, stored_bits=8, syntax=uid.MPEG2MPML),
    "damaged": encode_dicom(GRAY, stored_bits=8)[:-100],
    "OpenEXR": b"v/1\x01" + bytes(60),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_FILES)
def test_unsupported_files_are_refused_by_name(reason):
    with pytest.raises(ImageDecodeError, match=reason):
        read_image_metadata(UNSUPPORTED_FILES[reason])
    with pytest.raises(ImageDecodeError, match=reason):
        decode_pixels(UNSUPPORTED_FILES[reason])


@pytest.mark.parametrize("is_pyramid", [True, False])
def test_pages_of_other_sizes_are_noted_unless_they_are_overviews(is_pyramid):
    content = io.BytesIO()
    with tifffile.TiffWriter(content) as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=int(is_pyramid))
    assert (decode_pixels(content.getvalue()) == RGB).all()
    notes = describe_ignored_pages({"a.tif": read_image_metadata(content.getvalue())})
    assert notes == ([] if is_pyramid else ["Only the first page is decoded of a.tif (2 pages)."])


def test_raw_files_are_listed_only_without_a_developed_image(tmp_path):
    files = {"a.NEF": encode_raw(), "b.NEF": encode_raw(), "b.JPG": b"", "IM0001": encode_dicom(GRAY, stored_bits=8)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert [name for name in files if is_image_file(str(tmp_path / name))] == ["a.NEF", "b.JPG", "IM0001"]


def test_a_damaged_heif_does_not_pass_the_scan_by_its_thumbnail():
    file = io.BytesIO()
    pillow_heif.from_pillow(generate_image(1, 1, 512)).save(file, thumbnails=[256])
    content = file.getvalue()
    start = content.index(b"mdat") + 4
    damaged = content[:start] + b"\xff" * 64 + content[start + 64 :]
    assert decode_image(damaged, 128)[1] == (512, 512)  # the thumbnail is intact
    with pytest.raises(ImageDecodeError, match="damaged"):
        read_image_metadata(damaged)


@pytest.mark.parametrize("content", [*DEEP_COLOR_FILES.values(), encode_dicom(GRAY, stored_bits=8)], ids=len)
def test_max_pixels_limits_every_reader(content):
    with pytest.raises(ImageTooLargeError, match=r"0.003 megapixels \((64 x 48|48 x 64)\)"):
        load_pixels(content, DataConfig(size=8), max_pixels=3000)


def test_bad_pil_images_get_a_reason():
    content = encode_with_opencv(".png", RGB)
    closed = Image.open(io.BytesIO(content))
    closed.close()
    with Image.open(io.BytesIO(content)) as exited:
        pass
    for image, reason in (
        (closed, "closed"),
        (exited, "closed"),
        (Image.open(io.BytesIO(content[:-200])), "truncated"),
        (Image.new("RGB", (0, 5)), "without pixels"),
        (Image.new("F", (5, 5), -3), "no agreed brightness"),
    ):
        with pytest.raises(ImageDecodeError, match=reason):
            decode_pixels(copy_pil_image(image))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_decodes(mode):
    image = Image.new(mode, (4, 4))
    assert decode_pixels(copy_pil_image(image)).shape == (4, 4, 3)
