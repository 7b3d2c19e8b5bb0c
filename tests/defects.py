"""Generated parts with a woven texture, some of which have one small defect at a known position."""

import numpy as np
from PIL import Image

PHOTO_SIZE = (150, 100)
DEFECT_SIDE = 12
SETTINGS = {
    "data.size": [56, 84],
    "data.near_duplicates": "ignore",
    "data.infer_groups": False,
    "data.test_fraction": 0.3,
    "model.taps": [1, 2],
}


def generate_part(image_index, is_defective):
    """Return the photo and its Boolean mask."""
    rng = np.random.default_rng([image_index, is_defective])
    width, height = PHOTO_SIZE
    y, x = np.mgrid[:height, :width]
    weave = np.sin(x / 2 + rng.uniform(0, 7)) * np.sin(y / 2 + rng.uniform(0, 7))
    pixels = (rng.uniform(100, 150) + 25 * weave)[..., None] + rng.normal(0, 4, (height, width, 3))
    mask = np.zeros((height, width), bool)
    if is_defective:
        left, top = (rng.integers(5, side - DEFECT_SIDE - 5) for side in PHOTO_SIZE)
        mask[top : top + DEFECT_SIDE, left : left + DEFECT_SIDE] = True
        pixels[mask] = (120, 30, 20)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def write_parts(directory, good_count, defective_count, with_masks=False):
    for name, count in (("good", good_count), ("stain", defective_count)):
        for image_index in range(count):
            (directory / name).mkdir(parents=True, exist_ok=True)
            photo, mask = generate_part(image_index, name != "good")
            photo.save(directory / name / f"{name}{image_index}.png")
            if with_masks and mask.any():
                Image.fromarray(mask).convert("L").save(directory / name / f"{name}{image_index}_mask.png")
    return directory
