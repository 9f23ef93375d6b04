"""One module for a convolution and the BatchNorm, residual addition and ReLU that follow it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shuffletruffle.auditing.inference.direct_kernel import DirectKernel, Geometry
from shuffletruffle.auditing.inference.winograd_kernel import WinogradKernel, is_winograd_faster


class BatchNormState(NamedTuple):
    """The constants of a BatchNorm in eval mode, in the order of the arguments of `fuse_conv_bn_weights`."""

    running_mean: Tensor
    running_var: Tensor
    eps: float
    weight: Tensor | None
    bias: Tensor | None


class FusedConvolution(nn.Module):
    """Convolves with `weight`, `bias` and `geometry`. Its other attributes must be set before the first call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        super().__init__()
        self.weight = weight
        self.bias = torch.zeros(len(weight)) if bias is None else bias
        self.geometry = geometry
        self.batch_norm: BatchNormState | None = None
        self.has_relu = False
        self.overwrites_residual = False
        self.checks_inputs = False  # The fused ReLU maps NaN to 0, so values from other layers must be checked.
        self.kernels: dict[tuple[int, ...], DirectKernel | WinogradKernel] = {}  # By input shape.

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.checks_inputs and not all(
            values.sum().isfinite() for values in (input, residual) if values is not None
        ):
            raise FloatingPointError("the input of a fused convolution is NaN or infinite")
        if input.shape not in self.kernels:
            self.kernels[input.shape] = self.create_kernel(input.shape)
        if residual is not None and not self.overwrites_residual:
            residual = residual.clone(memory_format=torch.channels_last)
        return self.kernels[input.shape].compute_output(input, residual, has_relu=self.has_relu)

    def create_kernel(self, input_shape: tuple[int, ...]) -> DirectKernel | WinogradKernel:
        weight, bias = self.weight, self.bias
        if self.batch_norm:
            weight, bias = fuse_conv_bn_weights(weight, bias, *self.batch_norm)
        if is_winograd_faster(weight, self.geometry, input_shape):
            return WinogradKernel(weight, bias, input_shape)
        return DirectKernel(weight, bias, self.geometry, input_shape)
