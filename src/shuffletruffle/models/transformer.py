"""The pre-norm transformer encoder that every attention model shares."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from shuffletruffle.models.layers import Dropout, DropPath, build_mlp, compute_drop_path_rates
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import Count, Depth, Fraction, Width, require

NORM_EPSILON = 1e-6  # The value that published ViT weights were trained with.


class Transformer(Network):
    """The settings that all transformer kinds share."""

    family = "attention"

    width: Width
    depth: Depth
    heads: Count
    mlp_width: Width
    dropout: Fraction = 0
    attention_dropout: Fraction = 0
    drop_path: Fraction = 0

    @model_validator(mode="after")
    def check_heads(self) -> Self:
        require(self.width % self.heads == 0, f"`heads` ({self.heads}) must divide `width` ({self.width})")
        return self


def create_learned_tokens(count: int, width: int) -> nn.Parameter:
    """Return a randomly initialized parameter of shape [1, `count`, `width`]."""
    return nn.Parameter(0.02 * torch.randn(1, count, width))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.dropout = Dropout(dropout)
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.out.bias)

    def project(self, tokens: Tensor) -> list[Tensor]:
        """Return the queries, keys and values of `tokens`, each [batch, heads, tokens, head_width]."""
        projections = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).unbind(2)
        return [projection.transpose(1, 2) for projection in projections]

    @staticmethod
    def weights(query: Tensor, key: Tensor) -> Tensor:
        """Return the attention weights of `query` over `key`, as [batch, heads, queries, keys]."""
        return ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        query, key, value = self.project(tokens)
        query = query[:, :, :query_count]
        if self.training and tokens.is_cpu:  # The fused CPU kernel has no dropout, and its fallback runs in fp32.
            attended = self.dropout(self.weights(query, key)) @ value
        else:
            dropout_p = self.dropout.p if self.training else 0.0
            attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p)
        return self.out(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings: Transformer, drop_path: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(settings.width, NORM_EPSILON)
        self.attention = SelfAttention(settings.width, settings.heads, settings.attention_dropout)
        self.output_dropout = Dropout(settings.dropout)
        self.mlp_norm = nn.LayerNorm(settings.width, NORM_EPSILON)
        self.mlp = build_mlp(settings.width, settings.mlp_width, settings.dropout)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """With `query_count`, only that many leading `tokens` are updated and returned."""
        attended = self.output_dropout(self.attention(self.attention_norm(tokens), query_count))
        tokens = (tokens if query_count is None else tokens[:, :query_count]) + self.drop_path(attended)
        return tokens + self.drop_path(self.mlp(self.mlp_norm(tokens)))


class Encoder(nn.Module):
    def __init__(self, settings: Transformer) -> None:
        super().__init__()
        self.dropout = Dropout(settings.dropout)
        self.blocks = nn.ModuleList(
            Block(settings, rate) for rate in compute_drop_path_rates(settings.drop_path, settings.depth)
        )
        self.norm = nn.LayerNorm(settings.width, NORM_EPSILON)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """With `query_count`, the last block computes and returns only that many leading `tokens`."""
        tokens = self.dropout(tokens)
        *blocks, last_block = self.blocks
        for block in blocks:
            tokens = block(tokens)
        return self.norm(last_block(tokens, query_count))
