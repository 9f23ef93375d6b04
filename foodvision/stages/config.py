"""The schema of foodvision/params.yaml."""

from typing import Any, Literal, Self

import torch
from pydantic import model_validator

from shuffletruffle.foodvision.preprocessing import IMAGE_SIZE
from shuffletruffle.migrations.params import reject_release_0_1_0
from shuffletruffle.models.kinds.vit import ViT
from shuffletruffle.params.base import Count, Counts, Fraction, Seed, Settings, prefix_errors, require
from shuffletruffle.params.inheritance import check_row, resolve_auto
from shuffletruffle.params.recipe import Recipe


class Holdout(Settings):
    """The split of a directory that has no test set. `test_share` is the fraction of images for testing."""

    test_share: Fraction
    seed: Seed


class Scratch(Settings):
    """The ViT that is trained from scratch. `size` selects `small` or `full` for the `auto` values of `network`."""

    size: Literal["small", "full"]
    small: dict[str, Any]
    full: dict[str, Any]
    network: dict[str, Any]
    recipe: Recipe

    @property
    def sized_network(self) -> ViT:
        """`network`, with its `auto` values resolved."""
        return ViT.model_validate(resolve_auto(self.network, getattr(self, self.size), f"scratch.{self.size}"))


class FoodVisionConfig(Settings):
    seed: Seed
    shuffle_seed: Seed
    holdout: Holdout
    scratch: Scratch
    weights: Literal["timm", "torchvision"]
    head: Recipe
    patch_sizes: Counts
    attention_images: Count
    solver_steps: Count

    check_release = model_validator(mode="before")(reject_release_0_1_0)

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        scratch = self.scratch
        with prefix_errors(f"scratch.{scratch.size}"):
            check_row(scratch.network, getattr(scratch, scratch.size))
        with prefix_errors("scratch.network"), torch.device("meta"):
            require(scratch.network.get("kind") == "vit", f"`kind` must be vit, not {scratch.network.get('kind')!r}")
            scratch.sized_network.build(IMAGE_SIZE)
        augment = scratch.recipe.augment
        require(augment.shuffle_size or not augment.shuffle, "scratch.recipe.augment: `shuffle` needs a `shuffle_size`")
        for recipe in (scratch.recipe, self.head):
            is_supported = recipe.optimizer != "airbench" and not recipe.curriculum and recipe.validate_every == 1
            require(
                is_supported, "`optimizer: airbench`, `curriculum` and `validate_every` are only for the root pipeline"
            )
        for patch_size in self.patch_sizes:
            is_valid = IMAGE_SIZE % patch_size == 0 and patch_size < IMAGE_SIZE
            require(is_valid, f"patch_sizes: each must divide {IMAGE_SIZE} and be below it, but one is {patch_size}")
        require(not self.head.augment.changes_images, "head.augment: the head trains on cached features, not on images")
        return self
