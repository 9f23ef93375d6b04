"""MLP-Mixer (Tolstikhin et al.)."""

from torch import Tensor, nn

from shuffletruffle.models.layers import (
    DropPath,
    MeanOverTokens,
    PatchEmbed,
    build_mlp,
    compute_drop_path_rates,
    count_tokens,
)
from shuffletruffle.models.network import Built, Network
from shuffletruffle.params.base import Count, Depth, Fraction, Width


class Mixer(Network):
    """Fully connected layers that mix across tokens and across channels in turn."""

    family = "fc"

    token_size: Count
    width: Width
    depth: Depth
    token_mlp_width: Width
    mlp_width: Width
    drop_path: Fraction

    def build(self, size: int) -> Built:
        token_count = count_tokens(size, self.token_size)
        # A generator, so that `PatchEmbed` is initialized first.
        blocks = (MixerBlock(self, token_count, rate) for rate in compute_drop_path_rates(self.drop_path, self.depth))
        layers = PatchEmbed(self.token_size, self.width), *blocks, nn.LayerNorm(self.width), MeanOverTokens()
        return nn.Sequential(*layers), self.width


class MixerBlock(nn.Module):
    def __init__(self, settings: Mixer, token_count: int, drop_path: float) -> None:
        super().__init__()
        self.token_norm = nn.LayerNorm(settings.width)
        self.token_mlp = build_mlp(token_count, settings.token_mlp_width)
        self.channel_norm = nn.LayerNorm(settings.width)
        self.channel_mlp = build_mlp(settings.width, settings.mlp_width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.token_mlp(self.token_norm(tokens).mT.contiguous()).mT.contiguous())
        return tokens + self.drop_path(self.channel_mlp(self.channel_norm(tokens)))
