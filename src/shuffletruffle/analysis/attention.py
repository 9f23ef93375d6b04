"""Attention maps of vision transformers, aligned with the input image.

No architecture is recognized by its class. NaNs are traced through a few forward passes instead, which shows where each
token comes from and which queries the output depends on.
"""

import logging
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shuffletruffle.analysis.attention_recording import AttentionRecorder
from shuffletruffle.analysis.perturbations import Pixels
from shuffletruffle.data.patches import cut, join_patches, permute_patches
from shuffletruffle.models.classifier import Classifier, apply_in_chunks, convert_to_pixels
from shuffletruffle.models.layers import MeanOverTokens, PerPatch, use_eval_mode

logger = logging.getLogger(__name__)

# How many cells away a pixel may still affect a token, through a convolutional tokenizer or through resizing.
MAX_RECEPTIVE_RADIUS = 2


@dataclass(frozen=True)
class TokenLayout:
    """The indices of the last attention operation's pooled `queries`, and of its `image_keys` in raster order."""

    queries: Tensor
    image_keys: Tensor


@torch.no_grad()
def compute_attention(model: Classifier, images: Pixels) -> np.ndarray | None:
    """Return the last attention weights of `model` over `images` (N x H x W x 3), as N x rows x columns.

    They are averaged over the heads. The query is the class token or the pooling query. If the output depends on
    neither, the weights are averaged over the image tokens' queries. Weights on class and register tokens are omitted,
    so a map sums to at most 1. With `mirror`, it is that of the unflipped image.

    Each weight lies at its token's position in `images`, even if `model` reorders the patches. Where tokens straddle
    those patches, each token's weight is divided among the cells of a finer grid.

    Return None unless `model` has global attention over a square grid of tokens.
    """
    pixels = convert_to_pixels(images, model.image_size, model.mean.device)
    network, input_size = get_transformer(model)
    if next(network.parameters(), None) is None:  # A plain callable.
        return None
    with use_eval_mode(model):
        try:
            layout = detect_layout(network, model.mean.new_zeros(1, 3, input_size, input_size))
        except Exception:  # External code may reject NaNs with any exception type.
            logger.debug("Tracing the attention failed", exc_info=True)
            return None
        if layout is None:
            return None
        arranged_pixels = model.arrange_patches(pixels)
        inputs = cut(model.normalise(arranged_pixels), input_size).flatten(0, 1).permute(0, 3, 1, 2)
        input_maps = apply_in_chunks(partial(compute_maps, network, layout), inputs)
    inputs_per_image = (model.image_size // input_size) ** 2
    maps = join_patches(input_maps.unflatten(0, (-1, inputs_per_image))[..., None]) / inputs_per_image
    if model.patch_size:
        maps = restore_positions(maps, match_patches(pixels, arranged_pixels, model.patch_size))
    return maps[:, 0].cpu().numpy()


def get_transformer(model: Classifier) -> tuple[nn.Module, int]:
    """Return the network of `model` and its input size. `Network.build_immune` applies one to each patch."""
    match list(model.network.children()):
        case [PerPatch() as per_patch, MeanOverTokens()]:
            return per_patch.network, per_patch.size
        case _:
            return model.network, model.image_size


def run_network(network: nn.Module, inputs: Tensor, recorder: AttentionRecorder) -> Tensor:
    """Run `network` on copies of its buffers, because quantization observers update theirs even in eval mode."""
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    with recorder:
        return torch.func.functional_call(network, buffers, inputs)


def detect_layout(network: nn.Module, zero_image: Tensor) -> TokenLayout | None:
    """Return the layout of `network` for inputs like `zero_image`, or None if it is not a global square grid."""
    recorder = AttentionRecorder(isolate_tokens=True)
    run_network(network, torch.full_like(zero_image, torch.nan), recorder)
    if set(recorder.batch_sizes) != {1}:  # Windowed attention has one batch entry per window.
        return None
    image_keys = recorder.last_call.is_nan_key[0].nonzero()[:, 0]
    if not is_raster_grid(network, zero_image, image_keys):
        return None

    query_count = recorder.last_call.output.shape[2]
    first_query = image_keys.new_zeros(1)
    if query_count == 1:
        candidates = [first_query]
    elif query_count == recorder.last_call.is_nan_key.shape[1]:
        has_class_token = image_keys[0] > 0
        candidates = [first_query, image_keys] if has_class_token else [image_keys]
    else:
        return None
    last_index = len(recorder.batch_sizes) - 1
    for queries in candidates:
        if run_network(network, zero_image.clone(), AttentionRecorder(nan_queries={last_index: queries})).isnan().any():
            return TokenLayout(queries, image_keys)
    return None


def is_raster_grid(network: nn.Module, zero_image: Tensor, image_keys: Tensor) -> bool:
    """Whether a NaN at the center of a grid cell reaches that cell's key among `image_keys`, and no distant key."""
    grid_size = math.isqrt(len(image_keys))
    if grid_size == 0 or grid_size**2 != len(image_keys):
        return False
    cell_size = zero_image.shape[-1] / grid_size
    # These cells reveal a flip, a transposition, a crop or padding.
    for cell in [(0, grid_size - 1), (grid_size - 1, 0), (grid_size // 2, grid_size // 3)]:
        rows, columns = (slice(int((index + 0.4) * cell_size), math.ceil((index + 0.6) * cell_size)) for index in cell)
        probe = zero_image.clone()
        probe[:, :, rows, columns] = torch.nan
        recorder = AttentionRecorder(isolate_tokens=True)
        run_network(network, probe, recorder)
        is_nan = recorder.last_call.is_nan_key[0, image_keys].view(grid_size, grid_size).cpu()
        if not is_nan[cell] or (is_nan.nonzero() - torch.tensor(cell)).abs().max() > MAX_RECEPTIVE_RADIUS:
            return False
    return True


def compute_maps(network: nn.Module, layout: TokenLayout, inputs: Tensor) -> Tensor:
    """Return the attention of `network` over normalized `inputs`, as [batch, rows, columns]."""
    recorder = AttentionRecorder()
    run_network(network, inputs, recorder)
    weights = recorder.last_call.compute_weights()[:, :, layout.queries].float().mean((1, 2))
    return weights[:, layout.image_keys].unflatten(1, (math.isqrt(len(layout.image_keys)), -1))


def match_patches(pixels: Tensor, arranged_pixels: Tensor, patch_size: int) -> Tensor:
    """Return the index in `arranged_pixels` of each patch of `pixels`, as [batch, patches]."""
    patches = cut(torch.cat([pixels, arranged_pixels]), patch_size).cpu()
    _, content_ids = patches.flatten(0, 1).unique(dim=0, return_inverse=True)
    order, arranged_order = content_ids.view(2, len(pixels), -1).argsort(stable=True)
    return torch.empty_like(order).scatter_(1, order, arranged_order)


def restore_positions(maps: Tensor, order: Tensor) -> Tensor:
    """Permute the patches of `maps` (N x 1 x rows x columns) by `order`, subdividing cells that straddle patches."""
    patches_per_side = math.isqrt(order.shape[1])
    grid_size = math.lcm(maps.shape[-1], patches_per_side)
    scale = grid_size // maps.shape[-1]
    subdivided_maps = maps.repeat_interleave(scale, 2).repeat_interleave(scale, 3) / scale**2
    return permute_patches(subdivided_maps, grid_size // patches_per_side, order)
