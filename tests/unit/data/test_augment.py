import numpy as np
import pytest
import tensorflow as tf
from tiny import generate_image

from pipeline.config import AugmentConfig, DataConfig
from pipeline.data.augment import augment_image, build_affine_matrix, get_source_config, warp_image
from pipeline.data.decode import load_pixels

IMAGE = np.asarray(generate_image(0, 0, 48))


@pytest.mark.parametrize("fill_mode", ["nearest", "reflect"])
@pytest.mark.parametrize("seed", range(6))
def test_the_warp_matches_image_data_generator(seed, fill_mode):
    ranges = [30, 14, 14, 10, 0.2, 0.2]
    degrees, shift_x, shift_y, shear, zoom_x, zoom_y = np.random.default_rng(seed).uniform(-1, 1, 6) * ranges
    flip = (seed % 2 == 0, seed % 3 == 0)
    expected = tf.keras.preprocessing.image.ImageDataGenerator(fill_mode=fill_mode).apply_transform(
        IMAGE.astype("float32"),
        {"theta": degrees, "tx": shift_x, "ty": shift_y, "shear": shear, "zx": 1 + zoom_x, "zy": 1 + zoom_y}
        | {"flip_horizontal": flip[0], "flip_vertical": flip[1]},
    )
    matrix = build_affine_matrix(
        degrees=degrees, shift=(shift_x, shift_y), shear=shear, zoom=(1 + zoom_x, 1 + zoom_y), flip=flip
    )
    assert np.abs(warp_image(IMAGE, matrix, (48, 48), AugmentConfig(fill_mode=fill_mode)) - expected).max() < 1.5


def sample_views(source, **options):
    return [
        augment_image(source, 1, DataConfig(size=48), AugmentConfig(**options), np.random.default_rng(seed))
        for seed in range(40)
    ]


@pytest.mark.parametrize(("shift", "max_shift"), [(0.25, 12), (5, 5)])
def test_a_width_shift_moves_horizontally_by_a_fraction_or_by_pixels(shift, max_shift):
    dot = np.zeros((48, 48, 3), np.uint8)
    dot[24, 24] = 255
    coordinates = np.array(
        [np.unravel_index(view[..., 0].argmax(), (48, 48)) for view in sample_views(dot, width_shift_range=shift)]
    )
    assert set(coordinates[:, 0]) == {24}
    assert 0.7 * max_shift < np.abs(coordinates[:, 1] - 24).max() <= max_shift


def test_a_random_crop_keeps_the_requested_fraction_of_the_area():
    ramp = np.dstack([*np.mgrid[:60, :60] * 4, np.zeros((60, 60))]).astype(np.uint8)
    areas = [
        np.ptp(view[..., 0]) / 236 * np.ptp(view[..., 1]) / 236 for view in sample_views(ramp, crop_area=(0.25, 0.5))
    ]
    assert 0.22 < min(areas) < 0.3 < 0.45 < max(areas) < 0.52


def test_noise_has_the_requested_deviation():
    assert np.std(sample_views(np.full((48, 48, 3), 128, np.uint8), noise_stddev=10)) == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("resize", ["squash", "pad"])
def test_a_whole_crop_of_a_rectangle_is_the_plain_view(resize):
    image = generate_image(0, 0, 96).resize((96, 48 if resize == "squash" else 96))
    data = DataConfig(size=(24, 48), resize=resize)
    full_crop = AugmentConfig(crop_area=(1, 1), crop_ratio=(1, 1))
    source = load_pixels(image, get_source_config(data, full_crop))
    view = augment_image(source, image.width / image.height, data, full_crop, np.random.default_rng(0))
    assert np.abs(view.astype(int) - load_pixels(image, data)).mean() < 3


def test_a_rotation_of_a_rectangle_keeps_its_center():
    dot = np.zeros((21, 41, 3), np.uint8)
    dot[10, 25] = 255
    matrix = build_affine_matrix(degrees=90, shift=(0, 0), shear=0, zoom=(1, 1), flip=(False, False))
    assert np.argwhere(warp_image(dot, matrix, (21, 41), AugmentConfig())[..., 0]).tolist() == [[5, 20]]
