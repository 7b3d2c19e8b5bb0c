import io

import numpy as np
import pytest
from PIL import Image
from tiny import generate_image

from pipeline.data.duplicates import find_near_duplicates
from pipeline.data.provenance import SplitProvenance
from pipeline.data.scan import read_image_metadata
from pipeline.data.sketches import SKETCH_WIDTH, find_similar_pairs

SCENE = np.asarray(generate_image(0, 0, 256)).astype(float)


def scan_image(image, image_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, image_format, compress_level=0, **options)
    return read_image_metadata(content.getvalue())


def generate_shot(seed, has_defect=False):
    """Return the scene with a shift of at most one pixel, sensor noise, and optionally a defect of 8 x 8 pixels."""
    rng = np.random.default_rng(seed)
    pixels = np.roll(SCENE, rng.integers(-1, 2, 2), (0, 1)) + rng.normal(0, 3, SCENE.shape)
    if has_defect:
        top, left = rng.integers(20, 220, 2)
        pixels[top : top + 8, left : left + 8] *= 0.4
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def record_as_train(images):
    return SplitProvenance().add_images(images, ["train"] * len(images))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_shots_of_a_fixed_camera_are_not_copies(image_format):
    images = [scan_image(generate_shot(seed, seed % 2), image_format) for seed in range(60)]
    assert find_near_duplicates(images) == []
    assert record_as_train(images[:40]).find_splits(images) == ["train"] * 40 + [""] * 20


def test_a_small_defect_is_not_a_copy_at_any_size():
    images = [scan_image(generate_shot(1)), scan_image(generate_shot(1, has_defect=True))]
    images.append(scan_image(generate_shot(1, has_defect=True).resize((150, 150)), "JPEG"))
    assert find_near_duplicates(images) == [(1, 2)]


@pytest.mark.parametrize("link_near_duplicates", [True, False])
@pytest.mark.parametrize(("side", "image_format", "quality"), [(256, "JPEG", 30), (201, "WEBP", 75), (130, "JPEG", 75)])
def test_copies_are_found_among_shots_of_a_fixed_camera(side, image_format, quality, link_near_duplicates):
    shots = [generate_shot(seed, has_defect=True) for seed in range(20)]
    originals = [scan_image(shot) for shot in shots]
    copies = [scan_image(shot.resize((side, side)), image_format, quality=quality) for shot in shots[:6]]
    assert find_near_duplicates(originals + copies) == [(index, 20 + index) for index in range(6)]
    splits = ["train", "val", "test", "train"] * 5
    provenance = SplitProvenance.from_arrays(SplitProvenance().add_images(originals, splits).to_arrays())
    assert provenance.find_splits(copies, link_near_duplicates) == splits[:6]


def test_a_record_without_fingerprints_protects_its_images_and_gains_them():
    images = [generate_image(0, seed, 97) for seed in range(20)]
    originals = [scan_image(image) for image in images]
    # Format 2 reduced 97 pixels to 33, the last of them partial.
    old_thumbnails = [image.reduce(3).resize((16, 16), Image.Resampling.BILINEAR).tobytes() for image in images]
    arrays = record_as_train([item._replace(thumbnail=old) for item, old in zip(originals, old_thumbnails)]).to_arrays()
    del arrays["fingerprints"]
    provenance = SplitProvenance.from_arrays(arrays)
    queries = [scan_image(image, "JPEG") for image in [*images, generate_image(0, 99, 97)]]
    assert provenance.find_splits(queries) == ["train"] * 20 + [""]
    upgraded = provenance.add_sketches(originals)
    assert upgraded.fingerprints.tobytes() == b"".join(image.fingerprint for image in originals)
    assert upgraded.find_splits(queries) == ["train"] * 20 + [""]


def test_the_record_is_small_and_may_be_empty():
    assert sum(array.nbytes for array in record_as_train([scan_image(generate_shot(0))]).to_arrays().values()) < 400
    assert SplitProvenance.from_arrays(SplitProvenance().to_arrays()).find_splits([]) == []
    assert find_near_duplicates([]) == []


def test_the_search_stays_linear_when_all_images_are_similar():
    rng = np.random.default_rng(0)
    originals = rng.normal(0, 0.3, (5000, SKETCH_WIDTH)) + 50
    copies = originals[:200] + rng.normal(0, 0.03, (200, SKETCH_WIDTH))
    pairs = set(map(tuple, find_similar_pairs(np.concatenate([copies, originals]))[0].tolist()))
    assert len(pairs) < 50 * len(originals)
    assert pairs >= {(index, 200 + index) for index in range(200)}
