"""Maps over the model's input, moved into the pixels of the photo."""

import cv2
import numpy as np

from pipeline.config import DataConfig
from pipeline.data.decode import locate_input

_MIN_MASK_DEPTH = 0.5
_MASK_PEAK_SHARE = 0.3


def project_map(grid: np.ndarray, photo_size: tuple[int, int], config: DataConfig) -> np.ndarray:
    """Return `grid`, interpolated to float32 (height, width) for a photo of `photo_size`, which is (width, height).

    Pixels that the model does not see are -inf.
    """
    left, top, right, bottom = locate_input(photo_size, config)
    cell_width = (right - left) / grid.shape[1]
    cell_height = (bottom - top) / grid.shape[0]
    # OpenCV puts a pixel's center at integer coordinates.
    transform = np.array([[cell_width, 0, left + cell_width / 2 - 0.5], [0, cell_height, top + cell_height / 2 - 0.5]])
    projected = cv2.warpAffine(grid.astype(np.float32), transform, photo_size, borderMode=cv2.BORDER_REPLICATE)
    width, height = photo_size
    crop_left, crop_top, crop_right, crop_bottom = np.multiply(config.crop or (0, 0, 1, 1), (*photo_size, *photo_size))
    x = np.arange(width) + 0.5
    y = np.arange(height) + 0.5
    projected[:, (x < max(left, crop_left)) | (x > min(right, crop_right))] = -np.inf
    projected[(y < max(top, crop_top)) | (y > min(bottom, crop_bottom))] = -np.inf
    return projected


def compute_mask(patch_scores: np.ndarray) -> np.ndarray:
    """Return where an image that has a defect has it. The mask always holds the peak.

    A gross defect also raises the scores around it, so the level rises with the peak.
    """
    peak = float(patch_scores.max())
    return patch_scores > min(_MASK_PEAK_SHARE * peak, peak - _MIN_MASK_DEPTH)
