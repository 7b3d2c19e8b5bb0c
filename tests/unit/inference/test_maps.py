"""A map over the model's input lands on the pixels of the photo that the model saw there."""

import numpy as np
import pytest
from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.decode import load_pixels
from pipeline.inference.maps import compute_mask, project_map


@pytest.mark.parametrize(
    "settings",
    [{}, {"resize": "pad"}, {"resize": "crop"}, {"resize_to": 80}, {"crop": (0.3, 0.1, 0.9, 0.8), "resize": "pad"}],
)
def test_a_bright_spot_is_projected_back_onto_itself(settings):
    config = DataConfig(size=64, **settings)
    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[36:48, 124:136] = 255
    projected = project_map(load_pixels(Image.fromarray(pixels), config)[..., 0], (200, 120), config)
    rows, columns = np.nonzero(projected > 128)
    assert (rows.mean(), columns.mean()) == pytest.approx((41.5, 129.5), abs=1)
    assert np.isneginf(projected[0, 0]) == (settings not in ({}, {"resize": "pad"}))


@pytest.mark.parametrize("peak", [-2.0, 0.1, 20.0])
def test_the_mask_holds_the_peak_and_not_the_background(peak):
    assert compute_mask(np.array([-4, peak, -3])).tolist() == [False, True, False]
