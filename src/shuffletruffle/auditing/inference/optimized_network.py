"""Running an optimized copy of a classifier's network, once its outputs have been verified against the original's."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from shuffletruffle.analysis.evaluation import zero_masked_logits
from shuffletruffle.auditing.inference.class_token import prune_last_block
from shuffletruffle.auditing.inference.fused_convolution import FusedConvolution
from shuffletruffle.auditing.inference.fusion import fuse_convolutions
from shuffletruffle.models.classifier import CPU_CHUNK_PIXELS, MIN_CHUNK_SIZE, Classifier
from shuffletruffle.models.external_network import ModuleAdapter
from shuffletruffle.params.base import require

logger = logging.getLogger(__name__)

VERIFIED_IMAGE_COUNT = 2
MAX_RELATIVE_ERROR = 2e-5  # Of the largest output.


class OptimizedNetwork(nn.Module):
    """Runs `optimized` in place of `original` for fp32 inference on a CPU, unless they differ on the first batch."""

    def __init__(
        self, original: nn.Module, optimized: nn.Module, fused_layers: Sequence[FusedConvolution] = ()
    ) -> None:
        super().__init__()
        self.original = original
        self.optimized: nn.Module | None = optimized
        self.fused_layers = fused_layers
        self.is_verified = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share this network between copies of a classifier. Its weights are constant, and large once packed."""
        return self

    def forward(self, images: Tensor) -> Tensor:
        if self.optimized is None or self.training or torch.is_grad_enabled() or not is_fp32_on_cpu(images):
            return self.original(images)
        try:
            outputs = self.optimized(images)
            if not self.is_verified:
                self.verify_outputs(images[:VERIFIED_IMAGE_COUNT], outputs[:VERIFIED_IMAGE_COUNT])
        except Exception as error:  # Tracing and fusion can break arbitrary code in arbitrary ways.
            logger.debug("the optimized network failed, so the original is used: %s", error)
            self.optimized = None
            self.fused_layers = ()
            return self.original(images)
        return outputs

    def verify_outputs(self, images: Tensor, outputs: Tensor) -> None:
        """Raise unless `original` gives `outputs` for `images`, and all of `fused_layers` took part in them."""
        require(all(layer.kernels for layer in self.fused_layers), "the first batch skipped a fused convolution")
        expected = self.original(images)
        tolerance = MAX_RELATIVE_ERROR * float(zero_masked_logits(expected).abs().max())
        torch.testing.assert_close(outputs, expected, rtol=0, atol=tolerance)
        self.is_verified = True


class FixedBatchNetwork(nn.Module):
    """Runs `network` on zero-padded chunks of `batch_size` images, because weights are packed for one input shape."""

    def __init__(self, network: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.network = network
        self.batch_size = batch_size

    def forward(self, images: Tensor) -> Tensor:
        *chunks, last_chunk = images.split(self.batch_size)
        if padding_count := self.batch_size - len(last_chunk):
            last_chunk = torch.cat([last_chunk, images.new_zeros(padding_count, *images.shape[1:])])
        return torch.cat([self.network(chunk) for chunk in (*chunks, last_chunk)])[: len(images)]


def optimize_network(classifier: Classifier) -> None:
    """Replace the network of the eval-mode `classifier` with an `OptimizedNetwork`, if it is external and supported.

    Call it before other threads run modules, because torch.fx patches `nn.Module` while it traces.
    """
    network = classifier.network
    if not (isinstance(network, ModuleAdapter) and is_fp32_on_cpu(classifier.mean)) or has_hooks(network):
        return
    # Probabilities near 0 and 1 would hide an error from the verification.
    if classifier.blueprint.outputs == "probabilities" or not torch.backends.mkldnn.is_available():
        return
    try:
        optimized = deepcopy(network, {id(weight): weight for weight in network.parameters()})  # It shares the weights.
    except Exception:  # `deepcopy` fails on a lock, a runtime session or a non-leaf tensor.
        return
    if prune_last_block(optimized.module):
        classifier.network = OptimizedNetwork(network, optimized).eval()
    elif fused_layers := fuse_convolutions(optimized.module):
        batch_size = max(CPU_CHUNK_PIXELS // classifier.image_size**2, MIN_CHUNK_SIZE)
        classifier.network = OptimizedNetwork(network, FixedBatchNetwork(optimized, batch_size), fused_layers).eval()


def get_original_network(classifier: Classifier) -> nn.Module:
    """Return the network that `classifier` had before `optimize_network`."""
    network = classifier.network
    return network.original if isinstance(network, OptimizedNetwork) else network


def is_fp32_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def has_hooks(network: nn.Module) -> bool:
    """Whether a forward hook, or a `forward` that was assigned to an instance, applies to a module of `network`."""
    has_global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(has_global_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) for module in network.modules()
    )
