"""The Vision Transformer (Dosovitskiy et al.)."""

import torch
from torch import Tensor, nn

from shuffletruffle.models.layers import PatchEmbed, count_tokens
from shuffletruffle.models.network import Built
from shuffletruffle.models.transformer import Encoder, Transformer, create_learned_tokens
from shuffletruffle.params.base import Count


class ViT(Transformer):
    """Linear embeddings of `token_size`-pixel patches, learned position embeddings and a class token."""

    token_size: Count

    def build(self, size: int) -> Built:
        return VisionTransformer(self, size), self.width


class VisionTransformer(nn.Module):
    def __init__(self, settings: ViT, image_size: int) -> None:
        super().__init__()
        self.patches = PatchEmbed(settings.token_size, settings.width)
        self.class_token = create_learned_tokens(1, settings.width)
        self.positions = create_learned_tokens(1 + count_tokens(image_size, settings.token_size), settings.width)
        self.encoder = Encoder(settings)

    def tokens(self, images: Tensor) -> Tensor:
        """Return the encoder's input for normalized `images`, as [batch, 1 + patches, width], class token first."""
        patches = self.patches(images)
        # With `len(images)`, an exported graph would have a constant batch size.
        class_token = self.class_token.to(patches.dtype).expand(images.shape[0], -1, -1)
        return torch.cat([class_token, patches], dim=1) + self.positions.to(patches.dtype)

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self.tokens(images), query_count=1)[:, 0]
