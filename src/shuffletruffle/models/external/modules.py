"""Wrapping a user's module or other callable, passed from Python or returned by `file.py:function`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from shuffletruffle.errors import UserError
from shuffletruffle.models.external.checkpoints import load_weights, read_checkpoint
from shuffletruffle.models.external.config import (
    ModelConfig,
    ModelOptions,
    parse_channel_values,
    parse_classes,
    parse_side,
    scale_resize,
)
from shuffletruffle.models.external.output_kind import create_probe_images
from shuffletruffle.models.external.timm_models import describe_timm_module
from shuffletruffle.models.external.transformers_models import wrap_transformers_model
from shuffletruffle.models.kinds.wrapped import Wrapped
from shuffletruffle.models.layers import use_eval_mode
from shuffletruffle.models.network import Network
from shuffletruffle.params.base import require

HEAD_NAMES = ("fc", "head", "heads", "classifier")
CONFIG_ATTRIBUTES = ("size", "resize", "mean", "std", "classes")


class CallableModule(nn.Module):
    """Calls `function` without registering it as a submodule, so that it is never copied, moved or modified."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.functions = (function,)  # In a tuple, a module is not registered as a child.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(*self.functions)

    def forward(self, images: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            raise UserError("only a torch module that can be deep-copied can be saved")
        (function,) = self.functions
        if isinstance(function, nn.Module):
            with use_eval_mode(function):
                output = function(images.to(next(function.parameters(), images).device).contiguous())
        else:
            output = function(images.cpu().contiguous())
        return convert_output(output, len(images)).to(images.device, torch.float32)


def convert_output(output: Any, batch_size: int) -> Tensor:
    """Return the floating-point scores in `output`: a tensor, an array, a list of one of those, or a dict."""
    is_singleton = isinstance(output, list | tuple) and len(output) == 1
    if is_singleton and getattr(output[0], "shape", ())[:1] == (batch_size,):
        (output,) = output  # An ONNX runtime returns a list of its outputs.
    if isinstance(output, dict):
        output = output["logits"]
    if not isinstance(output, Tensor):
        output = torch.tensor(np.asarray(output))
    require(output.is_floating_point(), f"it must return scores, not {output.dtype} values such as class indices")
    return output


def wrap_callable(model: Any, options: ModelOptions, data_classes: list[str]) -> tuple[Network, ModelConfig]:
    """Return the network and configuration of `model`, whose own weights, mode, memory format and device are kept.

    A CLIP-style model becomes a zero-shot classifier of `data_classes`, unless `options` has classes.
    """
    module = copy_module(model)
    if options.checkpoint:
        require(not isinstance(module, CallableModule), "`--checkpoint` needs a module that can be deep-copied")
        load_weights(module, read_checkpoint(options.checkpoint, options.checkpoint_key), options.checkpoint)
    if is_transformers_model(module):
        network, config = wrap_transformers_model(module, options, data_classes)
    else:
        network = Wrapped.wrap_module(module)
        config = describe_timm_module(model, options) if has_timm_config(model) else ModelConfig("none")
    if has_identity_head(model):
        config = replace(config, classes=[], outputs="embeddings")
    return network, apply_attributes(model, module, config, options)


def copy_module(model: Any) -> nn.Module:
    """Return an fp32 CPU copy of `model` in eval mode, or a `CallableModule` if it cannot be copied."""
    if isinstance(model, nn.Module):
        with suppress(Exception):  # `deepcopy` fails on a lock, a runtime session or a non-leaf tensor.
            return deepcopy(model).cpu().float().eval()
    return CallableModule(model)


def is_transformers_model(module: nn.Module) -> bool:
    transformers = sys.modules.get("transformers")  # It is optional, and already imported if `module` is from it.
    return transformers is not None and isinstance(module, transformers.PreTrainedModel)


def has_timm_config(model: Any) -> bool:
    return isinstance(getattr(model, "pretrained_cfg", None), dict) and "input_size" in model.pretrained_cfg


def has_identity_head(model: Any) -> bool:
    """Whether `model` was made a feature extractor by an assignment such as `model.fc = nn.Identity()`."""
    return (
        isinstance(model, nn.Module)
        and any(isinstance(getattr(model, name, None), nn.Identity) for name in HEAD_NAMES)
        and isinstance(list(model.children())[-1], nn.Identity)
    )


def apply_attributes(model: Any, module: nn.Module, config: ModelConfig, options: ModelOptions) -> ModelConfig:
    """Return `config`, overridden by the `CONFIG_ATTRIBUTES` of `model`. `module` is the copy that may be run."""
    attributes = read_config_attributes(model)
    if "classes" in attributes and not isinstance(attributes["classes"], int):
        config = replace(config, classes=parse_classes(attributes["classes"]))
    sides: dict[str, Any] = {name: attributes[name] for name in ("size", "resize") if name in attributes}
    if sides:
        config = replace(config, origin="its attributes", framing=override_sides(config.framing, sides))
    if "mean" not in attributes or "std" not in attributes or (options.mean is not None and options.std is not None):
        return config
    size = options.size or config.framing.get("size")
    if size and has_own_normalization(module, parse_side(size, "size")):
        mean = parse_channel_values(attributes["mean"], "mean")
        require(max(mean) <= 1, f"it normalizes its inputs with a `mean` above 1, {mean}. Pass `--mean` and `--std`")
        return replace(config, origin="its attributes; it normalizes its inputs itself", mean=0, std=1)
    return replace(config, origin="its attributes", mean=attributes["mean"], std=attributes["std"])


def read_config_attributes(model: Any) -> dict[str, Any]:
    values = {name: getattr(model, name, None) for name in CONFIG_ATTRIBUTES}
    attributes = {name: value for name, value in values.items() if value is not None and not callable(value)}
    id2label = getattr(getattr(model, "config", None), "id2label", None)
    # A transformers model has `base_model_prefix`, and `wrap_transformers_model` reads its labels.
    if id2label and not hasattr(model, "base_model_prefix"):
        attributes.setdefault("classes", id2label)
    return attributes


def override_sides(framing: dict[str, Any], sides: dict[str, Any]) -> dict[str, Any]:
    """Return `framing` with the `size` or `resize` in `sides`. A new `size` alone scales `resize` with it."""
    if "size" in framing and "size" in sides:
        resize = scale_resize(framing["resize"], framing["size"], parse_side(sides["size"], "size"))
        framing = framing | {"resize": resize}
    return framing | sides


@torch.no_grad()
def has_own_normalization(module: nn.Module, size: int) -> bool:
    """Whether `module` normalizes its inputs of `size` pixels itself, so that preprocessing must not do so too."""
    owner: Any = module.functions[0] if isinstance(module, CallableModule) else module
    if isinstance(owner, nn.Module) and any(map(is_normalize_layer, owner.modules())):
        return True
    # If changing `mean` changes the output, the forward pass reads it.
    images = create_probe_images(size)
    mean = owner.mean
    try:
        with torch.random.fork_rng(devices=[]):
            original_output = module(images)
        owner.mean = [value + 1 for value in mean] if isinstance(mean, list | tuple) else mean + 1
        return not torch.allclose(module(images), original_output, equal_nan=True)
    except Exception:  # `build_classifier` reports a failing forward pass.
        return False
    finally:
        with suppress(AttributeError):  # A read-only property.
            owner.mean = mean


def is_normalize_layer(layer: nn.Module) -> bool:
    """Whether `layer` is torchvision's or kornia's `Normalize`, as opposed to an L2 normalization of that name."""
    return type(layer).__name__ == "Normalize" and hasattr(layer, "mean") and hasattr(layer, "std")
