"""Rendering of a DICOM image by its own rules: modality LUT, window or VOI LUT, and photometric interpretation."""

from typing import IO

import numpy as np
import pydicom
from PIL import Image
from pydicom import pixels

from pipeline.data.bit_depth import ScaledSamples, scale_samples
from pipeline.data.decode_errors import ImageDecodeError

_EXTREME_VALUES = np.array([-1e12, 1e12])


class DicomReader:
    """A single-frame DICOM image. The constructor raises `ImageDecodeError` for any other DICOM file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._dataset = dataset = pydicom.dcmread(file)
        if "Rows" not in dataset:
            raise ImageDecodeError("a DICOM file without an image")
        if (frame_count := int(dataset.get("NumberOfFrames") or 1)) > 1:
            raise ImageDecodeError(f"a DICOM file with several frames; save the frame to use ({frame_count} frames)")
        self.size = (int(dataset.Columns), int(dataset.Rows))
        syntax = dataset.file_meta.TransferSyntaxUID
        try:
            is_decodable = pixels.get_decoder(syntax).is_available
        except NotImplementedError:
            is_decodable = False
        if not is_decodable:
            raise ImageDecodeError(
                f"a DICOM compression for which pydicom has no decoder installed; decompress the file ({syntax.name})"
            )

    def read_image(self, bit_depth: int | None) -> tuple[Image.Image, int]:
        """Return an 8-bit image, and the number of bits in use if `bit_depth` determined its scale."""
        dataset = self._dataset
        samples = dataset.pixel_array  # YBR is converted to RGB
        photometric = dataset.PhotometricInterpretation
        if photometric == "PALETTE COLOR":
            colors = pixels.apply_color_lut(samples, dataset)
            return Image.fromarray(_map_range(colors, 0, np.iinfo(colors.dtype).max)), 0
        if samples.ndim == 3:
            return Image.fromarray(self._scale_stored_samples(samples, bit_depth).pixels), 0
        gray_pixels, used_bits = self._render_grayscale(samples, bit_depth)
        return Image.fromarray(255 - gray_pixels if photometric == "MONOCHROME1" else gray_pixels), used_bits

    def _render_grayscale(self, samples: np.ndarray, bit_depth: int | None) -> ScaledSamples:
        dataset = self._dataset
        if dataset.get("WindowCenter") is not None and dataset.get("WindowWidth"):
            values = pixels.apply_windowing(pixels.apply_modality_lut(samples, dataset), dataset)
            with np.errstate(over="ignore"):  # a sigmoid window
                black, white = pixels.apply_windowing(_EXTREME_VALUES, dataset)
            return ScaledSamples(_map_range(values, min(black, white), max(black, white)), 0)
        if tables := dataset.get("VOILUTSequence"):
            indices = np.rint(pixels.apply_modality_lut(samples, dataset)).astype(np.int64)
            white = 2 ** tables[0].LUTDescriptor[2] - 1
            return ScaledSamples(_map_range(pixels.apply_voi_lut(indices, dataset), 0, white), 0)
        if samples.dtype.kind != "u" or "ModalityLUTSequence" in dataset or (dataset.get("RescaleSlope") or 1) < 0:
            values = pixels.apply_modality_lut(samples, dataset)
            return ScaledSamples(_map_range(values, float(values.min()), float(values.max())), 0)
        return self._scale_stored_samples(samples, bit_depth)

    def _scale_stored_samples(self, samples: np.ndarray, bit_depth: int | None) -> ScaledSamples:
        stored_bits = self._dataset.BitsStored
        if stored_bits >= 16 and samples.ndim == 2:
            return scale_samples(samples, bit_depth)
        return ScaledSamples(_map_range(samples, 0, 2**stored_bits - 1), 0)


def _map_range(values: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = (values.astype(np.float32) - black) * (255 / ((white - black) or 1))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
