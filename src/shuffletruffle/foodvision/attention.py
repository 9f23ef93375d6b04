"""Attention maps of the ViT's class token."""

import torch
from torch import Tensor

from shuffletruffle.analysis.attention import compute_attention
from shuffletruffle.data.images import Images
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier


def class_token_attention(model: Classifier, images: Images) -> Tensor:
    """Return `compute_attention` for the ViT `model` and `images`, as a tensor of N × rows × columns."""
    attention = compute_attention(model, images.data)
    if attention is None:
        raise UserError("`model` has no global attention over a grid of image tokens")
    return torch.from_numpy(attention)


def spread_over(images: Images, count: int) -> Images:
    """Return `count` evenly spaced `images`. If those are sorted by class, the selection covers the classes."""
    return images[torch.linspace(0, len(images) - 1, min(count, len(images))).long().numpy()]
