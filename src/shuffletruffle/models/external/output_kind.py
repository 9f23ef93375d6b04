"""Detecting whether a model returns logits or probabilities."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.layers import OutputKind

EXTREME_SCALES = (-1000, -30, 30, 1000)
SUM_TOLERANCE = 5e-3


class SigmoidRecorder(TorchFunctionMode):
    """Records the result of the last sigmoid that torch computes."""

    result = torch.empty(0)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "").rstrip("_") == "sigmoid":
            self.result = result
        return result


def create_probe_images(size: int) -> Tensor:
    """Return two fixed noise images of different brightness, as (2, 3, `size`, `size`) floats from 0 to 1."""
    noise = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([1, 0.4]).view(2, 1, 1, 1)


@torch.no_grad()
def compute_probe_outputs(model: Classifier, scale: float = 1) -> Tensor:
    """Return the raw network outputs of `model` for the probe images, normalized and multiplied by `scale`."""
    images = model.normalise(255 * create_probe_images(model.image_size).to(model.mean.device))
    return model.network(scale * images).float()


def detect_output_kind(model: Classifier) -> OutputKind:
    """Return "logits" or "probabilities" for `model`, or raise a `ValueError` if its outputs are ambiguous."""
    with SigmoidRecorder() as sigmoid:
        outputs = compute_probe_outputs(model)
    if not is_in_unit_interval(outputs):
        return "logits"
    is_binary = outputs.shape[1] == 1
    ends_in_sigmoid = torch.equal(sigmoid.result.flatten().float(), outputs.flatten())
    if ends_in_sigmoid and is_binary:
        return "probabilities"
    # Logits may be in [0, 1] by coincidence, but are unlikely to stay there for extreme inputs.
    with suppress(Exception):  # The model may reject such inputs.
        extremes = torch.cat([compute_probe_outputs(model, scale) for scale in EXTREME_SCALES])
        outputs = torch.cat([outputs, extremes[extremes.isfinite().all(1)]])
    if not is_in_unit_interval(outputs):
        return "logits"
    if not is_binary and ((outputs.sum(1) - 1).abs() < SUM_TOLERANCE).all():
        return "probabilities"
    if is_binary or ends_in_sigmoid:
        raise ValueError("its outputs stay between 0 and 1. Pass `--outputs logits` or `--outputs probabilities`")
    return "logits"


def is_in_unit_interval(outputs: Tensor) -> bool:
    """Whether all of `outputs` are from 0 to 1."""
    return bool(((outputs >= 0) & (outputs <= 1)).all())
