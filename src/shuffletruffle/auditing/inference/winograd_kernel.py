"""The Winograd convolution of `models.winograd`, specialized for constant weights and large feature maps.

The filters are transformed once. The input and output transforms are sparse matrix products, whose cost per pixel does
not grow with the size of the feature map, and which include the padding, the tiling and the change of layout.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.auditing.inference.direct_kernel import DirectKernel, Geometry
from shuffletruffle.models.winograd import EVALUATION_POINTS, MIN_CHANNELS, build_vandermonde

TILE_SIZES = (4, 5)  # Tiles of 7 make a ResNet-18 5% faster, but move its logits by more than 3e-4.
MIN_INPUT_SIZE = 4
MAX_FILTER_COUNT = 512 * 512  # Transformed filters take about 5 times the memory, and each batch reads all of them.
MAX_CHUNK_TILES = 256  # The transformed tiles of a chunk of images should stay in the CPU's caches.
ZERO_TOLERANCE = 1e-9  # Inverting a matrix leaves rounding errors in place of its zeros.


class SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    columns: Tensor
    row_offsets: Tensor
    values: Tensor

    def compute_product(self, dense: Tensor) -> Tensor:
        """Return the product with `dense`. On a CPU, `embedding_bag` has torch's fastest kernel for it."""
        return F.embedding_bag(self.columns, dense, self.row_offsets, mode="sum", per_sample_weights=self.values)


class Transforms(NamedTuple):
    """The matrices for a chunk of square feature maps. Each sparse pair has one matrix per spatial axis."""

    filter_matrix: Tensor  # [point_count², 9]
    input_matrices: tuple[SparseMatrix, SparseMatrix]  # From a row per pixel to a row per tile and evaluation point.
    output_matrices: tuple[SparseMatrix, SparseMatrix]  # The reverse.


def is_winograd_faster(weight: Tensor, geometry: Geometry, input_shape: tuple[int, ...]) -> bool:
    """Whether `WinogradKernel` supports `weight`, `geometry` and `input_shape`, and is faster than `DirectKernel`."""
    out_channels, in_channels, *kernel_size = weight.shape
    _, _, height, width = input_shape
    return (
        kernel_size == [3, 3]
        and geometry == Geometry(padding=(1, 1))
        and height == width >= MIN_INPUT_SIZE
        and min(in_channels, out_channels) >= MIN_CHANNELS
        and in_channels * out_channels <= MAX_FILTER_COUNT
    )


