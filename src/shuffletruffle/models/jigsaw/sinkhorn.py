"""Sinkhorn normalization and loop consistency, which turn edge compatibility scores into match probabilities.

Match probabilities are [batch, 2, patch_count + 1, patch_count + 1]. Entry [b, d, i, j] is the probability that patch j
is the right (d = 0) or lower (d = 1) neighbor of patch i. The last row and column stand for the image border.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.models.jigsaw.grid import pad_border

TEMPERATURE = 2  # With softer scores, Sinkhorn converges sooner and loop consistency can still change the best match.
SINKHORN_ITERATIONS = 10
LOOP_ITERATIONS = 6
MIN_LOOP_SUPPORT = 0.003  # The support of a pair that is in no consistent loop.
MIN_PROBABILITY = 1e-10  # A product of three is still not a subnormal float, which would be slow.


def compute_match_probabilities(scores: Tensor) -> Tensor:
    """Normalize `scores` [batch, 2, i, j] to match probabilities, under the constraint of one neighbor per edge."""
    weights = (pad_border(scores) / TEMPERATURE).clamp(-30, 30).exp()
    weights[..., -1, -1] = 0
    return run_sinkhorn(weights, 3 * SINKHORN_ITERATIONS)


def run_sinkhorn(weights: Tensor, iterations: int) -> Tensor:
    """Scale `weights` so that each patch's row and column sum to 1, and the border's to the grid's side length."""
    patch_count = weights.shape[-1] - 1
    marginals = F.pad(weights.new_ones(patch_count), (0, 1), value=math.isqrt(patch_count))
    column_scales = torch.ones_like(weights[..., :1, :])
    for _ in range(iterations):
        row_scales = marginals / (column_scales @ weights.mT)
        column_scales = marginals / (row_scales @ weights)
    return (weights * row_scales.mT * column_scales).clamp(min=MIN_PROBABILITY)


def apply_loop_consistency(match_probabilities: Tensor) -> Tensor:
    """Reweight `match_probabilities` by the support of the two 2×2 loops that contain each pair.

    A loop supports j as the right neighbor of i if the patches below them (or above them) match each other too, or are
    both the border. Vertical pairs are treated likewise.
    """
    probabilities = match_probabilities
    for _ in range(LOOP_ITERATIONS):
        parallel = F.pad(probabilities[..., :-1, :-1], (0, 1, 0, 1))
        parallel[..., -1, -1] = 0.5  # A loop that reaches the border has no fourth match to check.
        perpendicular = probabilities.flip(1)
        support_after = MIN_LOOP_SUPPORT + perpendicular @ parallel @ perpendicular.mT
        support_before = MIN_LOOP_SUPPORT + perpendicular.mT @ parallel @ perpendicular
        support = support_after * support_before
        support[..., -1, :] = support[..., -1] = 1  # Loops give no evidence about matches with the border.
        reweighted = run_sinkhorn(match_probabilities * support.square(), SINKHORN_ITERATIONS)
        probabilities = probabilities.lerp(reweighted, 0.5)
    return probabilities
