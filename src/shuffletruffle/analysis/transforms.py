"""The image operations behind the perturbations. Each transforms a batch on its device.

`images` are uint8, N x H x W x 3, and `patches` are N x count x height x width x 3. `rngs` has a generator per image.
Random samples are drawn on the CPU, so that they are the same on every device.
"""

__lazy_modules__ = ["scipy.ndimage", "torchvision.transforms.v2"]

import io
import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from scipy.ndimage import gaussian_filter1d
from torch import Tensor
from torchvision.transforms.v2 import functional

MID_GRAY = 128
LUMA_WEIGHTS = (19595, 38470, 7471)  # ITU-R BT.601 in 16-bit fixed point, which gives the same levels as Pillow.
BILATERAL_SPATIAL_SIGMA = 75
Generators = Sequence[Generator]


def sample_per_image(rngs: Generators, sample: Callable[[Generator], np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack([sample(rng) for rng in rngs])).to(device)


def sample_permutations(rngs: Generators, length: int, device: torch.device) -> Tensor:
    return sample_per_image(rngs, lambda rng: rng.permutation(length), device)


def select_per_image(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[n, indices[n]]` for each n. `index_select` copies whole rows, and so is faster than indexing."""
    offsets = values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return values.flatten(0, 1).index_select(0, (indices + offsets).flatten()).unflatten(0, indices.shape)


def round_to_uint8(values: Tensor) -> Tensor:
    return values.round().clamp_(0, 255).to(torch.uint8)


def rotate_patches(patches: Tensor, rngs: Generators) -> Tensor:
    """Rotate each of the square `patches` by a random multiple of 90 degrees."""
    patch_count = patches.shape[1]
    quarter_turns = sample_per_image(rngs, lambda rng: rng.integers(4, size=patch_count), patches.device)
    rotations = torch.cat([patches.rot90(turn_count, (2, 3)) for turn_count in range(4)], dim=1)
    return select_per_image(rotations, quarter_turns * patch_count + torch.arange(patch_count, device=patches.device))


def drop_patches(patches: Tensor, rngs: Generators, percent: int) -> Tensor:
    """Fill a random `percent` percent of each image's `patches` with mid-gray."""
    patch_count = patches.shape[1]
    is_dropped = sample_permutations(rngs, patch_count, patches.device) < round(patch_count * percent / 100)
    return patches.masked_fill(is_dropped[:, :, None, None, None], 0.5 if patches.is_floating_point() else MID_GRAY)


def shuffle_pixels(patches: Tensor, rngs: Generators) -> Tensor:
    """Shuffle the pixels within each of `patches`, by independent permutations."""
    pixels = patches.flatten(2, 3)
    identity = np.tile(np.arange(pixels.shape[2]), (pixels.shape[1], 1))
    order = sample_per_image(rngs, lambda rng: rng.permuted(identity, axis=1), patches.device)
    return select_per_image(pixels.flatten(0, 1), order.flatten(0, 1)).view(patches.shape)


def shuffle_channels(images: Tensor, rngs: Generators) -> Tensor:
    """Put the color channels of each of `images` in one of the six orders, at random."""
    return select_per_image(images.movedim(3, 1), sample_permutations(rngs, 3, images.device)).movedim(1, 3)


def add_noise(images: Tensor, rngs: Generators, sigma: float) -> Tensor:
    """Add independent Gaussian noise to every channel of `images`. `sigma` is on a scale of 0 to 255."""
    noise = sample_per_image(rngs, lambda rng: rng.standard_normal(images.shape[1:], np.float32), images.device)
    return round_to_uint8(noise.mul_(sigma).add_(images))


def convert_to_gray(images: Tensor, _rngs: Generators) -> Tensor:
    """Replace every channel of `images` with the luma."""
    red, green, blue = (weight * channel.int() for weight, channel in zip(LUMA_WEIGHTS, images.unbind(3), strict=True))
    luma = ((red + green + blue + 2**15) >> 16).to(torch.uint8)
    return torch.stack([luma] * 3, dim=3)


def scale_contrast(images: Tensor, _rngs: Generators, percent: int) -> Tensor:
    """Scale each pixel's difference from its image's mean luma to `percent` percent."""
    scaled = functional.adjust_contrast(images.movedim(3, 1) / 255, percent / 100)
    return round_to_uint8(255 * scaled).movedim(1, 3)


def compress_as_jpeg(image: np.ndarray, _rng: Generator, quality: int) -> np.ndarray:
    """Encode and decode one `image` at the JPEG `quality`. It is not batched, since GPU codecs give other pixels."""
    file = io.BytesIO()
    Image.fromarray(image).save(file, "jpeg", quality=quality)
    return np.asarray(Image.open(file))


def apply_gaussian_blur(images: Tensor, _rngs: Generators, sigma: float) -> Tensor:
    """Blur `images` by `sigma` pixels, repeating the edge pixels. As matrix products, any `sigma` costs the same."""
    vertical, horizontal = (
        torch.from_numpy(gaussian_filter1d(np.eye(length, dtype=np.float32), sigma, 0, mode="nearest")).to(
            images.device
        )
        for length in images.shape[1:3]
    )
    return round_to_uint8(vertical @ images.movedim(3, 1).float() @ horizontal.T).movedim(1, 3)


def apply_bilateral_filter(images: Tensor, _rngs: Generators, diameter: int) -> Tensor:
    """Smooth `images` as OpenCV's `bilateralFilter` does: in a disk of `diameter`, by the L1 distance of colors.

    The color sigma grows with `diameter`, as in Burgert et al.'s series from 50 at 4 pixels to 200 at 14.
    """
    color_sigma = 15 * diameter - 10
    radius = max(diameter // 2, 1)
    height, width = images.shape[1:3]
    center = images.movedim(3, 1).float().contiguous()
    row_indices, column_indices = (np.pad(np.arange(length), radius, "reflect").tolist() for length in (height, width))
    padded = center[:, :, row_indices][:, :, :, column_indices]
    weighted_sum = torch.zeros_like(center)
    weight_sum = torch.zeros_like(center[:, :1])
    for top, left in product(range(2 * radius + 1), repeat=2):
        if (distance := math.hypot(top - radius, left - radius)) <= radius:
            neighbor = padded[:, :, top : top + height, left : left + width]
            exponent = (neighbor - center).abs_().sum(1, keepdim=True).div_(color_sigma).square_()
            weight = exponent.add_((distance / BILATERAL_SPATIAL_SIGMA) ** 2).mul_(-0.5).exp_()
            weighted_sum.addcmul_(weight, neighbor)
            weight_sum += weight
    return round_to_uint8(weighted_sum / weight_sum).movedim(1, 3)
