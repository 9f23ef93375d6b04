"""Adjacency in a square grid of patches.

An `order` is [batch, position]: the index of the patch at each grid position, in raster order. The four directions are
right, down, left and up. The index `patch_count` stands for the image border.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def get_neighbors(order: Tensor) -> Tensor:
    """Return [batch, direction, position]: the index of the adjacent patch in `order`, or of the border."""
    patch_count = order.shape[1]
    grid = F.pad(order.unflatten(1, (math.isqrt(patch_count), -1)), (1, 1, 1, 1), value=patch_count)
    return torch.stack([grid[:, 1:-1, 2:], grid[:, 2:, 1:-1], grid[:, 1:-1, :-2], grid[:, :-2, 1:-1]], 1).flatten(2)


def expand_directions(pair_values: Tensor) -> Tensor:
    """Extend `pair_values` from [batch, 2, i, j] to [batch, 4, i, j]. Left and up are right and down, transposed."""
    return torch.cat([pair_values, pair_values.mT], 1)


def gather_edge_values(pair_values: Tensor, order: Tensor) -> Tensor:
    """Return [batch, direction, position]: the entry of `pair_values` for each patch in `order` and its neighbor.

    `pair_values` is [batch, 2, patch_count + 1, patch_count + 1], so it includes the border.
    """
    batch_indices = torch.arange(len(order), device=order.device)[:, None, None]
    directions = torch.arange(4, device=order.device)[:, None]
    return expand_directions(pair_values)[batch_indices, directions, order[:, None], get_neighbors(order)]


def pad_border(scores: Tensor) -> Tensor:
    """Append a row and a column for the border. They are zero, because `scores` are log odds relative to the border."""
    return F.pad(scores, (0, 1, 0, 1))
