"""Splitting NCHW images into square patches, and permuting the patches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.data.images import Images


def as_tensors(images: Images, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Return the pixels (uint8 NCHW, in channels-last memory format) and the labels of `images`, on `device`."""
    return torch.from_numpy(images.data).to(device).permute(0, 3, 1, 2), torch.from_numpy(images.labels).to(device)


def cut(images: Tensor, patch_size: int) -> Tensor:
    """Split NCHW `images` into patches in raster order: N x patches x `patch_size` x `patch_size` x C."""
    batch_size, channels, height, width = images.shape
    row_count, column_count = height // patch_size, width // patch_size
    grid = images.permute(0, 2, 3, 1).reshape(batch_size, row_count, patch_size, column_count, patch_size, channels)
    return grid.transpose(2, 3).flatten(1, 2)


def join_patches(patches: Tensor) -> Tensor:
    """Assemble `patches` (N x patches x height x width x C) into square NCHW images. The inverse of `cut`."""
    batch_size, patch_count, patch_size, _, channels = patches.shape
    grid_size = math.isqrt(patch_count)
    grid = patches.unflatten(1, (grid_size, grid_size)).transpose(2, 3)
    return grid.reshape(batch_size, grid_size * patch_size, grid_size * patch_size, channels).permute(0, 3, 1, 2)


def permute_patches(images: Tensor, patch_size: int, order: Tensor) -> Tensor:
    """Return `images` with the patch `order[n, i]` of image n at position i. Patches have `patch_size` pixels."""
    batch_indices = torch.arange(len(images), device=images.device)[:, None]
    return join_patches(cut(images, patch_size)[batch_indices, order.to(images.device)])


def shuffle_patches(images: Tensor, patch_size: int, seed: int) -> Tensor:
    """Permute the `patch_size`-pixel patches of each of `images` independently and uniformly, by `seed`."""
    generator = torch.Generator().manual_seed(seed + patch_size)
    patch_count = (images.shape[-1] // patch_size) ** 2
    sort_keys = torch.rand(len(images), patch_count, generator=generator, dtype=torch.float64)
    return permute_patches(images, patch_size, sort_keys.argsort())


def sort_patches(images: Tensor, patch_size: int) -> Tensor:
    """Sort the `patch_size`-pixel patches of `images` by content, so that all shuffles give the same bytes."""
    patch_bytes = cut(images.detach(), patch_size).flatten(2).contiguous().view(torch.uint8)
    words = F.pad(patch_bytes, (0, -patch_bytes.shape[-1] % 8)).contiguous().view(torch.int64)
    order = torch.arange(words.shape[1], device=images.device).expand(words.shape[:2])
    for word in words.unbind(-1):  # A radix sort, eight bytes at a time. Only equal patches can tie.
        order = order.gather(1, word.gather(1, order).argsort(stable=True))
    return permute_patches(images, patch_size, order)
