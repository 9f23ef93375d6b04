"""Skipping the random initialization of parameters that pretrained weights replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_INITIALIZERS = (Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)


class ZeroInitialization(TorchFunctionMode):
    """Fills parameters with zeros instead of random numbers. Buffers are exempt, since a checkpoint may omit them."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in RANDOM_INITIALIZERS and isinstance(
            tensor := args[0] if args else kwargs["tensor"], nn.Parameter
        ):
            with torch.no_grad():
                return tensor.zero_()
        return function(*args, **kwargs)
