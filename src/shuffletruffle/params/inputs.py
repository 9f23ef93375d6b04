"""A model's preprocessing and classes, which are saved with its weights."""

from typing import Literal, Self

from pydantic import Field, model_validator

from shuffletruffle.params.base import Count, Settings, require

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class Levels(Settings):
    """The values that become black and white in images of more than 8 bits."""

    black: float
    white: float

    @model_validator(mode="after")
    def check_order(self) -> Self:
        require(self.black < self.white, f"`black` ({self.black:g}) must be less than `white` ({self.white:g})")
        return self


class Framing(Settings):
    """How an image is decoded, resized to a shorter side of `resize`, and center-cropped to `size` pixels."""

    size: Count
    resize: Count
    interpolation: Interpolation = "bicubic"
    squash: bool = False  # Resize both sides to `resize`, ignoring the aspect ratio.
    colour_profile: bool = True  # Whether an embedded ICC profile is applied.
    levels: Levels | None = None  # If None, each high-bit-depth image is scaled by its own range.
    # The library whose resize and crop are reproduced. The two round differently.
    library: Literal["torchvision", "transformers"] = Field(
        default="torchvision", exclude_if=lambda library: library == "torchvision"
    )


class Inputs(Settings):
    """A model's `framing`, its per-channel `mean` and `std` for values in [0, 1], and its `classes` by index."""

    framing: Framing
    mean: list[float]
    std: list[float]
    classes: list[str]
