"""Greedy placement, which builds the initial arrangement one patch at a time."""

import math

import torch
from torch import Tensor

from shuffletruffle.models.jigsaw.grid import expand_directions

MIN_LOG_RATIO = -12  # So that one mismatched edge cannot outweigh three matched ones.


def arrange_greedily(match_probabilities: Tensor) -> Tensor:
    """Return an order [batch, position], built from `match_probabilities` by adding the best adjacent patch each step.

    It starts from the patch with the most confident matches. That patch's true position is unknown, so the canvas is a
    torus with one spare row and one spare column. Those stay empty, and mark the image border at the end.
    """
    probabilities = expand_directions(match_probabilities[..., :-1, :-1])
    batch_size, _, patch_count, _ = probabilities.shape
    device = probabilities.device
    canvas_side = math.isqrt(patch_count) + 1
    batch_indices = torch.arange(batch_size, device=device)
    log_ratios = (probabilities * patch_count).log().clamp(min=MIN_LOG_RATIO)  # Relative to a uniform distribution.
    adjacent_cells = get_torus_neighbors(canvas_side, device)

    canvas = batch_indices.new_full((batch_size, canvas_side**2), -1)  # [batch, cell]: a patch index, or -1 if empty
    placement_scores = probabilities.new_zeros(batch_size, canvas_side**2, patch_count)  # [batch, cell, patch]
    has_neighbor = torch.zeros_like(canvas, dtype=torch.bool)
    occupied_rows, occupied_columns = has_neighbor.new_zeros(2, batch_size, canvas_side)
    cell = torch.zeros_like(batch_indices)
    patch = probabilities.amax(3).sum(1).argmax(1)
    for _ in range(patch_count):
        canvas[batch_indices, cell] = patch
        occupied_rows[batch_indices, cell // canvas_side] = True
        occupied_columns[batch_indices, cell % canvas_side] = True
        neighbors = batch_indices[:, None], adjacent_cells[cell]
        has_neighbor[neighbors] = True
        placement_scores[neighbors] += log_ratios[batch_indices, :, patch]
        placement_scores[batch_indices, :, patch] = -math.inf
        is_allowed = get_allowed_lines(occupied_rows)[:, :, None] & get_allowed_lines(occupied_columns)[:, None]
        is_candidate = has_neighbor & (canvas < 0) & is_allowed.flatten(1)
        cell = placement_scores.amax(2).where(is_candidate, -math.inf).argmax(1)
        patch = placement_scores[batch_indices, cell].argmax(1)
    cells = unwrap_lines(occupied_rows)[:, :, None] * canvas_side + unwrap_lines(occupied_columns)[:, None]
    return canvas.gather(1, cells.flatten(1))


def get_torus_neighbors(side: int, device: torch.device) -> Tensor:
    """Return [cell, direction]: the adjacent cell on a torus of `side` × `side` cells."""
    cells = torch.arange(side**2, device=device).view(side, side)
    return torch.stack([cells.roll(-1, 1), cells.roll(-1, 0), cells.roll(1, 1), cells.roll(1, 0)], -1).flatten(0, 1)


def get_allowed_lines(is_occupied: Tensor) -> Tensor:
    """Return a mask of the rows or columns that may take a patch: all but the last remaining empty one."""
    return is_occupied | ((~is_occupied).sum(1, keepdim=True) > 1)


def unwrap_lines(is_occupied: Tensor) -> Tensor:
    """Return the indices of the occupied rows or columns, in cyclic order from the one after the empty one."""
    side = is_occupied.shape[1]
    return (is_occupied.int().argmin(1, keepdim=True) + torch.arange(1, side, device=is_occupied.device)) % side
