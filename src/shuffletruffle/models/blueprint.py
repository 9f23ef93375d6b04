"""A model's architecture and preprocessing, which are saved with its weights."""

from typing import Self

from pydantic import Field

from shuffletruffle.models.layers import OutputKind
from shuffletruffle.models.network import AnyNetwork
from shuffletruffle.params.base import Count, Settings
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.params.solver import BeamSettings, SolverSettings


class Blueprint(Settings):
    inputs: Inputs
    network: AnyNetwork
    patch_size: Count | None = None  # Set for a permutation-invariant model.
    solver: SolverSettings | BeamSettings | None = None
    mirror: bool = False  # Whether inference averages the features of each image and its horizontal flip.
    own_head: bool = False  # Whether the network has its own head, or needs none.
    # What a network with `own_head` returns.
    outputs: OutputKind = Field(default="logits", exclude_if=lambda kind: kind == "logits")

    def without_pretrained_weights(self) -> Self:
        """Return a copy that builds the same layers without loading pretrained weights."""
        return self.model_copy(update={"network": self.network.without_pretrained_weights()})
