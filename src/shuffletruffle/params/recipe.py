"""The training hyperparameters of a model."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from shuffletruffle.params.base import Count, Fraction, NonNegative, NonNegativeInt, Positive, Probability, Settings

BatchSize = Annotated[int, Field(ge=2)]  # BatchNorm needs two images.
# Maps (group, name) to the setting in the same group that must be nonzero for it to have an effect.
DEPENDENT_SETTINGS = {
    ("augment", "magnitude"): "randaugment_ops",
    ("augment", "mixup_alpha"): "mix",
    ("augment", "shuffle_size"): "shuffle",
    ("curriculum", "small_scale"): "small",
    ("curriculum", "skip_after"): "skip_easy",
}


class Augmentation(Settings):
    """`crop_padding`, `cutout` and `shuffle_size` are in pixels. `mix` and `shuffle` are probabilities per image."""

    crop_padding: NonNegativeInt = 0
    reflect: bool = False
    flip: bool | Literal["alternate"] = False
    randaugment_ops: Annotated[int, Field(ge=0, le=100)] = 0
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    cutout: NonNegativeInt = 0
    mix: Probability = 0
    mixup_alpha: Positive = 0.2
    shuffle: Probability = 0
    shuffle_size: Count | None = None

    @property
    def changes_images(self) -> bool:
        return any([self.crop_padding, self.flip, self.randaugment_ops, self.cutout, self.mix, self.shuffle])


class Curriculum(Settings):
    """Settings that make epochs cheaper.

    The first fraction `small` of the epochs uses images scaled by `small_scale`. After the fraction `skip_after` of
    the epochs, the easiest fraction `skip_easy` of the images is skipped.
    """

    small: Fraction = 0
    small_scale: Annotated[float, Field(gt=0, le=1)] = 0.78
    skip_easy: Fraction = 0
    skip_after: Fraction = 0

    def get_reduced_size(self, size: int) -> int:
        """Return the image size in the `small` epochs, for a full `size`."""
        return max(round(self.small_scale * size), 1)


class Schedule(Settings):
    """Linear warmup from `start` times `lr` for the fraction `warmup` of the steps, then decay to the rate `end`."""

    decay: Literal["cosine", "linear"]
    warmup: Fraction
    start: Fraction
    end: NonNegative


class AdamSettings(Settings):
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999


class MuonSettings(Settings):
    momentum: Fraction = 0.9
    steps: Annotated[int, Field(gt=0, le=100)] = 5  # Newton-Schulz iterations.


class Recipe(Settings):
    epochs: Count
    batch_size: BatchSize
    lr: Positive
    weight_decay: NonNegative
    optimizer: Literal["adamw", "adam", "muon", "airbench"]
    adam: AdamSettings = AdamSettings()
    muon: MuonSettings = MuonSettings()
    label_smoothing: Fraction = 0
    schedule: Schedule | None = None
    augment: Augmentation = Augmentation()
    curriculum: Curriculum | None = None
    validate_every: Count = 1

    @model_serializer(mode="wrap")
    def exclude_inapplicable_settings(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit the settings that have no effect, so that they are neither logged nor part of a cache key."""
        values: dict[str, Any] = serialize(self)
        if self.optimizer in ("adamw", "adam"):
            values.pop("muon", None)
        if self.optimizer == "airbench":
            values.pop("adam", None)
        for (group, name), enabling_name in DEPENDENT_SETTINGS.items():
            if values.get(group) and not values[group][enabling_name]:
                del values[group][name]
        return values
