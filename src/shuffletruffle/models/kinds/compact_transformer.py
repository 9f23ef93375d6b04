"""The Compact Convolutional Transformer (Hassani et al.)."""

from itertools import pairwise

from torch import Tensor, nn

from shuffletruffle.models.layers import build_conv_block, get_pooled_size
from shuffletruffle.models.network import Built
from shuffletruffle.models.transformer import Encoder, Transformer, create_learned_tokens
from shuffletruffle.params.base import Widths


class CompactTransformer(Transformer):
    """A tokenizer of convolutions with `channels` and then `width` outputs, and learned position embeddings."""

    channels: Widths

    def build(self, size: int) -> Built:
        return ConvTransformer(self, size), self.width


class ConvTransformer(nn.Module):
    def __init__(self, settings: CompactTransformer, image_size: int) -> None:
        super().__init__()
        blocks = [build_conv_block(*channels, pool=True) for channels in pairwise([*settings.channels, settings.width])]
        # This spelling is a key of stored weights.
        self.tokeniser = nn.Sequential(build_conv_block(3, settings.channels[0]), *blocks)
        self.positions = create_learned_tokens(get_pooled_size(image_size, len(blocks)) ** 2, settings.width)
        self.encoder = Encoder(settings)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.tokeniser(images).permute(0, 2, 3, 1).flatten(1, 2)
        return self.encoder(tokens + self.positions.to(tokens.dtype)).mean(1)
