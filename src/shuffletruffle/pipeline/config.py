"""The schema of the root params.yaml: its models and profiles, and the validation across them."""

import re
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, Field, model_validator

from shuffletruffle.analysis.perturbations import Perturbation, expand_tests
from shuffletruffle.analysis.protocol import MAX_REPEATS
from shuffletruffle.data.source import AnySource
from shuffletruffle.migrations.params import reject_release_0_1_0
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.base import Count, Seed, Settings, prefix_errors, require, require_known
from shuffletruffle.params.data import Folder, PatchSizes, Split
from shuffletruffle.params.inheritance import ModelLayers, check_row, collect_layers, list_row_names, resolve_auto
from shuffletruffle.pipeline.network_inputs import create_placeholder_inputs
from shuffletruffle.training.config import ModelSettings, TrainingConfig

MAX_PARAMETERS = 2 * 10**9  # Their values, gradients and Adam moments take 32 GB in fp32.


def validate_name(name: str) -> str:
    """Return `name` if it is safe to use in paths and shell commands."""
    is_safe = re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name)
    require(is_safe, f"the name {name!r} must be a letter followed by up to 63 letters, digits, '_' or '-'")
    return name


Name = Annotated[str, AfterValidator(validate_name)]
Lineup = Annotated[list[Name], Field(min_length=1)]


class Profile(Settings):
    """An entry of `profiles`: a data source, its split and patch sizes, and the values of models' `auto` settings."""

    extends: Name | None = None  # The profile whose `defaults` and `models` supply the values that this one omits.
    sized_as: Name | None = None  # The profile whose entries of `models` are used where this one has none.
    data: AnySource
    split: Split
    patch_sizes: PatchSizes
    tests: list[str] = []
    defaults: dict[str, Any] = {}
    models: dict[Name, dict[str, Any]] = {}

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        require(not (self.extends and self.sized_as), "a profile takes `extends` or `sized_as`, not both")
        with prefix_errors("patch_sizes"):
            self.patch_sizes.check_divisibility(self.data.image_size)
        if self.data.pool_size:
            with prefix_errors("split"):
                self.split.get_sizes(self.data.pool_size)
        return self


