"""Scaling high-bit-depth values to the range 0 to 255."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shuffletruffle.params.inputs import Levels

Extent = tuple[float, float]  # The lowest and the highest value.

STANDARD_WHITE_LEVELS = [1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16))]
OUTLIER_FRACTION = 1e-4


def compute_extent(values: np.ndarray) -> Extent:
    """Return the range of `values` without `OUTLIER_FRACTION` at each end, so that a hot pixel darkens nothing."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 0
    outlier_count = round(OUTLIER_FRACTION * finite.size + 0.4)
    finite.partition([outlier_count, -1 - outlier_count])
    return float(finite[outlier_count]), float(finite[-1 - outlier_count])


def infer_levels(extents: Iterable[Extent]) -> Levels:
    """Return the standard range that `extents` fill well, such as 0 to 1 or 12 bits, or else their union."""
    lows, highs = zip(*extents, strict=True)
    low, high = min(lows), max(highs)
    for white in STANDARD_WHITE_LEVELS:
        is_in_range = low >= 0 and high <= white
        fills_range = high > white / 4 and high - low > white / 16
        if is_in_range and (fills_range or low == high):
            return Levels(black=0, white=white)
    return Levels(black=low, white=high) if low < high else Levels(black=min(low, 0), white=max(high, 0))


def scale_to_uint8(values: np.ndarray, levels: Levels) -> NDArray[np.uint8]:
    """Map `values` linearly from `levels` to 0 to 255. Values outside are clipped, and NaN becomes 0."""
    scaled = values.astype(np.result_type(values, np.float32))
    scaled.clip(levels.black, levels.white, out=scaled)
    scaled -= levels.black
    scaled *= 255 / (levels.white - levels.black)
    return np.nan_to_num(scaled, copy=False).round(out=scaled).astype(np.uint8)
