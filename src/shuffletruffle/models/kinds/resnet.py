"""A small residual network."""

from itertools import pairwise

from torch import Tensor, nn

from shuffletruffle.models.layers import GlobalMaxPool, build_conv_block, get_pooled_size
from shuffletruffle.models.network import Built, Network
from shuffletruffle.params.base import Widths


class ResNet(Network):
    """A stem, then a downsampling convolution and a residual block for each further entry of `channels`."""

    family = "cnn"

    channels: Widths

    def build(self, size: int) -> Built:
        get_pooled_size(size, len(self.channels) - 1)  # Raises if `size` is too small.
        return ResidualStages(self.channels), self.channels[-1]


class ResidualStages(nn.Module):
    def __init__(self, channels: list[int]) -> None:
        super().__init__()
        self.stem = build_conv_block(3, channels[0])
        # Keys of stored weights: `downs` are the downsampling blocks, and `pairs` the residual blocks.
        self.downs = nn.ModuleList(build_conv_block(*widths, pool=True) for widths in pairwise(channels))
        self.pairs = nn.ModuleList(
            nn.Sequential(build_conv_block(width, width), build_conv_block(width, width)) for width in channels[1:]
        )
        self.pool = GlobalMaxPool()

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.stem(images)
        for downsample, residual in zip(self.downs, self.pairs, strict=True):
            feature_maps = downsample(feature_maps)
            feature_maps = feature_maps + residual(feature_maps)
        return self.pool(feature_maps) / 4  # Max pooling gives large features, and small logits train better.
