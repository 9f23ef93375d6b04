"""The study's permutation-invariant attention networks."""

from torch import nn

from shuffletruffle.models.layers import GlobalAvgPool, MeanOverTokens, PerPatch
from shuffletruffle.models.network import Built
from shuffletruffle.models.transformer import Encoder, Transformer
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.base import Width


class SetTransformer(Transformer):
    """One token per patch, from two convolutions of `channels`, without position embeddings."""

    channels: Width

    def build(self, size: int) -> Built:
        raise ValueError("kind `set_transformer` is only for permutation-invariant variants without a `solver`")

    def build_immune(self, size: int, patch_size: int) -> Built:
        tokenizer = nn.Sequential(
            WinogradConv2d(3, self.channels),
            nn.GELU(),
            WinogradConv2d(self.channels, self.channels),
            nn.GELU(),
            GlobalAvgPool(),
            nn.Linear(self.channels, self.width),
        )
        return nn.Sequential(PerPatch(patch_size, tokenizer), Encoder(self), MeanOverTokens()), self.width
