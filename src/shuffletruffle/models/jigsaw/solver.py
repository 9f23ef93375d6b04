"""The jigsaw solver: its training loss, and its search for the best arrangement of the patches.

1. edge_scorer.py computes an edge compatibility score for every pair of patches. Only this step is learned.
2. sinkhorn.py turns the scores into match probabilities, by Sinkhorn normalization and loop consistency.
3. greedy_placement.py builds an initial arrangement.
4. belief_propagation.py refines the uncertain arrangements, by loopy belief propagation and linear assignment.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shuffletruffle.data.patches import cut
from shuffletruffle.models.jigsaw.belief_propagation import refine_order
from shuffletruffle.models.jigsaw.edge_scorer import EdgeScorer, compute_edge_loss
from shuffletruffle.models.jigsaw.greedy_placement import arrange_greedily
from shuffletruffle.models.jigsaw.grid import gather_edge_values, pad_border
from shuffletruffle.models.jigsaw.sinkhorn import apply_loop_consistency, compute_match_probabilities
from shuffletruffle.params.base import require
from shuffletruffle.params.solver import SolverSettings

MAX_GRID_SIDE = 16
TRAINING_GRID_SIDE = 8  # Training crops larger images to a grid of this many patches per side.
# The number of candidate neighbors per edge whose score is refined.
TRAINING_TOP_K = 4
INFERENCE_TOP_K = 32
COARSE_LOSS_WEIGHT = 0.3  # Pairs outside the top k keep their coarse score, so it needs its own loss.
GRAYSCALE_PROBABILITY = 0.08  # An image is partly desaturated with the same probability.
# Chunk sizes, which bound memory use.
SCORING_CHUNK_EDGE_PIXELS = 2**13
SEARCH_CHUNK_PAIRS = 2**20
REFINEMENT_THRESHOLD = 0.5  # An arrangement is refined only if one of its match probabilities is below this.


class Arrangement(NamedTuple):
    order: Tensor  # [batch, position]: the index of the patch that belongs at each position, in raster order
    confidence: Tensor  # [batch], from 0 to 1: the geometric mean of the match probabilities of its edges


class JigsawSolver(nn.Module):
    """Takes square uint8 NCHW images, with any grid from 2×2 to 16×16 patches of `patch_size` pixels per side."""

    def __init__(self, settings: SolverSettings, patch_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.patch_size = patch_size
        self.scorer = EdgeScorer(patch_size, settings.width)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Arrangement:
        """Return the most probable arrangement of the patches of each of the shuffled `images`."""
        patch_count = get_grid_side(images.shape[2], images.shape[3], self.patch_size) ** 2
        with torch.autocast(images.device.type, enabled=False):
            chunks = images.split(SEARCH_CHUNK_PAIRS // patch_count**2)
            arrangements = [search_arrangement(self.compute_scores(chunk), self.settings.repairs) for chunk in chunks]
        orders, confidences = zip(*arrangements, strict=True)
        return Arrangement(torch.cat(orders), torch.cat(confidences))

    def compute_scores(self, images: Tensor) -> Tensor:
        """Return the refined edge compatibility scores of `images`, as [batch, 2, patch, patch]."""
        patches = cut(images, self.patch_size)
        chunks = patches.split(max(SCORING_CHUNK_EDGE_PIXELS // (patches.shape[1] * self.patch_size), 1))
        return torch.cat([self.scorer(chunk, INFERENCE_TOP_K)[1] for chunk in chunks])

    def compute_loss(self, images: Tensor) -> Tensor:
        """Return the neighbor prediction loss on augmented crops of the unshuffled `images`."""
        grid_side = min(get_grid_side(images.shape[2], images.shape[3], self.patch_size), TRAINING_GRID_SIDE)
        crops = apply_random_desaturation(crop_randomly(images, grid_side * self.patch_size))
        coarse_scores, scores = self.scorer(cut(crops, self.patch_size), TRAINING_TOP_K)
        return compute_edge_loss(scores) + COARSE_LOSS_WEIGHT * compute_edge_loss(coarse_scores)


def get_grid_side(height: int, width: int, patch_size: int) -> int:
    """Return `width // patch_size`. Raise ValueError if the solver does not support this `height` and `width`."""
    require(
        height == width and width % patch_size == 0 and 2 <= width // patch_size <= MAX_GRID_SIDE,
        f"a jigsaw solver takes square images of 2×2 to {MAX_GRID_SIDE}×{MAX_GRID_SIDE} whole patches, "
        f"not {width}×{height} pixels with patch size {patch_size}",
    )
    return width // patch_size


def search_arrangement(scores: Tensor, repairs: int) -> Arrangement:
    """Place the patches greedily by `scores`, then refine each uncertain arrangement up to `repairs` times."""
    probabilities = apply_loop_consistency(compute_match_probabilities(scores))
    order = arrange_greedily(probabilities)
    generator = torch.Generator().manual_seed(0)
    noise = torch.zeros(scores.shape[1:])
    for _ in range(repairs):
        is_uncertain = gather_edge_values(probabilities, order).amin((1, 2)) < REFINEMENT_THRESHOLD
        if not is_uncertain.any():
            break
        uncertain_scores = scores[is_uncertain]
        best_order = order[is_uncertain]
        noisy_probabilities = compute_match_probabilities(uncertain_scores + noise.to(scores.device))
        refined_order = refine_order(noisy_probabilities, best_order)
        is_better = score_order(uncertain_scores, refined_order) > score_order(uncertain_scores, best_order)
        order[is_uncertain] = refined_order.where(is_better[:, None], best_order)
        # Noise lets the next attempt reach another local optimum. All images get the same noise, so that no result
        # depends on the image's index in the batch.
        noise.normal_(generator=generator)
    return Arrangement(order, gather_edge_values(probabilities, order).clamp(max=1).log().mean((1, 2)).exp())


def score_order(scores: Tensor, order: Tensor) -> Tensor:
    """Return [batch]: the sum of the `scores` of all adjacent pairs in `order`."""
    return gather_edge_values(pad_border(scores), order).sum((1, 2))


def crop_randomly(images: Tensor, size: int) -> Tensor:
    """Crop a square of `size` from each image. Any pixel offset is allowed, so few images give many distinct edges."""
    batch_indices = torch.arange(len(images), device=images.device)
    top, left = torch.randint(images.shape[-1] - size + 1, (2, len(images)), device=images.device)
    return images.unfold(2, size, 1).unfold(3, size, 1)[batch_indices, :, top, left]


def apply_random_desaturation(images: Tensor) -> Tensor:
    """Desaturate some `images` fully and some partly, so that the solver does not depend on color."""
    pixels = images.float()
    uniform = torch.rand(len(images), 1, 1, 1, device=images.device)
    saturation = (uniform / GRAYSCALE_PROBABILITY - 1).clamp(0, 1)
    return pixels.mean(1, keepdim=True).lerp(pixels, saturation).round()
