"""The library leaves Pillow's process-wide state to its host."""

import subprocess
import sys

import pillow_heif
from PIL import Image

HOST_SCRIPT = """
import sys, warnings
from pathlib import Path
import cv2, numpy, pytest
from PIL import Image

def get_state():
    return Image.MAX_IMAGE_PIXELS, Image.core.get_block_size(), list(warnings.filters), "HEIF" in Image.OPEN

expected_state = get_state()
from pipeline.data.decode import ImageDecodeError, decode_image, is_image_file

directory = Path(sys.argv[1])
image, size = decode_image(directory / "heif", 8)
assert size == (64, 48) and image.getpixel((0, 0))[0] > 240
assert is_image_file(str(directory / "heif"))

image, size = decode_image(directory / "large", 8)
assert size == (15000, 14000) and image.getpixel((0, 0)) == (200, 200, 200)
assert is_image_file(str(directory / "large"))
with pytest.raises(Image.DecompressionBombError):
    Image.open(directory / "large")
with pytest.raises(ImageDecodeError, match="450 megapixels"):
    decode_image(b"P5 30000 15001 255 ", 8)
assert get_state() == expected_state

Image.MAX_IMAGE_PIXELS = 100
warnings.simplefilter("error")
assert decode_image(b"P5 15 10 255 " + bytes(150), 8)[1] == (15, 10)
"""

CONFIGURED_SCRIPT = """
import io
from PIL import Image
from pipeline.data.pillow_settings import configure_pillow

configure_pillow()
assert Image.open(io.BytesIO(b"P5 30000 15000 255 ")).size == (30000, 15000)
assert Image.core.get_block_size() == 2**26
"""


def test_decoding_leaves_host_state_unchanged_and_applies_its_own_limit(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), "red")).save(tmp_path / "heif")
    Image.new("L", (15000, 14000), 200).save(tmp_path / "large", "JPEG")
    subprocess.run([sys.executable, "-c", HOST_SCRIPT, tmp_path], check=True)


def test_configure_pillow_allows_the_largest_image_without_a_warning():
    subprocess.run([sys.executable, "-W", "error", "-c", CONFIGURED_SCRIPT], check=True)
