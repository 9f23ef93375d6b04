"""Loading torchvision's classifiers by name."""

__lazy_modules__ = ["torchvision"]

from functools import partial
from typing import Any

import torchvision

from shuffletruffle.errors import UserError
from shuffletruffle.models.external.checkpoints import build_from_checkpoint
from shuffletruffle.models.external.config import ModelConfig, ModelOptions
from shuffletruffle.models.kinds.wrapped import Wrapped
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import require, require_known, suggest_matches

# Whether these rescale their inputs depends on how they were built, which a state dict does not record.
AMBIGUOUS_ARCHITECTURES = ("googlenet", "inception_v3")


def load_torchvision_model(name: str, options: ModelOptions) -> tuple[Network, ModelConfig]:
    """Return the network and configuration of `name`, such as `resnet50` or `resnet50.IMAGENET1K_V1`.

    A checkpoint in `options` replaces the published weights, but not their preprocessing.
    """
    architecture = name.partition(".")[0]
    weights = resolve_weights(name)
    transform = weights.transforms()
    if options.checkpoint:
        if architecture in AMBIGUOUS_ARCHITECTURES:
            raise UserError(f"a checkpoint does not record {architecture}'s `transform_input`. Use file.py:function")
        args = {"image_size": options.size or transform.crop_size[0]} if architecture.startswith("vit_") else {}
        create_module = partial(torchvision.models.get_model, architecture, **args)
        module, has_new_head = build_from_checkpoint(create_module, options.checkpoint, options.checkpoint_key)
    else:
        has_new_head = False
        try:
            module = torchvision.models.get_model(architecture, weights=weights)
        except OSError as error:
            raise UserError(f"cannot download {weights.url}, which is not cached yet: {error}") from error
    framing = {
        "size": transform.crop_size[0],
        "resize": transform.resize_size[0],
        "interpolation": transform.interpolation.value,
    }
    classes = [] if has_new_head else weights.meta["categories"]
    config = ModelConfig(f"torchvision's {weights}", framing, transform.mean, transform.std, classes, "logits")
    return Wrapped.wrap_module(module), config


def resolve_weights(name: str) -> Any:
    """Return the `WeightsEnum` member for `name`: the architecture's default, unless one follows a dot."""
    architecture, _, weights_name = name.partition(".")
    architectures = torchvision.models.list_models(torchvision.models)
    require(
        architecture in architectures, f"torchvision has no classifier {name!r}{suggest_matches(name, architectures)}"
    )
    weights_enum: Any = torchvision.models.get_model_weights(architecture)
    weights_name = weights_name.upper() or "DEFAULT"
    require_known("weights", weights_name, weights_enum.__members__)
    return weights_enum[weights_name]
