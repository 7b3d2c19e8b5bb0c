"""Process-wide Pillow settings, for processes that stagefit owns. The library never applies them to its host."""

import warnings

from PIL import Image

MAX_PIXELS = 450_000_000
"""The size of the largest image that stagefit decodes."""


def configure_pillow() -> None:
    """Set Pillow's pixel limit, its allocation block size and its warning filters for the whole process."""
    # Pillow rejects images above twice this value.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    # Blocks of this size return to the system when freed. Smaller ones stay in the arena of each decoding thread.
    Image.core.set_block_size(2**26)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # corrupt EXIF
