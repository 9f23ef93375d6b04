"""The resolved settings of one training: every `auto` has been replaced by a value."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator

from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.network import AnyNetwork
from shuffletruffle.params.base import Count, Seed, Settings, require
from shuffletruffle.params.data import PatchSizes
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.params.recipe import Recipe
from shuffletruffle.params.solver import SolverRecipe


class ModelSettings(Recipe):
    """An entry of `models` in params.yaml: an architecture and its training hyperparameters."""

    variant: Annotated[str, Field(pattern=r"^(plain|d|n|p[1-9]\d*)$")]
    network: AnyNetwork
    solver: SolverRecipe | None = None
    mirror: bool = False

    @model_validator(mode="after")
    def check_optimizer(self) -> Self:
        require(
            self.optimizer != "airbench" or self.network.kind == "airbench",
            f"`optimizer: airbench` needs a network of kind airbench, not {self.network.kind}. "
            "Choose `muon`, with an `lr` near 0.006",
        )
        return self


class TrainingConfig(Settings):
    """One model's settings, with the top-level params that its training reads."""

    model: ModelSettings
    patch_sizes: PatchSizes
    seed: Seed
    gap_seed: Seed  # Of the permutations for the `val_gap_*` metrics.
    gap_images: Count  # The number of validation images for those metrics.

    @property
    def patch_size(self) -> int | None:
        """The patch size at which the model is permutation-invariant, or None for the `plain` variant."""
        variant = self.model.variant
        named_sizes = {"plain": None, "d": self.patch_sizes.d, "n": self.patch_sizes.n}
        return named_sizes[variant] if variant in named_sizes else int(variant.removeprefix("p"))

    def create_blueprint(self, inputs: Inputs) -> Blueprint:
        """Return the model's architecture for the image size, normalization and classes in `inputs`."""
        model = self.model
        return Blueprint(
            inputs=model.network.adapt_inputs(inputs),
            network=model.network,
            patch_size=self.patch_size,
            solver=model.solver.settings if model.solver else None,
            mirror=model.mirror,
        )

    def build(self, inputs: Inputs) -> Classifier:
        """Seed torch, and return the untrained model for `inputs`."""
        torch.manual_seed(self.seed)
        return Classifier(self.create_blueprint(inputs))

    def to_params(self) -> dict[str, Any]:
        """Return the settings under their params.yaml keys, with the model's at the top level."""
        return self.model.model_dump() | self.model_dump(exclude={"model"}) | {"patch_sizes": self.patch_sizes.sizes}

    def get_classifier_config(self) -> "TrainingConfig":
        """Return a copy without the settings that do not affect the classifier's weights.

        A network behind a jigsaw solver trains as the `plain` variant does, and `mirror` applies only at inference.
        """
        changes: dict[str, Any] = {"mirror": False}
        if self.model.solver:
            changes |= {"variant": "plain", "solver": None}
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})
