"""A complete classifier that the user passed as a module. It is saved with `torch.export`."""

from copy import deepcopy
from pathlib import Path
from typing import Self

import torch
from pydantic import PrivateAttr
from torch import nn

from shuffletruffle.errors import UserError
from shuffletruffle.models.external_network import ExternalNetwork
from shuffletruffle.params.base import require

PROGRAM_FILE = "program.pt2"


class Wrapped(ExternalNetwork):
    runs_stored_code = True
    stores_weights = True

    _module: nn.Module | None = PrivateAttr(None)

    @classmethod
    def wrap_module(cls, module: nn.Module) -> Self:
        """Return settings whose network is `module`."""
        network = cls(kind="wrapped")
        network._module = module
        return network

    def create_module(self, size: int) -> nn.Module:
        require(self._module is not None, "kind `wrapped` can only be created by `shuffletruffle.immunise` and `save`")
        assert self._module is not None
        return self._module

    def store_code(self, directory: Path, size: int) -> None:
        images = torch.zeros(2, 3, size, size)
        module = deepcopy(self.create_module(size)).cpu().eval()
        for weight in module.parameters():
            weight.data = weight.data.contiguous()  # torch.export saves only contiguous tensors reliably.
        try:
            program = torch.export.export(module, (images,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        except Exception as error:
            raise UserError(f"torch.export cannot trace this module: {str(error).splitlines()[0]}") from error
        directory.mkdir(parents=True, exist_ok=True)
        torch.export.save(program, directory / PROGRAM_FILE)

    def with_stored_code(self, directory: Path) -> Self:
        return self.wrap_module(TracedModule(torch.export.load(directory / PROGRAM_FILE).module()))


class TracedModule(nn.Module):
    """Keeps `traced` in the mode that it was traced in, because an exported module cannot change mode."""

    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.traced(images)
