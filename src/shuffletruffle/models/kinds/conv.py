"""The study's convolutional networks."""

from itertools import pairwise

from torch import Tensor, nn

from shuffletruffle.models.layers import Dropout, GlobalAvgPool, MeanOverTokens, PerPatch, get_pooled_size
from shuffletruffle.models.network import Built, Network
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.base import Fraction, Width, Widths


class Conv(Network):
    """Convolutions of `channels` with pooling between them, then a fully connected layer of `width`."""

    family = "cnn"

    channels: Widths
    width: Width
    dropout: Fraction

    def build(self, size: int) -> Built:
        in_features = self.channels[-1] * get_pooled_size(size, len(self.channels) - 1) ** 2
        return nn.Sequential(*self.build_conv_layers(), FlattenPixels(), *self.build_fc_layers(in_features)), self.width

    def build_immune(self, size: int, patch_size: int) -> Built:
        get_pooled_size(patch_size, len(self.channels) - 1)  # Raises if `patch_size` is too small.
        encoder = nn.Sequential(*self.build_conv_layers(), GlobalAvgPool(), *self.build_fc_layers(self.channels[-1]))
        return nn.Sequential(PerPatch(patch_size, encoder), MeanOverTokens()), self.width

    def build_conv_layers(self) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for depth, (in_channels, out_channels) in enumerate(pairwise([3, *self.channels]), start=1):
            # Pooling and ReLU commute, and pooling first leaves ReLU a quarter of the elements.
            pool = nn.MaxPool2d(2) if depth < len(self.channels) else nn.Identity()
            convolution = WinogradConv2d(in_channels, out_channels)
            layers += [convolution, nn.BatchNorm2d(out_channels), pool, nn.ReLU(inplace=True)]
        return layers

    def build_fc_layers(self, in_features: int) -> list[nn.Module]:
        width = self.width
        return [nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.ReLU(inplace=True), Dropout(self.dropout)]


class FlattenPixels(nn.Module):
    """Flattens in channels-last order, which needs no copy."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return feature_maps.permute(0, 2, 3, 1).flatten(1)
