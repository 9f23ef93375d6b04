"""Keller Jordan's network for training in a few epochs (arXiv 2404.00498)."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shuffletruffle.models.layers import GlobalMaxPool, get_pooled_size
from shuffletruffle.models.network import Built, Network
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.base import Widths

WHITENED_CHANNELS = 2 * 3 * 2 * 2  # Each eigenvector of the 2×2 RGB patches' covariance, and its negative.
WHITENING_EPSILON = 5e-4  # Added to each eigenvalue, which bounds the amplification of noise.


class Airbench(Network):
    """Whitening, then for each entry of `channels` a group of 2 or 3 `convolutions` with pooling."""

    family = "cnn"

    channels: Widths
    convolutions: Literal[2, 3]

    def build(self, size: int) -> Built:
        get_pooled_size(size, len(self.channels))  # Raises if `size` is too small.
        # Whitening reduces the size by one pixel, so the smallest images need padding.
        padding = nn.Identity() if (size - 1) >> len(self.channels) else nn.ReplicationPad2d((0, 1, 0, 1))
        groups = [ConvGroup(*channels, self.convolutions) for channels in pairwise([WHITENED_CHANNELS, *self.channels])]
        return nn.Sequential(padding, Whitening(), nn.GELU(), *groups, GlobalMaxPool()), self.channels[-1]

    @torch.no_grad()
    def start(self, network: nn.Module, head: nn.Module, images: Tensor) -> None:
        for layer in network.modules():
            if isinstance(layer, Whitening):
                layer.fit(images)
        weight, bias = head.parameters()
        weight.normal_(std=1 / self.channels[-1])
        bias.zero_()


class Whitening(nn.Module):
    """A fixed 2×2 convolution whose outputs on the training images are uncorrelated and of equal variance."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(WHITENED_CHANNELS, 3, 2, 2))

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images, 2).mT.flatten(0, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu())
        filters = (eigenvectors / (eigenvalues + WHITENING_EPSILON).sqrt()).T.reshape(-1, 3, 2, 2)
        self.filters.copy_(torch.cat([filters, -filters]))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.filters)


class ConvGroup(nn.Module):
    """`down` is a convolution with pooling. With `conv_count` 3, `second` and `third` form a residual branch."""

    def __init__(self, in_channels: int, out_channels: int, conv_count: int) -> None:
        super().__init__()
        self.down = nn.Sequential(
            build_identity_conv(in_channels, out_channels), nn.MaxPool2d(2), build_batch_norm(out_channels), nn.GELU()
        )
        self.second = nn.Sequential(
            build_identity_conv(out_channels, out_channels), build_batch_norm(out_channels), nn.GELU()
        )
        self.third = None
        if conv_count == 3:
            self.third = nn.Sequential(build_identity_conv(out_channels, out_channels), build_batch_norm(out_channels))

    def forward(self, feature_maps: Tensor) -> Tensor:
        feature_maps = self.down(feature_maps)
        if self.third:
            return F.gelu(feature_maps + self.third(self.second(feature_maps)))
        return self.second(feature_maps)


def build_identity_conv(in_channels: int, out_channels: int) -> WinogradConv2d:
    """Initialize the first `in_channels` filters as the identity, so that a deep network starts as a shallow one."""
    convolution = WinogradConv2d(in_channels, out_channels, bias=False, always_fast=True)
    nn.init.dirac_(convolution.weight.data[:in_channels])
    return convolution


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Return a batch normalization whose scale is frozen at 1."""
    norm = nn.BatchNorm2d(channels, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
