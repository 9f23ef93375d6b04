"""Inferring preprocessing settings from a transformers image processor, and verifying them against its output."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shuffletruffle.data.resizing import resize_and_crop
from shuffletruffle.params.inputs import Framing

PROBE_SHAPE = (301, 412, 3)
MAX_PIXEL_ERROR = 0.05  # On a scale of 0 to 255.
INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's `Resampling`.


class Preprocessing(NamedTuple):
    framing: Framing
    mean: list[float]
    std: list[float]
    is_bgr: bool  # Whether the model takes BGR. `mean` and `std` are in RGB order either way.


def reproduce_processor(processor: Any) -> Preprocessing | None:
    """Return the settings that give the same pixels as `processor` on a noise image, or None if there are none."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=PROBE_SHAPE, dtype=np.uint8))
    processed = run_processor(processor, image)
    if processed.ndim != 3:
        return None
    size = processed.shape[-1]
    if processed.shape != (3, size, size):
        return None
    mean, std = measure_normalization(processor, image.size, size)
    expected_pixels = 255 * (processed.transpose(1, 2, 0) * std + mean)  # (size, size, 3)
    for framing in list_candidate_framings(processor, size):
        candidate_pixels = np.asarray(resize_and_crop(image, framing))
        for is_bgr in (False, True):
            to_rgb = slice(None, None, -1 if is_bgr else 1)
            if np.abs(candidate_pixels - expected_pixels[..., to_rgb]).max() < MAX_PIXEL_ERROR:
                return Preprocessing(framing, mean[to_rgb].round(6).tolist(), std[to_rgb].round(6).tolist(), is_bgr)
    return None


def run_processor(processor: Any, image: Image.Image) -> np.ndarray:
    return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64)


def measure_normalization(
    processor: Any, input_size: tuple[int, int], output_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's mean and std. Normalization is affine, so a black and a white image determine it."""
    center = output_size // 2
    black = run_processor(processor, Image.new("RGB", input_size, "black"))[:, center, center]
    white = run_processor(processor, Image.new("RGB", input_size, "white"))[:, center, center]
    return -black / (white - black), 1 / (white - black)


def list_candidate_framings(processor: Any, size: int) -> list[Framing]:
    """Return each resize and crop to `size` that `processor` may perform. Processors read `size` differently."""
    size_config = getattr(processor, "size", None) or {}
    side = size_config.get("shortest_edge") or size_config.get("height") or size
    crop_fraction = getattr(processor, "crop_pct", None) or 1
    resizes = dict.fromkeys([side, int(side / crop_fraction), int(side * 256 / 224)])
    interpolation: Any = INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    libraries: list[Any] = ["transformers", "torchvision"]
    create_framing = partial(Framing, size=size, interpolation=interpolation, colour_profile=False)
    return [
        create_framing(library=library, resize=resize, squash=squash)
        for library, resize, squash in product(libraries, resizes, (False, True))
    ]
