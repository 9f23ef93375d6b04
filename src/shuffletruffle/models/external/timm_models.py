"""Loading timm models by name, from the Hub or from a directory, and reading their `pretrained_cfg`."""

__lazy_modules__ = ["timm"]

import math
from functools import partial
from typing import Any

import timm
from torch import nn

from shuffletruffle.models.external.checkpoints import build_from_checkpoint
from shuffletruffle.models.external.config import ModelConfig, ModelOptions, parse_classes, parse_side
from shuffletruffle.models.external.imagenet import list_imagenet_classes
from shuffletruffle.models.kinds.timm import Timm, create_timm, get_pretrained_config, skip_download
from shuffletruffle.models.kinds.wrapped import Wrapped
from shuffletruffle.models.layers import OutputKind
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import require

MAX_PROJECTION_WIDTH = 2048  # A published head without class names is an embedding up to this width.


def load_timm_model(name: str, options: ModelOptions) -> tuple[Network, ModelConfig]:
    """Return the network and configuration of the timm model `name`, with the checkpoint and size in `options`."""
    if ":" in name:  # `hf-hub:` or `local-dir:`.
        create_module = partial(create_from_repository, name, options)
    else:
        config = get_pretrained_config(name)
        if not options.checkpoint:  # Unlike `Wrapped`, the kind `Timm` can be saved without tracing.
            network = Timm(kind="timm", name=name, pretrained=True, args={"num_classes": config["num_classes"]})
            return network, convert_timm_config(config, config["num_classes"], options, is_published=True)
        size = parse_side(options.size or config["input_size"][1:], "size")
        create_module = partial(create_from_registry, name, size)
    if options.checkpoint:
        with skip_download():
            module, _ = build_from_checkpoint(create_module, options.checkpoint, options.checkpoint_key)
    else:
        module = create_module()
    return Wrapped.wrap_module(module), describe_timm_module(module, options)


def create_from_registry(name: str, size: int, **args: Any) -> nn.Module:
    return create_timm(name, pretrained=True, size=size, args=args)


def create_from_repository(name: str, options: ModelOptions, **args: Any) -> nn.Module:
    try:
        module = timm.create_model(name, pretrained=True, **args)
        if options.size and module.pretrained_cfg["fixed_input_size"]:  # type: ignore[index]
            module = timm.create_model(name, pretrained=True, img_size=parse_side(options.size, "size"), **args)
    except Exception as error:  # The Hub raises many exception types for a failed download.
        raise ValueError(f"timm cannot load {name}: {error}") from error
    return module


def describe_timm_module(module: Any, options: ModelOptions) -> ModelConfig:
    """Return the configuration in the `pretrained_cfg` of `module`, at the size in `options`.

    The head is read from `module`, because `pretrained_cfg` describes the published head even if that was replaced.
    """
    config = {"num_classes": None} | module.pretrained_cfg
    class_count = count_head_outputs(module)
    name = f"{config.get('architecture')}.{config.get('tag')}"
    is_published = (
        name in timm.list_pretrained() and get_pretrained_config(name)["num_classes"] == config["num_classes"]
    )
    return convert_timm_config(config, class_count, options, is_published=is_published)


def count_head_outputs(module: Any) -> int | None:
    """Return the number of classes that the timm `module` declares: 0 without a head, and None if that is unknown."""
    try:
        head = module.get_classifier() if hasattr(module, "get_classifier") else None
    except AttributeError:  # It looks for a nested layer, such as ConvNeXt's `head.fc`, in a head that was replaced.
        return None
    return 0 if isinstance(head, nn.Identity) else getattr(module, "num_classes", None)


def convert_timm_config(
    config: dict[str, Any], class_count: int | None, options: ModelOptions, *, is_published: bool
) -> ModelConfig:
    """Convert timm's `config` for a head of `class_count` outputs. `is_published` means that timm's registry has it."""
    size = parse_side(options.size or config["input_size"][-2:], "size")
    crop_mode = config.get("crop_mode", "center")
    is_supported = crop_mode in ("center", "squash") or options.resize
    require(is_supported, f"timm's crop mode {crop_mode!r} is not supported. `--resize` sets a center crop instead")
    framing = {
        "size": size,
        "resize": math.floor(size / config.get("crop_pct", 1)),
        "interpolation": config.get("interpolation", "bilinear"),
        "squash": crop_mode == "squash",
    }
    classes, output_kind = infer_outputs(config, class_count, is_published)
    return ModelConfig("timm's config", framing, config.get("mean"), config.get("std"), classes, output_kind)


def infer_outputs(
    config: dict[str, Any], class_count: int | None, is_published: bool
) -> tuple[list[str], OutputKind | None]:
    """Return the class names and the output kind. They are empty and None if `config` does not determine them."""
    classes = parse_classes(config.get("label_names") or [])
    if len(classes) != class_count:
        classes = []
    has_published_head = is_published and class_count == config["num_classes"] and not classes
    if has_published_head:
        classes = list_imagenet_classes(class_count or 0)
    # The "classes" of timm's CLIP-style models are the dimensions of an embedding.
    is_projection = has_published_head and not classes and (class_count or 0) <= MAX_PROJECTION_WIDTH
    if class_count == 0 or is_projection:
        return classes, "embeddings"
    return classes, "logits" if classes else None
