"""Any backbone from timm."""

__lazy_modules__ = ["timm"]  # Importing it takes seconds.

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self
from unittest.mock import patch

import timm
from pydantic import PrivateAttr
from torch import nn

from shuffletruffle.errors import UserError
from shuffletruffle.models.external_network import ExternalNetwork
from shuffletruffle.params.base import Count, suggest_matches
from shuffletruffle.params.inputs import Inputs


class Timm(ExternalNetwork):
    """The timm model `name`, without its head. With `size`, its input images are resized to that size."""

    family = "timm"

    name: str
    pretrained: bool = False
    size: Count | None = None
    args: dict[str, Any] = {}
    _skips_download: bool = PrivateAttr(False)

    @property
    def loads_weights(self) -> bool:
        return self.pretrained

    def create_module(self, size: int) -> nn.Module:
        with skip_download() if self._skips_download else nullcontext():
            module = create_timm(self.name, self.pretrained, self.size or size, {"num_classes": 0} | self.args)
        return nn.Sequential(nn.Upsample(self.size, mode="bilinear"), module) if self.size else module

    def adapt_inputs(self, inputs: Inputs) -> Inputs:
        if not self.pretrained:
            return inputs
        config = get_pretrained_config(self.name)
        return inputs.model_copy(update={"mean": list(config["mean"]), "std": list(config["std"])})

    def without_pretrained_weights(self) -> Self:
        network = self.model_copy()
        network._skips_download = True
        return network


def skip_download() -> AbstractContextManager[object]:
    """Return a context in which timm loads no weights.

    Unlike `pretrained=False`, it keeps what timm configures by that flag, such as the BatchNorm epsilon of fbnetc_100.
    """
    return patch("timm.models._builder.load_pretrained")


def resolve_deprecated_name(name: str) -> str:
    return timm.models.get_deprecated_models().get(name) or name


def get_pretrained_config(name: str) -> dict[str, Any]:
    """Return timm's pretrained config for the model `name`. Raise ValueError if there is no such model."""
    name = resolve_deprecated_name(name)
    is_known = timm.is_model(name) and (name in timm.list_pretrained() or "." not in name)
    if not is_known:
        raise ValueError(f"timm has no model {name!r}{suggest_matches(name, timm.list_pretrained())}")
    config = timm.get_pretrained_cfg(name)
    assert config
    return config.to_dict()


def create_timm(name: str, pretrained: bool, size: int, args: dict[str, Any]) -> nn.Module:
    """Create the timm model `name` for images of `size`, passing `pretrained` and `args` to `timm.create_model`."""
    config = get_pretrained_config(name)
    options = args
    if config["fixed_input_size"] and size != config["input_size"][-1]:
        options = {"img_size": size} | args  # A transformer's position embeddings depend on the size.
    # A `checkpoint_path` in `args` is never opened.
    overrides: dict[str, Any] = {"pretrained": pretrained, "checkpoint_path": None}
    try:
        return timm.create_model(resolve_deprecated_name(name), **options | overrides)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"timm cannot build {name} with {options}: {error}") from error
    except Exception as error:  # The hub raises many exception types for a failed download.
        raise UserError(
            f"cannot download the weights of {name}. Their first use needs network access: {error}"
        ) from error
