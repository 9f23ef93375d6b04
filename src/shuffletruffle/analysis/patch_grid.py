"""The grid of patches that a perturbation acts on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class PatchGrid(NamedTuple):
    """A grid at the center of an image. Any margin around it is not part of a patch."""

    row_count: int
    column_count: int
    patch_height: int
    patch_width: int

    @property
    def patch_count(self) -> int:
        return self.row_count * self.column_count

    def count_pixels(self) -> int:
        return self.patch_count * self.patch_height * self.patch_width

    def get_margins(self, height: int, width: int) -> tuple[int, int]:
        """Return the pixels above and to the left of the grid, in an image of `height` by `width`."""
        return (height - self.row_count * self.patch_height) // 2, (width - self.column_count * self.patch_width) // 2

    def transform_patches(self, images: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Return a copy of NHWC `images`, with `transform` applied to their N x count x height x width x 3 patches."""
        patches = self.crop_margins(images).unflatten(2, (self.column_count, -1)).unflatten(1, (self.row_count, -1))
        transformed = transform(patches.transpose(2, 3).flatten(1, 2)).unflatten(1, (self.row_count, -1))
        return self.restore_margins(transformed.transpose(2, 3).flatten(3, 4).flatten(1, 2), images)

    def reorder_patches(self, images: Tensor, order: Tensor) -> Tensor:
        """Return NHWC `images` with the patch `order[n, i]` of image n at position i.

        Unlike `transform_patches`, it copies the pixels only once, in segments that are one row of one patch.
        """
        center = self.crop_margins(images)
        segments = center.reshape(-1, self.patch_width * images.shape[3])
        shape = len(images), self.row_count, self.patch_height, self.column_count
        indices = torch.arange(len(segments), device=images.device).view(shape)
        first_segments = indices[:, :, 0].flatten(1).gather(1, order).view_as(indices[:, :, :1])
        sources = first_segments + indices[0, 0, :, :1]
        return self.restore_margins(segments.index_select(0, sources.flatten()).view(center.shape), images)

    def crop_margins(self, images: Tensor) -> Tensor:
        """Return a view of the part of `images` that the patches cover."""
        top, left = self.get_margins(images.shape[1], images.shape[2])
        rows = images.narrow(1, top, self.row_count * self.patch_height)
        return rows.narrow(2, left, self.column_count * self.patch_width)

    def restore_margins(self, center: Tensor, images: Tensor) -> Tensor:
        """Return `center` inside the margins of `images`."""
        if center.shape == images.shape:
            return center.contiguous()
        result = images.clone()
        self.crop_margins(result).copy_(center)
        return result
