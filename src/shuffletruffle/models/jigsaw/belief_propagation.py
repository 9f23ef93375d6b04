"""Refining an arrangement by loopy belief propagation. The variables are grid positions, and their values patches."""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from shuffletruffle.models.jigsaw.grid import expand_directions, get_neighbors
from shuffletruffle.models.jigsaw.sinkhorn import TEMPERATURE

ITERATIONS = 16
SMOOTHING = 2.0  # Added to the one-hot encoding of the initial order, to give the initial beliefs.
MIN_POTENTIAL = 1e-6
MIN_BELIEF = 1e-12


def refine_order(match_probabilities: Tensor, order: Tensor) -> Tensor:
    """Refine `order` by sum-product belief propagation, then solve the linear assignment problem on the beliefs.

    `match_probabilities` give the pairwise potentials. Regions with confident matches converge back to `order` within
    a few iterations, and the uncertain regions then adapt to them.
    """
    batch_size, patch_count = order.shape
    potentials = expand_directions(match_probabilities) ** TEMPERATURE + MIN_POTENTIAL
    pair_potentials = potentials[..., :-1, :-1]
    border_messages = potentials[..., -1:, :-1]
    message_indices = compute_message_indices(patch_count, order.device)
    beliefs = F.one_hot(order, patch_count) + SMOOTHING  # [batch, position, patch]
    incoming = potentials.new_ones(batch_size, 4, patch_count, patch_count)  # [batch, direction, position, patch]
    patch_scales = potentials.new_ones(batch_size, 1, patch_count)
    for _ in range(ITERATIONS):
        # The message to a neighbor excludes the message that came from that neighbor.
        outgoing = F.normalize(beliefs[:, None] / incoming.roll(2, 1), p=1, dim=3) @ pair_potentials
        messages = torch.cat([outgoing, border_messages], 2).flatten(1, 2)
        incoming = messages.index_select(1, message_indices).view_as(incoming)
        evidence = normalize_by_max(incoming.prod(1))
        for _ in range(2):  # Sinkhorn iterations, which scale down a patch that is probable at many positions.
            patch_scales = normalize_by_max(1 / ((1 / (patch_scales @ evidence.mT)) @ evidence))
        beliefs = normalize_by_max(evidence * patch_scales)
    log_beliefs = beliefs.log().cpu().numpy()
    return order.new_tensor([linear_sum_assignment(matrix, maximize=True)[1].tolist() for matrix in log_beliefs])


def compute_message_indices(patch_count: int, device: torch.device) -> Tensor:
    """Return, for each direction and receiving position, an index into the flattened [direction, sender] messages.

    The sender is the neighbor in the opposite direction, or the border.
    """
    senders = get_neighbors(torch.arange(patch_count, device=device)[None])[0].roll(2, 0)
    return (senders + (patch_count + 1) * torch.arange(4, device=device)[:, None]).flatten()


def normalize_by_max(weights: Tensor) -> Tensor:
    """Divide `weights` by their maximum over patches. They stay positive, so that no patch is excluded permanently."""
    return weights / weights.amax(2, keepdim=True) + MIN_BELIEF
