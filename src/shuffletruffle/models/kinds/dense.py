"""The study's fully connected networks."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from shuffletruffle.models.layers import Dropout, PerPatch
from shuffletruffle.models.network import Built, Network
from shuffletruffle.params.base import Fraction, Width, Widths, require


class Dense(Network):
    """Fully connected layers of `widths`, after layers of `patch_widths` that are applied to each patch separately."""

    family = "fc"

    patch_widths: list[Width] = []
    widths: Widths
    dropouts: list[Fraction]

    def build(self, size: int) -> Built:
        require(not self.patch_widths, "`patch_widths` is only for permutation-invariant variants without a `solver`")
        layers = build_dense_layers([3 * size**2, *self.widths], self.get_dropout_rates())
        return nn.Sequential(nn.Flatten(), *layers), self.widths[-1]

    def build_immune(self, size: int, patch_size: int) -> Built:
        if not self.patch_widths:
            return super().build_immune(size, patch_size)
        rates = self.get_dropout_rates()
        patch_depth = len(self.patch_widths)
        patch_layers = build_dense_layers([3 * patch_size**2, *self.patch_widths], rates[:patch_depth])
        image_layers = build_dense_layers([2 * self.patch_widths[-1], *self.widths], rates[patch_depth:])
        encoder = nn.Sequential(nn.Flatten(), *patch_layers)
        return nn.Sequential(PerPatch(patch_size, encoder), MeanStdPool(), *image_layers), self.widths[-1]

    def get_dropout_rates(self) -> list[float]:
        layer_count = len(self.patch_widths) + len(self.widths)
        require(
            len(self.dropouts) == layer_count,
            f"`dropouts` needs one entry for each of the {layer_count} layers, but has {len(self.dropouts)}",
        )
        return self.dropouts


def build_dense_layers(widths: list[int], dropouts: list[float]) -> list[nn.Module]:
    return [
        nn.Sequential(nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.GELU(), Dropout(dropout))
        for (in_features, out_features), dropout in zip(pairwise(widths), dropouts, strict=True)
    ]


class MeanStdPool(nn.Module):
    """Concatenates the mean and standard deviation over patches: [batch, patches, n] to [batch, 2n]."""

    def forward(self, features: Tensor) -> Tensor:
        mean = features.mean(1, keepdim=True)
        variance = (features - mean).square().sum(1) / (features.shape[1] - 1)
        # Identical patches have zero variance, where the gradient of the square root is infinite.
        return torch.cat([mean[:, 0], (variance + 1e-6).sqrt()], dim=1)
