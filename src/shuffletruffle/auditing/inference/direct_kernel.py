"""oneDNN's convolution with prepacked weights, fused with a residual addition and a ReLU."""

from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """The settings of a 2D convolution, in the order of oneDNN's arguments."""

    padding: tuple[int, ...] = (0, 0)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


class DirectKernel:
    """A convolution of inputs of `input_shape`. For any other shape, oneDNN may repack `weight` on each call."""

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, input_shape: tuple[int, ...]) -> None:
        packed_weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
        self.arguments = (packed_weight, bias, *geometry)

    def compute_output(self, input: Tensor, residual: Tensor | None = None, *, has_relu: bool = False) -> Tensor:
        """Convolve `input`, add the result to `residual` in place if there is one, and apply a ReLU if `has_relu`."""
        if residual is None:
            activation = "relu" if has_relu else "none"
            return torch.ops.mkldnn._convolution_pointwise(input, *self.arguments, activation, [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, input, *self.arguments, "add", None, "relu" if has_relu else None, [], None
        )
