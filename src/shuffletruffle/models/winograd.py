"""3×3 convolution with fewer multiplications, by the Winograd algorithm (Lavin and Gray).

This is Toom-Cook polynomial multiplication: input tiles and filters are transformed to their values at a few evaluation
points, multiplied there, and transformed back. An 8×8 output tile takes 100 multiplications per pair of channels
instead of 576, and every step is a matrix product. torch has no such CPU kernel.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The maximum side of an output tile. Its rounding error is about 1e-4 of the outputs' standard deviation in fp32, and
# far too large in bf16.
MAX_TILE_SIZE = 8
EVALUATION_POINTS = [0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4]  # The finite ones. The last point is infinity.
# With fewer channels or tiles, the transforms cost more than they save. Wider SIMD speeds up only direct convolution.
MIN_CHANNELS = {"AVX2": 32, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability(), math.inf)
MIN_TILES = 64
MAX_CHUNK_ELEMENTS = 2**24  # Input elements per chunk of a batch. The transforms need many times the input's memory.


class WinogradConv2d(nn.Conv2d):
    """A 3×3 convolution with padding 1, which uses the Winograd algorithm where that is faster.

    With frozen weights it uses torch's kernel, and so rounds as `nn.Conv2d` does, unless `always_fast` is set.
    """

    def __init__(self, in_channels: int, out_channels: int, *, bias: bool = True, always_fast: bool = False) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=bias)
        self.always_fast = always_fast
        channels = min(in_channels, out_channels)
        # The maximum side of a feature map for Winograd. The cost of the transforms grows with it.
        self.max_input_size = channels // 2 if channels >= MIN_CHANNELS else 0

    def forward(self, input: Tensor) -> Tensor:
        if not self.should_use_winograd(input):
            return super().forward(input)
        output = compute_winograd_convolution(input, self.weight)
        return output if self.bias is None else output + self.bias[:, None, None]

    def should_use_winograd(self, input: Tensor) -> bool:
        if not is_eager_fp32_on_cpu(input) or self.needs_torch_kernel(input):
            return False
        batch_size, _, height, width = input.shape
        tile_count = batch_size * math.ceil(width / MAX_TILE_SIZE) ** 2
        return 1 < height == width <= self.max_input_size and tile_count >= MIN_TILES

    def needs_torch_kernel(self, input: Tensor) -> bool:
        if input.requires_grad and not self.training:  # Such a caller may need any derivative, such as a second one.
            return True
        return not (self.always_fast or self.weight.requires_grad)


def is_eager_fp32_on_cpu(input: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return not is_traced and input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def compute_winograd_convolution(input: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.conv2d(input, weight, padding=1)` for a square NCHW `input` and a 3×3 `weight`."""
    filter_matrix = get_transforms(input.shape[-1]).filter_matrix
    filter_values = torch.tensordot(filter_matrix, weight.permute(3, 2, 0, 1).flatten(0, 1), dims=1)
    chunks = input.permute(0, 2, 3, 1).split(max(MAX_CHUNK_ELEMENTS // input.shape[1:].numel(), 1))
    return torch.cat([WinogradFunction.apply(chunk, filter_values) for chunk in chunks]).permute(0, 3, 1, 2)


class WinogradFunction(torch.autograd.Function):
    """Convolves an NHWC input with transformed filters, which are [point_count², out_channels, in_channels]."""

    @staticmethod
    def forward(context: Any, input: Tensor, filter_values: Tensor) -> Tensor:
        context.transforms = get_transforms(input.shape[1])
        point_count, input_matrix, output_matrix, _ = context.transforms
        input_values = to_points(input, input_matrix, point_count)
        context.save_for_backward(input_values, filter_values)
        return to_pixels(input_values @ filter_values.mT, output_matrix, point_count)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor]:
        point_count, input_matrix, output_matrix, _ = context.transforms
        input_values, filter_values = context.saved_tensors
        grad_values = to_points(grad_output, output_matrix, point_count)
        grad_input = None
        if context.needs_input_grad[0]:
            grad_input = to_pixels(grad_values @ filter_values, input_matrix, point_count)
        return grad_input, grad_values.mT @ input_values


def to_points(feature_maps: Tensor, matrix: Tensor, point_count: int) -> Tensor:
    """Apply `matrix` along both axes of NHWC `feature_maps`, giving [point_count², tile_count² · batch, channels]."""
    _, size, _, channels = feature_maps.shape
    rows = feature_maps.permute(1, 2, 0, 3).contiguous().flatten(2)  # Spatial axes first, for large matrix products.
    transformed_rows = torch.bmm(matrix.expand(size, -1, -1), rows).view(size, point_count, -1).transpose(0, 1)
    return torch.bmm(matrix.expand(point_count, -1, -1), transformed_rows).view(point_count**2, -1, channels)


def to_pixels(values: Tensor, matrix: Tensor, point_count: int) -> Tensor:
    """Apply the transpose of `to_points` to `values`, giving NHWC feature maps."""
    value_count, size = matrix.shape
    channels = values.shape[-1]
    columns = values.view(point_count, value_count, -1)
    transformed_columns = values.new_empty(size, point_count, columns.shape[-1])
    for point, column in enumerate(columns):
        torch.mm(matrix.T, column, out=transformed_columns[:, point])
    rows = torch.bmm(matrix.T.expand(size, -1, -1), transformed_columns.view(size, value_count, -1))
    return rows.view(size, size, -1, channels).permute(2, 0, 1, 3)


class Transforms(NamedTuple):
    """The Toom-Cook matrices for feature maps of one size. `point_count` and `tile_count` are per axis."""

    point_count: int
    input_matrix: Tensor  # [point_count · tile_count, size], with rows ordered by evaluation point, then by tile
    output_matrix: Tensor  # The same shape. Its transpose is the output transform.
    filter_matrix: Tensor  # [point_count², 9]


@cache
@torch.inference_mode(False)
def get_transforms(size: int) -> Transforms:
    """Return the matrices for feature maps of `size` pixels per side."""
    if size == 2:
        return build_karatsuba_transforms()
    tile_count = math.ceil(size / MAX_TILE_SIZE)
    tile_size = math.ceil(size / tile_count)
    point_count = tile_size + 2

    def expand_to_tiles(matrix: Tensor, padding: int) -> Tensor:
        """Return the matrix that zero-pads an axis and applies `matrix` to each of its tiles."""
        identity = torch.eye(tile_count * tile_size + 2 * padding, dtype=torch.float64)[:, padding : padding + size]
        tiles = identity.unfold(0, matrix.shape[1], tile_size)
        return torch.einsum("pi,tsi->pts", matrix, tiles).flatten(0, 1).float()

    input_matrix = expand_to_tiles(build_vandermonde(point_count, point_count).inverse().T, padding=1)
    output_matrix = expand_to_tiles(build_vandermonde(point_count, tile_size), padding=0)
    filter_matrix = torch.kron(build_vandermonde(point_count, 3), build_vandermonde(point_count, 3)).float()
    return Transforms(point_count, input_matrix, output_matrix, filter_matrix)


def build_vandermonde(point_count: int, coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial of `coefficient_count` terms at `point_count` points.

    At the last point, infinity, the value is the leading coefficient.
    """
    finite_points = torch.tensor(EVALUATION_POINTS[: point_count - 1], dtype=torch.float64)
    finite_rows = finite_points[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite_rows, torch.eye(coefficient_count)[-1:]])


def build_karatsuba_transforms() -> Transforms:
    """Return the matrices for size 2, with three products instead of four: the pixels' sum, and two corrections."""
    input_matrix = torch.tensor([[1.0, 1], [0, 1], [1, 0]])
    output_matrix = torch.tensor([[1.0, 1], [1, 0], [0, 1]])
    filter_matrix = torch.tensor([[0.0, 1, 0], [0, -1, 1], [1, -1, 0]])
    return Transforms(3, input_matrix, output_matrix, torch.kron(filter_matrix, filter_matrix))