class PipelineConfig(Settings):
    """The parsed params.yaml. docs/params.md describes its keys."""

    profile: Name
    lineup: Lineup
    lineups: dict[Name, Lineup] = {}
    seed: Seed
    shuffle_seed: Seed
    gap_seed: Seed
    gap_images: Count
    pca_images: Count
    tests: list[str] | Literal["auto"]
    repeats: Annotated[int, Field(gt=0, le=MAX_REPEATS)] = 1
    save_logits: bool = False
    save_embeddings: bool = False
    folder: Folder
    profiles: dict[Name, Profile]
    models: dict[Name, dict[str, Any]]

    check_release = model_validator(mode="before")(reject_release_0_1_0)

    @property
    def current_profile(self) -> Profile:
        return self.profiles[self.profile]

    @property
    def extra_tests(self) -> list[str]:
        """The perturbations to evaluate in addition to the two patch shuffles."""
        return expand_tests(self.current_profile.tests if self.tests == "auto" else self.tests)

    @property
    def protocol_settings(self) -> dict[str, Any]:
        """The arguments of `Protocol.parse` for the evaluation: the two patch shuffles, and then `extra_tests`."""
        shuffles = [f"p{size}" for size in self.current_profile.patch_sizes.sizes]
        return {
            "tests": expand_tests([*shuffles, *self.extra_tests]),
            "seed": self.shuffle_seed,
            "repeats": self.repeats,
        }

    def get_layers(self, name: str) -> ModelLayers:
        """Return the layers of settings that the model `name` inherits under the current profile."""
        return collect_layers(name, self.models, self.profile, self.profiles)

    def describe_overrides(self, name: str) -> list[str]:
        """Describe each value of the current profile that the model `name` overrides with its own."""
        return [
            f"{override.key}={override.value} overrides {unused.key}={unused.value}, since it is not auto"
            for override, unused in self.get_layers(name).list_overrides()
        ]

    def get_training_config(self, name: str) -> TrainingConfig:
        """Return the resolved settings of the model `name` under the current profile."""
        layers = self.get_layers(name)
        model = ModelSettings.model_validate(
            resolve_auto(layers.settings, layers.row, f"profiles.{self.profile}.models.{name}")
        )
        if model.augment.shuffle and not model.augment.shuffle_size:
            augment = model.augment.model_copy(update={"shuffle_size": self.current_profile.patch_sizes.n})
            model = model.model_copy(update={"augment": augment})
        shared_settings = {key: getattr(self, key) for key in ("seed", "gap_seed", "gap_images")}
        return TrainingConfig(model=model, patch_sizes=self.current_profile.patch_sizes, **shared_settings)

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        require_known("profile", self.profile, self.profiles)
        for key in ("extends", "sized_as"):
            with prefix_errors(f"profiles.{self.profile}.{key}"):
                require_known("profile", getattr(self.current_profile, key) or self.profile, self.profiles)
        self.check_lineup("lineup", self.lineup)
        for name, lineup in self.lineups.items():
            self.check_lineup(f"lineups.{name}", lineup)
        with prefix_errors("tests"):
            for test in self.extra_tests:
                Perturbation.parse(test).validate_size(self.current_profile.data.image_size)
        with prefix_errors(f"profiles.{self.profile}.defaults"):
            known_settings = {name for model in self.models.values() for name in list_row_names(model)}
            for name in self.current_profile.defaults:
                require_known("setting", name, sorted(known_settings))
        for name in self.lineup:
            self.check_model(name)
        return self

    def check_lineup(self, key: str, lineup: list[str]) -> None:
        with prefix_errors(key):
            require(len({name.lower() for name in lineup}) == len(lineup), f"a model is listed twice in {lineup}")
            for name in lineup:
                require_known("model", name, self.models)

    def check_model(self, name: str) -> None:
        with prefix_errors(f"models.{name}"):
            settings = self.get_layers(name).settings
        with prefix_errors(f"profiles.{self.profile}.models.{name}"):
            check_row(settings, self.current_profile.models.get(name, {}))
        with prefix_errors(f"models.{name}"):
            validate_training_config(self.get_training_config(name), self.current_profile)


def build_meta_model(config: TrainingConfig, profile: Profile) -> Classifier:
    """Build the model of `config` for `profile` on the meta device, so that nothing is allocated or downloaded."""
    inputs = create_placeholder_inputs(profile.data.image_size)
    with torch.device("meta"):
        return Classifier(config.create_blueprint(inputs).without_pretrained_weights())


def validate_training_config(config: TrainingConfig, profile: Profile) -> None:
    """Raise `ValueError` unless the model of `config` can be built, and trained on the images of `profile`."""
    image_size = profile.data.image_size
    settings = config.model
    for key in ("crop_padding", "cutout"):
        value = getattr(settings.augment, key)
        require(value < image_size, f"`{key}` must be below the image size, {image_size}, but is {value}")
    for key, patch_size in {"variant": config.patch_size, "shuffle_size": settings.augment.shuffle_size}.items():
        is_valid = not patch_size or (patch_size < image_size and image_size % patch_size == 0)
        require(is_valid, f"`{key}` must divide the image size, {image_size}, and be below it, but is {patch_size}")
    require(config.patch_size or not settings.solver, "a plain variant takes no `solver`")
    with prefix_errors("network"):
        model = build_meta_model(config, profile)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    require(
        parameter_count <= MAX_PARAMETERS,
        f"the model would have {parameter_count:,} parameters, and the limit is {MAX_PARAMETERS:,}",
    )
    if settings.curriculum and settings.curriculum.small:
        reduced_size = settings.curriculum.get_reduced_size(image_size)
        try:
            model.run_dummy_forward(1, reduced_size)
        except (RuntimeError, AssertionError) as error:
            message = f"`curriculum.small` needs a network that takes images of {reduced_size} pixels too"
            raise ValueError(message) from error
