"""Batched RandAugment (Cubuk et al.), sampled independently for each image.

At a fixed magnitude there are only 23 distinct transforms: fourteen operations, nine of them with two signs.
So each image samples a transform, and each transform runs once, on all the images that sampled it.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torchvision.transforms.v2.functional as TF
from torch import Tensor

Operation = Callable[[Tensor, float], Tensor]  # It takes uint8 NCHW images and a strength in [-1, 1].
MAX_MAGNITUDE = 30


def apply_affine(images: Tensor, **arguments: object) -> Tensor:
    identity = {"angle": 0.0, "translate": [0, 0], "scale": 1.0, "shear": [0.0, 0.0]}
    return TF.affine(images, **(identity | arguments))


def compute_shear_degrees(strength: float) -> float:
    return math.degrees(math.atan(0.3 * strength))


def compute_translation(images: Tensor, strength: float) -> int:
    return int(150 / 331 * images.shape[-1] * strength)  # In pixels. The ratio is torchvision's.


def convert_to_gather(warp: Operation) -> Operation:
    """Return the nearest-neighbor `warp` as a `gather`, whose indices come from warping an index image once."""

    @cache
    def compute_source_indices(size: int, strength: float, device: torch.device) -> Tensor:
        index_image = torch.arange(1.0, size * size + 1).view(1, size, size)  # Index 0 is the black fill.
        pixel_indices = warp(index_image, strength).long().view(-1, 1)
        return (3 * pixel_indices + torch.arange(3)).flatten().to(device)

    def gather_pixels(images: Tensor, strength: float) -> Tensor:
        batch_size, _, size, _ = images.shape
        padded = torch.nn.functional.pad(images.permute(0, 2, 3, 1).flatten(1), (3, 0))  # Prepend a black pixel.
        warped = padded.gather(1, compute_source_indices(size, strength, images.device).expand(batch_size, -1))
        return warped.view(batch_size, size, size, 3).permute(0, 3, 1, 2)

    return gather_pixels


def shear_x(images: Tensor, strength: float) -> Tensor:
    return apply_affine(images, shear=[compute_shear_degrees(strength), 0.0], center=[0, 0])


def shear_y(images: Tensor, strength: float) -> Tensor:
    return apply_affine(images, shear=[0.0, compute_shear_degrees(strength)], center=[0, 0])


def translate_x(images: Tensor, strength: float) -> Tensor:
    return apply_affine(images, translate=[compute_translation(images, strength), 0])


def translate_y(images: Tensor, strength: float) -> Tensor:
    return apply_affine(images, translate=[0, compute_translation(images, strength)])


SIGNED_OPERATIONS: dict[str, Operation] = {
    "ShearX": convert_to_gather(shear_x),
    "ShearY": convert_to_gather(shear_y),
    "TranslateX": convert_to_gather(translate_x),
    "TranslateY": convert_to_gather(translate_y),
    "Rotate": convert_to_gather(lambda images, strength: TF.rotate(images, 30 * strength)),
    "Brightness": lambda images, strength: TF.adjust_brightness(images, 1 + 0.9 * strength),
    "Color": lambda images, strength: TF.adjust_saturation(images.contiguous(), 1 + 0.9 * strength),
    "Contrast": lambda images, strength: TF.adjust_contrast(images.contiguous(), 1 + 0.9 * strength),
    "Sharpness": lambda images, strength: TF.adjust_sharpness(images.contiguous(), 1 + 0.9 * strength),
}
UNSIGNED_OPERATIONS: dict[str, Operation] = {
    "Identity": lambda images, strength: images,
    "Posterize": lambda images, strength: TF.posterize(images, 8 - round(4 * strength)),
    "Solarize": lambda images, strength: TF.solarize(images, math.ceil(255 * (1 - strength))),
    "AutoContrast": lambda images, strength: TF.autocontrast(images.contiguous()),
    "Equalize": lambda images, strength: TF.equalize(images.contiguous()),
}
TRANSFORMS = [(operation, sign) for operation in SIGNED_OPERATIONS.values() for sign in (1, -1)]
TRANSFORMS += [(operation, 1) for operation in UNSIGNED_OPERATIONS.values()]
# An unsigned operation has one transform instead of two. Its double weight makes all operations equally likely.
TRANSFORM_WEIGHTS = torch.tensor([1.0] * 2 * len(SIGNED_OPERATIONS) + [2.0] * len(UNSIGNED_OPERATIONS))


def apply_randaugment(images: Tensor, operation_count: int, magnitude: int) -> Tensor:
    """Apply `operation_count` random operations to each of the uint8 NCHW `images`, at `magnitude` (0 to 30)."""
    for _ in range(operation_count):
        # Sampled on the CPU, so that reading the group sizes does not synchronize with the device.
        transform_indices = torch.multinomial(TRANSFORM_WEIGHTS, len(images), replacement=True)
        group_sizes = transform_indices.bincount(minlength=len(TRANSFORMS)).tolist()
        groups = transform_indices.argsort(stable=True).to(images.device).split(group_sizes)
        augmented = torch.empty_like(images)
        for (operation, sign), group in zip(TRANSFORMS, groups, strict=True):
            if len(group):
                augmented[group] = operation(images[group], sign * magnitude / MAX_MAGNITUDE)
        images = augmented
    return images
