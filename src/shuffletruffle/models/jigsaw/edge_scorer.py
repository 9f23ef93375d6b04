"""The network that computes an edge compatibility score for every ordered pair of patches, and its loss.

Each edge predicts the pixels just beyond it. A coarse score compares that prediction with every opposite edge, and an
MLP refines the scores of the best candidates.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shuffletruffle.models.jigsaw.grid import expand_directions, get_neighbors, pad_border

STRIP_DEPTH = 4  # The number of pixel lines that are read at each edge.
KEY_WIDTH = 16
QUANTIZATION_NOISE = 0.3  # In gray levels: the contrast that rounding to 8 bits leaves in a flat region.
SCORE_SCALE = 4  # Scores range over tens, whereas a newly initialized layer's outputs are of order 1.
MASKED_SCORE = -1e4  # Finite, so that sums and gradients stay finite.


class EdgeFeatures(NamedTuple):
    """Each field is [batch, direction, patch, features]."""

    pixels: Tensor  # The outermost line of pixels.
    prediction: Tensor  # The predicted outermost line of the neighbor.
    inverse_std: Tensor  # The reciprocal of the prediction's expected error.
    embedding: Tensor  # An input of the refinement MLP.
    key: Tensor  # The dot product of two keys is added to the coarse score.
    bias: Tensor  # Low for an edge that is probably on the image border.


class EdgeScorer(nn.Module):
    """Scores are [batch, 2, i, j]: the log odds that patch j is the right neighbor of patch i, and the lower one."""

    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        line_size = 3 * patch_size
        embedding_size = math.ceil(width / 2)
        self.strip_depth = min(STRIP_DEPTH, patch_size)
        self.output_sizes = [line_size, line_size, embedding_size, KEY_WIDTH, 1]
        # The names below are keys of stored weights. The edge encoder is `read` (input projection), `ways` (an
        # embedding of the edge's direction) and `describe` (MLP). The refinement MLP is `compare`, then `judge`.
        self.read = nn.Linear(line_size * self.strip_depth + 4, width)
        self.ways = nn.Parameter(torch.zeros(4, 1, width))
        self.describe = nn.Sequential(
            nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, sum(self.output_sizes))
        )
        self.compare = nn.Linear(4 * line_size, embedding_size)
        self.judge = nn.Sequential(
            nn.GELU(), nn.Linear(embedding_size, embedding_size), nn.GELU(), nn.Linear(embedding_size, 1)
        )

    def forward(self, patches: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """Return the coarse scores of `patches`, and a copy in which each edge's `top_k` candidates are refined."""
        edges = self.encode_edges(patches)
        sources = EdgeFeatures(*(field[:, :2] for field in edges))  # Right and bottom edges.
        targets = EdgeFeatures(*(field[:, 2:] for field in edges))  # Left and top edges.
        patch_count = patches.shape[1]
        with torch.autocast(patches.device.type, enabled=False):  # The distances are differences of large sums.
            coarse_scores = score_edge_pairs(sources, targets) + score_edge_pairs(targets, sources).mT
            coarse_scores = coarse_scores + sources.key @ targets.key.mT
        coarse_scores = coarse_scores + MASKED_SCORE * torch.eye(patch_count, device=patches.device)
        # A target ranks lower as a candidate if it has a much better match with another source.
        priorities = coarse_scores.detach() - coarse_scores.detach().amax(2, keepdim=True).clamp(min=0) / 2
        candidates = priorities.topk(min(top_k, patch_count - 1), sorted=False).indices
        corrections = self.compute_corrections(sources, targets, candidates)
        return coarse_scores, coarse_scores.scatter_add(3, candidates, corrections)

    def encode_edges(self, patches: Tensor) -> EdgeFeatures:
        """Encode the four edges of `patches`, which are [batch, patch, height, width, RGB] from 0 to 255."""
        strips = extract_edge_strips(convert_to_luma_chroma(patches), self.strip_depth)
        outer_line = strips[:, :, :, 0]
        mean_color = outer_line.mean(3, keepdim=True)
        texture = torch.cat([(outer_line - mean_color).flatten(3) / 2, strips.diff(dim=3).flatten(3)], 3)
        # Divide by the edge's mean absolute gradient, so that the features do not depend on contrast.
        contrast = texture.abs().mean(3, keepdim=True) + QUANTIZATION_NOISE
        features = torch.cat([texture / contrast, mean_color.flatten(3) / 32, contrast.log() - 1.5], 3)
        outputs = self.describe(self.read(features) + self.ways).float()
        offset, log_inverse_std, embedding, key, bias = outputs.split(self.output_sizes, 3)
        pixels = outer_line.flatten(3)
        return EdgeFeatures(pixels, pixels + offset * contrast, log_inverse_std.exp() / contrast, embedding, key, bias)

    def compute_corrections(self, sources: EdgeFeatures, targets: EdgeFeatures, candidates: Tensor) -> Tensor:
        """Return [batch, 2, patch, top_k]: a correction to each coarse score, from both edges' prediction residuals."""
        matrix_indices = torch.arange(2 * len(candidates), device=candidates.device).view(-1, 2, 1, 1)
        flat_indices = (matrix_indices * candidates.shape[2] + candidates).flatten()
        source = EdgeFeatures(*(field[:, :, :, None] for field in sources))
        target = EdgeFeatures(
            *(field.flatten(0, 2).index_select(0, flat_indices).unflatten(0, candidates.shape) for field in targets)
        )
        source_residuals = (source.prediction - target.pixels) * source.inverse_std
        target_residuals = (target.prediction - source.pixels) * target.inverse_std
        residuals = torch.cat([source_residuals, target_residuals], 4)
        magnitudes = residuals.square() + 1
        features = torch.cat([residuals * magnitudes.rsqrt(), magnitudes.log()], 4)
        hidden = self.compare(features) + source.embedding + target.embedding
        return SCORE_SCALE * self.judge(hidden)[..., 0].float()


