"""The base class of every kind of network."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

import torch
from pydantic import SerializeAsAny
from torch import Tensor, nn

from shuffletruffle.models import kinds
from shuffletruffle.models.layers import MeanOverTokens, PerPatch
from shuffletruffle.params.base import Settings
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.params.registry import create_subclass_validator

Built = tuple[nn.Module, int]  # A module from normalized NCHW floats to [batch, features], and the feature count.


class Network(Settings):
    """The `network` settings of a model. Each module in `kinds/` defines a subclass with its own fields."""

    family: ClassVar[str] = "other"
    runs_stored_code: ClassVar[bool] = False  # Whether loading a saved model runs code from its directory.
    stores_weights: ClassVar[bool] = False  # Whether `store_code` saves the network's weights too.

    kind: str

    def build(self, size: int) -> Built:
        """Build the network for images of `size` pixels per side. Raise ValueError if the settings do not fit."""
        raise NotImplementedError

    def build_immune(self, size: int, patch_size: int) -> Built:
        """Build a variant for images of `size` that is invariant to permutations of `patch_size`-pixel patches.

        By default, it applies the network to each patch and averages the features.
        """
        network, width = self.build(patch_size)
        return nn.Sequential(PerPatch(patch_size, network), MeanOverTokens()), width

    def set_memory_format(self, network: nn.Module) -> None:
        """Convert `network` to channels-last, which is the faster format and that of the inputs."""
        network.to(memory_format=torch.channels_last)

    def start(self, network: nn.Module, head: nn.Module, images: Tensor) -> None:
        """Initialize any weights of `network` and `head` that depend on `images`, a normalized training sample."""

    def adapt_inputs(self, inputs: Inputs) -> Inputs:
        """Return `inputs`, with the normalization of the pretrained weights if there are any."""
        return inputs

    def without_pretrained_weights(self) -> Self:
        """Return settings that build the same layers without loading pretrained weights."""
        return self

    @property
    def loads_weights(self) -> bool:
        """Whether building it may load pretrained weights, which then become part of the cache key."""
        return False

    def list_source_files(self) -> list[Path]:
        """Return the Python files that building it may execute, other than its kind's module."""
        return []

    def store_code(self, directory: Path, size: int) -> None:
        """Save to `directory` any code from outside the library that it needs for images of `size`."""

    def with_stored_code(self, directory: Path) -> Self:
        """Return settings that build the network from the code that `store_code` saved to `directory`."""
        return self


AnyNetwork = Annotated[SerializeAsAny[Network], create_subclass_validator(kinds, "kind")]
