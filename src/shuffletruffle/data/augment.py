"""Batched augmentation of uint8 NCHW images on their device. Each image gets its own random parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.data.patches import permute_patches
from shuffletruffle.data.randaugment import apply_randaugment
from shuffletruffle.params.recipe import Augmentation


def augment_batch(
    images: Tensor, targets: Tensor, settings: Augmentation, flip_counters: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `images` and `targets` after the augmentations in `settings`.

    Args:
        targets: N x classes probabilities, since CutMix and MixUp interpolate them.
        flip_counters: One counter per image, which increases by one each epoch. `flip: alternate` flips on odd values.
    """
    if settings.crop_padding:
        images = crop_randomly(images, settings.crop_padding, settings.reflect)
    if settings.flip:
        flip_mask = flip_counters % 2 if settings.flip == "alternate" else torch.rand(len(images)) < 0.5
        images = flip_images(images, flip_mask)
    images = apply_randaugment(images, settings.randaugment_ops, settings.magnitude)
    if settings.cutout:
        images = apply_cutout(images, settings.cutout)
    if settings.mix:
        images, targets = mix_batch(images, targets, settings.mix, settings.mixup_alpha)
    if settings.shuffle:
        assert settings.shuffle_size
        images = shuffle_random_subset(images, settings.shuffle, settings.shuffle_size)
    return images, targets


def crop_randomly(images: Tensor, padding: int, reflect: bool) -> Tensor:
    batch_size, channels, size, _ = images.shape
    padded = F.pad(images, [padding] * 4, mode="reflect" if reflect else "constant").permute(0, 2, 3, 1)
    # With width and channels flattened into one dimension, a window is `size` contiguous rows of bytes.
    windows = padded.flatten(2).unfold(1, size, 1).unfold(2, size * channels, channels)
    top, left = torch.randint(2 * padding + 1, (2, batch_size), device=images.device)
    crops = windows[torch.arange(batch_size, device=images.device), top, left]
    return crops.unflatten(2, (size, channels)).permute(0, 3, 1, 2)


def flip_images(images: Tensor, flip_mask: Tensor) -> Tensor:
    indices = flip_mask.nonzero().flatten().to(images.device)
    return images.index_put((indices,), images[indices].flip(-1))


def resize_batch(images: Tensor, size: int) -> Tensor:
    """Resize the uint8 NCHW `images` to `size` x `size` by bilinear interpolation."""
    return F.interpolate(images.float(), size, mode="bilinear").round_().to(torch.uint8)


def apply_cutout(images: Tensor, side_length: int) -> Tensor:
    """Fill a random square of `side_length` pixels in each image with mid-gray, which is close to the mean."""
    side_lengths = torch.full((len(images),), side_length, device=images.device)
    return images.masked_fill(sample_square_masks(images, side_lengths), 128)


def mix_batch(images: Tensor, targets: Tensor, probability: float, alpha: float) -> tuple[Tensor, Tensor]:
    """With `probability`, mix each image with the previous one in the batch, by CutMix or MixUp equally often.

    The MixUp weight is sampled from Beta(`alpha`, `alpha`), and reflected to at most 0.5.
    """
    batch_size, _, _, size = images.shape
    selector, area_fraction = torch.rand(2, batch_size, device=images.device)
    uses_cutmix = selector < probability / 2
    uses_mixup = (probability / 2 <= selector) & (selector < probability)
    cutmix_masks = sample_square_masks(images, (area_fraction.sqrt() * size).long() * uses_cutmix)
    mixup_weights = torch.distributions.Beta(alpha, alpha).sample((batch_size,)).to(images.device)
    mixup_weights = torch.minimum(mixup_weights, 1 - mixup_weights) * uses_mixup
    weights = cutmix_masks + mixup_weights.view(-1, 1, 1, 1)  # N x 1 x H x W
    mixed = images.float().lerp_(images.roll(1, 0).float(), weights).round_().to(torch.uint8)
    return mixed, targets.lerp(targets.roll(1, 0), weights.mean((1, 2, 3))[:, None])


def shuffle_random_subset(images: Tensor, probability: float, patch_size: int) -> Tensor:
    sort_keys = torch.rand(len(images), (images.shape[-1] // patch_size) ** 2, device=images.device)
    is_shuffled = torch.rand(len(images), 1, device=images.device) < probability
    # The keys of the other images become 0, so the stable sort keeps their order.
    return permute_patches(images, patch_size, (sort_keys * is_shuffled).argsort(stable=True))


def sample_square_masks(images: Tensor, side_lengths: Tensor) -> Tensor:
    """Return N x 1 x H x W masks, each of one square with its entry of `side_lengths`, entirely inside the image."""
    size = images.shape[-1]
    corners = (torch.rand(2, len(images), device=images.device) * (size - side_lengths + 1)).long()
    offsets = torch.arange(size, device=images.device) - corners[..., None]  # 2 x N x size
    row_mask, column_mask = (offsets >= 0) & (offsets < side_lengths[:, None])
    return row_mask[:, None, :, None] & column_mask[:, None, None, :]
