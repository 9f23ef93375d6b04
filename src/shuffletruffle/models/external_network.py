"""The base class of networks that are defined outside the library, which a dummy forward pass validates."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from shuffletruffle.models.code_snapshot import StoredSnapshot
from shuffletruffle.models.layers import use_eval_mode
from shuffletruffle.models.network import Built, Network
from shuffletruffle.params.base import require


class ExternalNetwork(Network):
    frozen: bool = False

    def create_module(self, size: int) -> nn.Module:
        """Return the external module, for images of `size` pixels per side."""
        raise NotImplementedError

    def build(self, size: int) -> Built:
        with torch.device("cpu"):  # Even in a shape check on the meta device, which external code may not support.
            module = self.create_module(size)
            require(
                isinstance(module, nn.Module),
                f"the network's function must return a torch module, not {type(module).__name__}",
            )
            adapter = ModuleAdapter(module, size)
        if self.frozen:
            adapter.requires_grad_(False)
        return adapter, adapter.width

    def set_memory_format(self, network: nn.Module) -> None:
        """Do nothing, because `ModuleAdapter` has already set the format that `network` supports."""


class ModuleAdapter(nn.Module):
    """Runs `module` channels-last, unless that fails on images of `size`, as a `view` of feature maps does."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        self.module = module
        self.snapshot: StoredSnapshot | None = None  # Set for a saved model that reads files in `forward`.
        try:
            self.convert_memory_format(torch.channels_last)
            output = self.run_dummy_forward(size)
        except Exception:
            self.convert_memory_format(torch.contiguous_format)
            try:
                output = self.run_dummy_forward(size)
            except Exception as error:
                raise ValueError(
                    f"the module fails on images of {size} pixels: {type(error).__name__}: {error}"
                ) from error
        shape = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        require(
            isinstance(output, Tensor) and output.ndim == 2,
            f"for 2 images, the module must return shape [2, features], not {shape}",
        )
        self.width = output.shape[1]

    def convert_memory_format(self, memory_format: torch.memory_format) -> None:
        self.memory_format = memory_format
        for weight in self.parameters():
            if not nn.parameter.is_lazy(weight) and weight.ndim == 4:
                weight.data = weight.data.clone(memory_format=memory_format)

    @torch.no_grad()
    def run_dummy_forward(self, size: int) -> Tensor:
        """Return the output for two zero images of `size` pixels per side, in eval mode."""
        weight = next((tensor for tensor in self.parameters() if tensor.is_floating_point()), torch.empty(0))
        with use_eval_mode(self):
            return self(torch.zeros(2, 3, size, size, device=weight.device))

    def forward(self, images: Tensor) -> Tensor:
        with self.snapshot.activate() if self.snapshot else nullcontext():
            output = self.module(images.contiguous(memory_format=self.memory_format))
        if isinstance(output, dict) and "logits" in output:  # The output format of transformers models.
            output = output["logits"]
        output = getattr(output, "logits", output)
        is_squeezed = isinstance(output, Tensor) and output.ndim < 2 and len(images) in (1, output.numel())
        return output.reshape(len(images), -1) if is_squeezed else output