def convert_to_luma_chroma(pixels: Tensor) -> Tensor:
    """Convert RGB `pixels`. Chroma is amplified, because it has a low amplitude but is informative."""
    red, green, blue = pixels.float().unbind(-1)
    return torch.stack([(red + green + blue) / 3 - 128, 1.5 * (red - blue), 1.7 * green - 0.85 * (red + blue)], -1)


def extract_edge_strips(patches: Tensor, depth: int) -> Tensor:
    """Return [batch, direction, patch, depth, length, channel]: the `depth` lines at each edge, outermost first."""
    columns = patches.transpose(2, 3)
    right, bottom = columns[:, :, -depth:].flip(2), patches[:, :, -depth:].flip(2)
    left, top = columns[:, :, :depth], patches[:, :, :depth]
    return torch.stack([right, bottom, left, top], 1)


def score_edge_pairs(sources: EdgeFeatures, targets: EdgeFeatures) -> Tensor:
    """Return [batch, 2, source, target]: how well the prediction of each source matches the pixels of each target."""
    precision = sources.inverse_std.square()
    line_size = sources.pixels.shape[3]
    # The weighted squared distance is expanded, so that one matrix product computes it for all pairs.
    coefficients = torch.cat([precision, -2 * precision * sources.prediction], 3)
    distances = coefficients @ torch.cat([targets.pixels.square(), targets.pixels], 3).mT
    distances = (distances + (precision * sources.prediction.square()).sum(3, keepdim=True)).clamp(min=0) / line_size
    return SCORE_SCALE * (sources.bias + 1) - math.sqrt(line_size) * (distances + 0.1).log()


def compute_edge_loss(scores: Tensor) -> Tensor:
    """Return the cross-entropy of predicting each edge's neighbor, or the border, from unshuffled patches' `scores`."""
    batch_size, _, patch_count, _ = scores.shape
    labels = get_neighbors(torch.arange(patch_count, device=scores.device).expand(batch_size, -1))
    return F.cross_entropy(expand_directions(pad_border(scores))[:, :, :-1].flatten(0, 2), labels.flatten())
