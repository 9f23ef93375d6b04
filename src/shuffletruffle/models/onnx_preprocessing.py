"""Resizing, cropping and patch sorting for an ONNX graph, which can neither call Pillow nor reinterpret bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.data.patches import cut, join_patches
from shuffletruffle.params.inputs import Framing, Interpolation

BYTE_VALUE_COUNT = 256


def resize_and_crop(images: Tensor, framing: Framing) -> Tensor:
    """Resize and crop uint8 NHWC `images` by `framing`, as `data.resizing` does. Return NCHW floats from 0 to 255.

    It multiplies by matrices, because ONNX's Resize has no Lanczos filter and its antialiasing is not portable.
    """
    height, width = images.shape[1:3]
    shorter_side = torch.minimum(torch.full((1,), height), torch.full((1,), width))
    pixels = images.permute(0, 3, 1, 2).float()
    for length in (width, height):  # Pillow resamples the rows and then the columns, and rounds after each pass.
        weights = compute_resampling_weights(length, shorter_side, framing)
        pixels = (pixels @ weights.T + 0.5).floor().clamp(0, 255).mT
    return pixels


def compute_resampling_weights(length: int, shorter_side: Tensor, framing: Framing) -> Tensor:
    """Return the `framing.size` × `length` matrix that resizes and crops an axis of `length` pixels."""
    source_length = torch.full((1,), length)
    resized_length = framing.resize * source_length // (source_length if framing.squash else shorter_side)
    margin = (resized_length - framing.size) / 2
    offset = torch.where(
        margin < 0, margin.ceil(), margin.floor() if framing.library == "transformers" else margin.round()
    )
    centers = (torch.arange(framing.size) + offset + 0.5)[:, None]
    source_centers = centers * source_length / resized_length
    if framing.interpolation == "nearest":
        weights = (torch.arange(length) == source_centers.floor()).float()
    else:
        filter_scale = (source_length / resized_length).clamp(min=1)
        distances = (torch.arange(length) + 0.5 - source_centers).abs() / filter_scale
        weights = evaluate_filter(distances, framing.interpolation)
        weights = weights / weights.sum(1, keepdim=True)
    return torch.where((centers > 0) & (centers < resized_length), weights, 0)  # A larger crop is padded with black.


def evaluate_filter(distances: Tensor, interpolation: Interpolation) -> Tensor:
    if interpolation == "bilinear":
        return (1 - distances).clamp(min=0)
    if interpolation == "lanczos":
        return torch.where(distances < 3, distances.sinc() * (distances / 3).sinc(), 0)
    inner = (1.5 * distances - 2.5) * distances * distances + 1  # Keys' cubic, with a = -0.5.
    outer = ((-0.5 * distances + 2.5) * distances - 4) * distances + 2
    return torch.where(distances < 1, inner, torch.where(distances < 2, outer, 0))


def sort_patches(pixels: Tensor, patch_size: int) -> Tensor:
    """Sort the `patch_size`-pixel patches of NCHW `pixels` into the order that `data.patches` gives uint8 images.

    Each pass merges adjacent sort keys and replaces them by their ranks. This takes a logarithmic number of passes,
    needs no stable sort, and keeps the keys small, since some runtimes compute int64 with 32 bits.
    """
    patches = cut(pixels, patch_size)
    values = patches.flatten(2)
    byte_count = values.shape[2]
    # `data.patches` compares signed little-endian words, and the last word is the most significant.
    sign_offsets = torch.tensor([128 * (index % 8 == 7) for index in range(byte_count)])
    keys = ((values.long() + sign_offsets) % BYTE_VALUE_COUNT).mT
    radix = max(BYTE_VALUE_COUNT, values.shape[1])
    while keys.shape[1] > 1:
        low, high = F.pad(keys, (0, 0, 0, keys.shape[1] % 2)).unflatten(1, (-1, 2)).unbind(2)
        keys = compute_dense_ranks(high * radix + low)
    order = keys[:, 0].argsort()
    return join_patches(values.gather(1, order[:, :, None].expand_as(values)).view_as(patches))


def compute_dense_ranks(keys: Tensor) -> Tensor:
    """Return the number of distinct smaller values on the last axis, for each of `keys`."""
    sorted_keys, order = keys.sort()
    increments = (sorted_keys[..., 1:] != sorted_keys[..., :-1]).long()
    return F.pad(increments, (1, 0)).cumsum(-1).gather(-1, order.argsort())