class WinogradKernel:
    """A convolution with a 3×3 `weight` and padding 1, of square inputs of `input_shape`."""

    def __init__(self, weight: Tensor, bias: Tensor, input_shape: tuple[int, ...]) -> None:
        batch_size, in_channels, size, _ = input_shape
        tile_size = min(TILE_SIZES, key=lambda tile_size: math.ceil(size / tile_size) * (tile_size + 2))
        tiles_per_side = math.ceil(size / tile_size)
        point_count = tile_size + 2
        max_chunk_size = max(MAX_CHUNK_TILES // tiles_per_side**2, 1)
        self.chunk_size = max(count for count in range(1, max_chunk_size + 1) if batch_size % count == 0)
        self.tile_count = self.chunk_size * tiles_per_side**2
        self.out_channels = len(weight)
        self.transforms = get_transforms(self.chunk_size, size, tile_size)
        filter_values = self.transforms.filter_matrix @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        # The output transform adds the value at the evaluation point (1, 1) to every pixel of its tile.
        bias_values = torch.zeros(point_count, point_count, self.out_channels)
        bias_values[EVALUATION_POINTS.index(1), EVALUATION_POINTS.index(1)] = bias
        # The matrix products at all evaluation points are one grouped 1×1 convolution, with a pixel per tile.
        self.product_kernel = DirectKernel(
            filter_values.view(-1, in_channels, 1, 1),
            bias_values.flatten(),
            Geometry(groups=point_count**2),
            (1, point_count**2 * in_channels, 1, self.tile_count),
        )

    def compute_output(self, input: Tensor, residual: Tensor | None = None, *, has_relu: bool = False) -> Tensor:
        """Convolve `input`, add the result to `residual` in place if there is one, and apply a ReLU if `has_relu`."""
        outputs = []
        for start in range(0, len(input), self.chunk_size):
            chunk = slice(start, start + self.chunk_size)
            output = self.compute_chunk_output(input[chunk])
            if residual is not None:
                output = residual[chunk].add_(output)
            outputs.append(output.relu_() if has_relu else output)
        if residual is not None:
            return residual
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def compute_chunk_output(self, input: Tensor) -> Tensor:
        batch_size, in_channels, height, width = input.shape
        values = input.permute(0, 2, 3, 1).reshape(-1, in_channels).contiguous()
        for matrix in self.transforms.input_matrices:
            values = matrix.compute_product(values)
        products = self.product_kernel.compute_output(values.view(1, 1, self.tile_count, -1).permute(0, 3, 1, 2))
        values = products.permute(0, 2, 3, 1).reshape(-1, self.out_channels)
        for matrix in self.transforms.output_matrices:
            values = matrix.compute_product(values)
        return values.view(batch_size, height, width, -1).permute(0, 3, 1, 2)


@lru_cache(maxsize=16)
def get_transforms(batch_size: int, size: int, tile_size: int) -> Transforms:
    """Return the matrices for `batch_size` feature maps of `size` pixels per side, in tiles of `tile_size`."""
    point_count = tile_size + 2
    tiles_per_side = math.ceil(size / tile_size)
    value_count = tiles_per_side * point_count
    # The dense transforms of one axis, as [value_count, size]. Dropping the columns outside it pads it with zeros.
    input_matrix = torch.zeros(tiles_per_side, point_count, tiles_per_side * tile_size + 2)
    for tile_index, rows in enumerate(input_matrix):
        rows.narrow(1, tile_index * tile_size, point_count).copy_(
            build_vandermonde(point_count, point_count).inverse().T
        )
    input_matrix = input_matrix.flatten(0, 1)[:, 1 : size + 1]
    output_matrix = torch.block_diag(*[build_vandermonde(point_count, tile_size)] * tiles_per_side).float()[:, :size]
    # The row index of each element, before the first axis is transformed, between the axes, and after the second.
    pixel_rows = create_index_grid(batch_size, size, size)
    partial_rows = create_index_grid(batch_size, value_count, size)
    point_rows = create_index_grid(batch_size, tiles_per_side, tiles_per_side, point_count, point_count)
    point_rows = point_rows.permute(0, 1, 3, 2, 4).reshape(batch_size, value_count, value_count)
    filter_matrix = build_vandermonde(point_count, 3)
    return Transforms(
        torch.kron(filter_matrix, filter_matrix).float(),
        (
            build_axis_transform(input_matrix, pixel_rows, partial_rows, axis=1),
            build_axis_transform(input_matrix, partial_rows, point_rows, axis=2),
        ),
        (
            build_axis_transform(output_matrix.T, point_rows, partial_rows, axis=2),
            build_axis_transform(output_matrix.T, partial_rows, pixel_rows, axis=1),
        ),
    )


def create_index_grid(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.int32).view(shape)


def build_axis_transform(matrix: Tensor, input_rows: Tensor, output_rows: Tensor, axis: int) -> SparseMatrix:
    """Return the map that applies `matrix` along `axis`, from the index grid `input_rows` to `output_rows`."""
    is_nonzero = matrix.abs() > ZERO_TOLERANCE
    output_indices, input_indices = is_nonzero.nonzero().T
    rows, order = output_rows.movedim(axis, -1)[..., output_indices].flatten().sort(stable=True)
    columns = input_rows.movedim(axis, -1)[..., input_indices]
    values = matrix[is_nonzero].expand(columns.shape)
    row_offsets = torch.searchsorted(rows, create_index_grid(output_rows.numel()), out_int32=True)
    return SparseMatrix(columns.flatten()[order], row_offsets, values.flatten()[order])
