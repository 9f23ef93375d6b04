"""Detecting the value range of arrays that are not uint8, so that no image is normalized twice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from shuffletruffle.data.loading import measure_levels
from shuffletruffle.data.readers.image_data import DataSplit
from shuffletruffle.errors import UserError
from shuffletruffle.params.inputs import Inputs

INSPECTED_IMAGE_COUNT = 256
RANGE_TOLERANCE = 0.5  # Both tolerances are on a scale of 0 to 255.
ROUNDING_TOLERANCE = 0.2
MAX_NORMALIZED_VALUE = 8  # Floats that stay at or below this are not assumed to be on a scale of 0 to 255.
ADVICE = (
    "Pass uint8 images or floats from 0 to 1. Normalized images are recognized only if they are 8-bit pixels "
    "normalized with a model's own `mean` and `std`"
)


@dataclass(frozen=True)
class PixelScale:
    """A value range, defined by the transform `values * gain + offset` that maps it to 0 to 255."""

    description: str
    gain: np.ndarray | float
    offset: np.ndarray | float = 0
    requires_integers: bool = False  # Whether the transformed values must be close to integers.
    clips: bool = False  # Whether out-of-range values are clipped, instead of rejected.

    def convert_to_uint8(self, values: np.ndarray) -> NDArray[np.uint8] | None:
        """Return `values` as uint8, or None if they are not on this scale."""
        pixels = values.astype(np.float32) * self.gain + self.offset
        rounded = pixels.clip(0, 255).round()
        tolerance = ROUNDING_TOLERANCE if self.requires_integers else RANGE_TOLERANCE + 0.01
        return rounded.astype(np.uint8) if self.clips or np.abs(pixels - rounded).max() <= tolerance else None

    def require_pixels(self, values: np.ndarray, image_name: str) -> NDArray[np.uint8]:
        """Return `values` as uint8, or raise `UserError` for `image_name` if they are not on this scale."""
        if (pixels := self.convert_to_uint8(values)) is None:
            raise UserError(f"the first images are {self.description}, but image {image_name} is not. {ADVICE}")
        return pixels


UNIT_FLOATS = PixelScale("floats from 0 to 1", 255)
BYTE_FLOATS = PixelScale("floats from 0 to 255", 1)


def detect_pixel_scale(split: DataSplit, all_inputs: list[Inputs]) -> PixelScale | None:
    """Return the scale of the arrays in `split`, or None for uint8 arrays and encoded images.

    `all_inputs` has each model's `mean` and `std`, by which normalized floats are recognized.
    """
    first_image = next((sample.image for sample in split.read_samples()), None)
    if not isinstance(first_image, np.ndarray) or first_image.dtype == np.uint8:
        return None
    if first_image.dtype.kind != "f":
        return detect_integer_scale(split)
    candidates = list_float_scales(all_inputs, first_image.shape[-1])
    low, high = np.inf, -np.inf
    for image in islice(iter_arrays(split), INSPECTED_IMAGE_COUNT):
        candidates = [scale for scale in candidates if scale.convert_to_uint8(image) is not None]
        low, high = np.minimum(low, image.min()), np.maximum(high, image.max())
    candidates = [scale for scale in candidates if scale is not BYTE_FLOATS or high > MAX_NORMALIZED_VALUE]
    if not candidates:
        raise UserError(
            f"pixel values range from {low:.4g} to {high:.4g}: they are normalized, or on an unknown scale. {ADVICE}"
        )
    return candidates[0]


def list_float_scales(all_inputs: Iterable[Inputs], channel_count: int) -> list[PixelScale]:
    normalized = [
        PixelScale(
            f"normalized with mean {inputs.mean} and std {inputs.std}",
            gain=255 * np.float32(inputs.std),
            offset=255 * np.float32(inputs.mean),
            requires_integers=True,
        )
        for inputs in all_inputs
        if channel_count <= 3 and any(inputs.mean)
    ]
    return [*normalized, UNIT_FLOATS, BYTE_FLOATS]


def detect_integer_scale(split: DataSplit) -> PixelScale:
    extremes = np.array([(image.min(), image.max()) for image in iter_arrays(split)])
    if extremes.min() >= 0 and 1 < extremes.max() <= 255:
        return PixelScale("integers from 0 to 255", 1)
    levels = measure_levels(split.read_samples())
    assert levels
    gain = 255 / (levels.white - levels.black)
    return PixelScale(f"integers from {levels.black:g} to {levels.white:g}", gain, -gain * levels.black, clips=True)


def iter_arrays(split: DataSplit) -> Iterator[np.ndarray]:
    return (sample.image for sample in split.read_samples() if isinstance(sample.image, np.ndarray))
