"""Merging an external model's own configuration with the user's options, and building its `Classifier`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from shuffletruffle.errors import UserError
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.external.imagenet import list_imagenet_classes
from shuffletruffle.models.external.output_kind import compute_probe_outputs, detect_output_kind, is_in_unit_interval
from shuffletruffle.models.layers import OutputKind
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import require, require_known
from shuffletruffle.params.inputs import Framing, Inputs, Interpolation

MAX_SIZE = 4096


class UnknownPreprocessingError(UserError):
    """Neither the model nor the user specifies `size`, `mean` or `std`."""


@dataclass(frozen=True)
class ModelOptions:
    """The user's settings. Each takes precedence over the model's own."""

    size: Any = None
    resize: Any = None
    interpolation: str | None = None
    mean: Any = None
    std: Any = None
    classes: Any = None
    outputs: str | None = None
    checkpoint: Path | None = None
    checkpoint_key: str | None = None
    prompt: str | None = None

    def list_set_options(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [option.name for option in fields(self) if getattr(self, option.name) is not None]


@dataclass(frozen=True)
class ModelConfig:
    """A model's own settings. `origin` describes their source, for the audit's provenance."""

    origin: str
    framing: dict[str, Any] = field(default_factory=dict)  # The known fields of `Framing`.
    mean: Any = None
    std: Any = None
    classes: list[str] = field(default_factory=list)
    outputs: OutputKind | None = None
    prompts: list[str] = field(default_factory=list)  # For a zero-shot classifier.


def build_classifier(name: str, network: Network, config: ModelConfig, options: ModelOptions) -> Classifier:
    """Return `network` as an eval-mode `Classifier`, configured by `options` and `config`. Errors call it `name`."""
    try:
        inputs = resolve_inputs(name, config, options)
        model = Classifier(Blueprint(inputs=inputs, network=network, own_head=True, outputs="embeddings")).eval()
        configure_outputs(model, config, options)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from error
    return model


def configure_outputs(model: Classifier, config: ModelConfig, options: ModelOptions) -> None:
    """Set the output kind and the class names of `model`: from `options`, else from `config`, else by detection."""
    if options.outputs:
        require_known("`--outputs`", options.outputs, get_args(OutputKind))
    class_count = len(config.classes)
    if class_count not in (0, model.width) and config.classes == list_imagenet_classes(class_count):
        config = replace(config, classes=[], outputs=None)  # The published ImageNet head has been replaced.
    output_kind: Any = options.outputs or config.outputs or detect_output_kind(model)
    if options.outputs == "probabilities":
        require(is_in_unit_interval(compute_probe_outputs(model)), "its outputs are not probabilities from 0 to 1")

    if options.classes is not None:
        classes = parse_classes(options.classes)
    elif output_kind == "embeddings":
        classes = []
    elif len(config.classes) == 1:  # A single output scores the positive class of a binary classifier.
        classes = [f"not {config.classes[0]}", config.classes[0]]
    else:
        classes = config.classes
    model.set_outputs(output_kind, classes)


def resolve_inputs(name: str, config: ModelConfig, options: ModelOptions) -> Inputs:
    """Return the validated preprocessing of the model `name`, with `options` taking precedence over `config`."""
    size = config.framing.get("size") if options.size is None else options.size
    mean = config.mean if options.mean is None else options.mean
    std = config.std if options.std is None else options.std
    required_values = {"size": size, "mean": mean, "std": std}
    missing_options = [f"`--{key}`" for key, value in required_values.items() if value is None]
    if missing_options:
        raise UnknownPreprocessingError(
            f"{name} states no preprocessing. Pass {' and '.join(missing_options)}, or the Python arguments of the "
            "same names. A model that takes floats from 0 to 1 has `--mean 0,0,0 --std 1,1,1`"
        )
    mean = parse_channel_values(mean, "mean")
    std = parse_channel_values(std, "std")
    require(min(std) > 0, f"`std` must be positive, not {std}")
    require(max(mean) <= 1, f"`mean` and `std` are for pixels from 0 to 1, so divide {mean} and {std} by 255")
    return Inputs(framing=resolve_framing(config.framing, size, options), mean=mean, std=std, classes=[])


def resolve_framing(model_framing: dict[str, Any], size: Any, options: ModelOptions) -> Framing:
    """Return the resize and crop for `size`, with `options` taking precedence over `model_framing`."""
    size = parse_side(size, "size")
    if options.resize is not None:
        resize = parse_side(options.resize, "resize")
    else:
        resize = parse_side(model_framing.get("resize", size), "resize")
        if "resize" in model_framing and "size" in model_framing:
            resize = scale_resize(resize, parse_side(model_framing["size"], "size"), size)
    interpolation = options.interpolation or model_framing.get("interpolation", "bilinear")
    require_known("`--interpolation`", interpolation, get_args(Interpolation))
    defaults = {"colour_profile": False}  # timm, torchvision and transformers all ignore ICC profiles.
    overrides = {"size": size, "resize": resize, "interpolation": interpolation}
    return Framing.model_validate(defaults | model_framing | overrides)


def scale_resize(resize: int, old_size: int, new_size: int) -> int:
    """Return the value of `resize` that keeps the crop fraction when the crop changes from `old_size` to `new_size`."""
    return resize * new_size // old_size


def parse_side(value: Any, name: str) -> int:
    """Return the side length in `value`, which is an integer or two equal ones. Errors call it `name`."""
    sides = np.asarray(value).ravel()
    is_square = sides.dtype.kind in "iu" and len(sides) in (1, 2) and len(set(sides)) == 1
    require(is_square, f"`{name}` must be one integer, since only square images are supported, not {value}")
    require(2 <= sides[0] <= MAX_SIZE, f"`{name}` must be from 2 to {MAX_SIZE}, not {value}")
    return int(sides[0])


def parse_channel_values(values: Any, name: str) -> list[float]:
    """Return three floats from `values`, which holds one number or three in any shape. Errors call it `name`."""
    numbers = torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    is_valid = len(numbers) in (1, 3) and all(map(math.isfinite, numbers))
    require(is_valid, f"`{name}` needs three numbers, one for each channel, not {numbers}")
    return numbers * 3 if len(numbers) == 1 else numbers


def parse_classes(classes: Any) -> list[str]:
    """Return the class names in index order. `classes` is a sequence, or maps index to name or name to index."""
    require(
        not isinstance(classes, str | set | int),
        f"`classes` must list the names in the outputs' order, not {classes!r}",
    )
    if not isinstance(classes, Mapping):
        return list(map(str, classes.tolist() if hasattr(classes, "tolist") else classes))
    if all(isinstance(value, int) for value in classes.values()):
        names = {str(index): str(name) for name, index in classes.items()}
    else:
        names = {str(index): str(name) for index, name in classes.items()}
    indices = list(map(str, range(len(classes))))
    require(names.keys() == set(indices), f"the dictionary of classes must have the indices 0 to {len(classes) - 1}")
    return [names[index] for index in indices]
