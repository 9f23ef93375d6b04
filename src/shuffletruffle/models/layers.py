"""Layers that several kinds of network share: regularization, building blocks, patches, pooling and outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shuffletruffle.data.patches import cut
from shuffletruffle.models.winograd import WinogradConv2d
from shuffletruffle.params.base import require

OutputKind = Literal["logits", "probabilities", "embeddings"]
MIN_PROBABILITY = torch.finfo(torch.float32).tiny  # A softmax that underflows to 0 would give an infinite loss.


class Dropout(nn.Dropout):
    """On a CPU, sampling the mask costs more than the preceding layer, so each random int64 serves four units."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        random_int64 = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        random_int16 = random_int64.view(torch.int16)[: input.numel()].view(input.shape)
        threshold = min(round(self.p * 2**16), 2**16 - 1) - 2**15
        mask = random_int16.ge_(threshold)
        return (input * mask.to(input.dtype)).mul_(1 / (1 - self.p))


class DropPath(nn.Module):
    """Stochastic depth: drops a residual branch for each image with probability `rate`."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, tokens: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return tokens
        return tokens * F.dropout(tokens.new_ones(len(tokens), 1, 1), self.rate)


def compute_drop_path_rates(rate: float, depth: int) -> list[float]:
    """Return a rate for each of `depth` blocks, increasing linearly from 0 to `rate`."""
    return [rate * index / max(depth - 1, 1) for index in range(depth)]


def build_mlp(width: int, hidden: int, dropout: float = 0) -> nn.Sequential:
    """Return a two-layer GELU MLP from `width` to `hidden` features and back, with `dropout` after each layer."""
    return nn.Sequential(
        nn.Linear(width, hidden), nn.GELU(), Dropout(dropout), nn.Linear(hidden, width), Dropout(dropout)
    )


def build_conv_block(in_channels: int, out_channels: int, *, pool: bool = False) -> nn.Sequential:
    """Return a 3×3 convolution, 2×2 max pooling if `pool` is set, batch normalization and GELU."""
    convolution = WinogradConv2d(in_channels, out_channels, bias=False)
    pooling = nn.MaxPool2d(2) if pool else nn.Identity()
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(out_channels), nn.GELU())


class PatchEmbed(nn.Linear):
    """Projects each patch to a token of `width` features, like a convolution whose kernel and stride are `size`."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(3 * size * size, width)
        self.size = size

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(cut(input, self.size).flatten(2))


def count_tokens(size: int, token_size: int) -> int:
    """Return the number of patches of `token_size` in an image of `size`. Raise ValueError if they do not tile it."""
    require(size % token_size == 0, f"`token_size` must divide the {size} pixels of the input, but is {token_size}")
    return (size // token_size) ** 2


class PerPatch(nn.Module):
    """Applies `network` to each patch of `size` pixels as a separate image, giving [batch, patches, features]."""

    def __init__(self, size: int, network: nn.Module) -> None:
        super().__init__()
        self.size = size
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        patches = cut(images, self.size)
        return self.network(patches.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, patches.shape[:2])


class MeanOverTokens(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


class GlobalAvgPool(nn.Module):
    def forward(self, feature_maps: Tensor) -> Tensor:
        # Unlike `mean`, pooling has a channels-last gradient, so the preceding layers need not transpose it.
        return F.avg_pool2d(feature_maps, feature_maps.shape[-1]).flatten(1)


class GlobalMaxPool(nn.Module):
    def forward(self, feature_maps: Tensor) -> Tensor:
        return F.max_pool2d(feature_maps, feature_maps.shape[-1]).flatten(1)


def get_pooled_size(size: int, pool_count: int) -> int:
    """Return `size` after `pool_count` 2×2 poolings. Raise ValueError if no pixel is left."""
    pooled_size = size >> pool_count
    require(pooled_size, f"`channels` has too many entries: {size} pixels cannot be halved {pool_count} times")
    return pooled_size


class LogitConverter(nn.Module):
    """Converts outputs of `kind` to logits. Embeddings are returned unchanged.

    A single output is taken as the logit or probability of a binary classifier's second class.
    """

    def __init__(self, kind: OutputKind) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, outputs: Tensor) -> Tensor:
        is_binary = outputs.shape[1] == 1
        if self.kind == "probabilities":
            probabilities = torch.cat([1 - outputs, outputs], 1) if is_binary else outputs
            return probabilities.float().clamp(min=MIN_PROBABILITY).log()
        if self.kind == "logits" and is_binary:
            return torch.cat([torch.zeros_like(outputs), outputs], 1)
        return outputs


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode temporarily. Modes are restored per layer, because frozen layers may differ."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
