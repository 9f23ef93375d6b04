"""The jigsaw solver of models in format 1, for inference only: beam search over adjacency and position scores."""

import math
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shuffletruffle.data.patches import cut
from shuffletruffle.params.solver import BeamSettings

EDGE_COLUMNS = 3  # The number of pixel columns that are read at each edge.
POSITION_WEIGHT = 0.5
MASKED_SCORE = -1e4  # Finite, so that sums and gradients stay finite.


class BeamScores(NamedTuple):
    right: Tensor  # [batch, i, j]: patch j is the right neighbor of patch i
    below: Tensor  # [batch, i, j]: patch j is the lower neighbor of patch i
    position: Tensor  # [batch, i, k]: patch i belongs at position k


class BeamSolver(nn.Module):
    def __init__(self, settings: BeamSettings, image_size: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.grid_side = image_size // patch_size
        self.beam_width = settings.beam
        width = settings.width
        # The names below are keys of stored weights. `seam` scores adjacency, `place` predicts a patch's position,
        # and `arrangements` is unused.
        self.seam = AdjacencyScorer(patch_size, width)
        self.place = nn.Sequential(
            nn.Linear(3 * patch_size**2, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, self.grid_side**2),
        )
        self.register_buffer("arrangements", torch.tensor(list(permutations(range(4)))))

    def forward(self, images: Tensor) -> Tensor:
        """Return [batch, position]: the index of the patch of the normalized `images` that belongs at each position."""
        return run_beam_search(self.compute_scores(images), self.grid_side, self.beam_width)

    def compute_scores(self, images: Tensor) -> BeamScores:
        patches = cut(images, self.patch_size)
        right = self.seam(patches)
        below = self.seam(patches.transpose(2, 3))
        position = self.place(patches.flatten(2)).float().log_softmax(-1)
        if self.grid_side > 2:  # In a 2×2 grid half of the edges have no neighbor, but a softmax would assign them one.
            right, below = ((scores.log_softmax(1) + scores.log_softmax(2)) / 2 for scores in (right, below))
        return BeamScores(right, below, position)


class AdjacencyScorer(nn.Module):
    """Returns [batch, i, j]: the score of patch j as the right neighbor of patch i."""

    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        self.left = nn.Linear(3 * patch_size * EDGE_COLUMNS, width)
        self.right = nn.Linear(3 * patch_size * EDGE_COLUMNS, width)
        self.across = nn.Linear(2 * 3 * patch_size, width)  # Projects the difference across the boundary.
        self.score = nn.Sequential(
            nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
        )

    def forward(self, patches: Tensor) -> Tensor:
        left = patches[..., -EDGE_COLUMNS:, :]  # The strips to the left and to the right of a boundary.
        right = patches[..., :EDGE_COLUMNS, :]
        left_boundary = extrapolate_to_boundary(left[..., -1, :], left[..., -2, :])
        right_boundary = extrapolate_to_boundary(right[..., 0, :], right[..., 1, :])
        difference = left_boundary[:, :, None] - right_boundary[:, None]
        hidden = self.across(difference.abs_().add_(0.03).log_())
        hidden = hidden + self.left(left.flatten(2))[:, :, None] + self.right(right.flatten(2))[:, None]
        diagonal = torch.eye(patches.shape[1], dtype=torch.bool, device=patches.device)
        return self.score(hidden)[..., 0].float().masked_fill(diagonal, MASKED_SCORE)


def extrapolate_to_boundary(outer: Tensor, inner: Tensor) -> Tensor:
    """Concatenate the column `outer` with its linear extrapolation, away from `inner`, to the patch boundary."""
    return torch.cat([outer, 1.5 * outer - 0.5 * inner], dim=-1).flatten(2)


def run_beam_search(scores: BeamScores, grid_side: int, beam_width: int) -> Tensor:
    """Fill the positions in raster order, keeping the `beam_width` best partial orders of each image."""
    batch_size, patch_count, _ = scores.position.shape
    beam_scores = scores.position.new_zeros(batch_size, 1)  # [batch, beam]
    orders = torch.empty(batch_size, 1, 0, dtype=torch.long, device=beam_scores.device)  # [batch, beam, position]
    for position in range(patch_count):
        candidate_scores = beam_scores[..., None] + POSITION_WEIGHT * scores.position[:, None, :, position]
        if position % grid_side:
            candidate_scores += gather_rows(scores.right, orders[..., -1])
        if position >= grid_side:
            candidate_scores += gather_rows(scores.below, orders[..., -grid_side])
        candidate_scores.scatter_(2, orders, -math.inf)
        candidate_count = beam_scores.shape[1] * (patch_count - position)
        beam_scores, indices = candidate_scores.flatten(1).topk(min(beam_width, candidate_count), sorted=False)
        orders = torch.cat([gather_rows(orders, indices // patch_count), (indices % patch_count)[..., None]], dim=2)
    return gather_rows(orders, beam_scores.argmax(1, keepdim=True))[:, 0]


def gather_rows(matrices: Tensor, indices: Tensor) -> Tensor:
    return matrices.gather(1, indices[..., None].expand(-1, -1, matrices.shape[-1]))
