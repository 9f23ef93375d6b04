"""Running a user's own perturbation, which is a function of one NumPy image."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shuffletruffle.analysis.transforms import Generators
from shuffletruffle.errors import UserError

MIN_BRIGHT_LEVEL = 64  # For a darker image, a result from 0 to 1 may be on the right scale.
UserFunction = Callable[..., Any]


def takes_rng(function: UserFunction) -> bool:
    """Return whether the second parameter of `function` is for a generator: it is required, or is named `rng`."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2 or parameters[1].kind not in (
        parameters[1].POSITIONAL_ONLY,
        parameters[1].POSITIONAL_OR_KEYWORD,
    ):
        return False
    return parameters[1].name == "rng" or parameters[1].default is inspect.Parameter.empty


def apply_per_image(name: str, function: UserFunction, inputs: Tensor, rngs: Generators, **arguments: float) -> Tensor:
    """Call `function`, the perturbation `name`, on a copy of each of `inputs` with its entry of `rngs`."""
    pixels = inputs.cpu().numpy().copy()
    for index, rng in enumerate(rngs):
        result = np.asarray(function(pixels[index].copy(), rng, **arguments))
        pixels[index] = convert_result(name, result, pixels[index])
    return torch.from_numpy(pixels).to(inputs.device)


def convert_result(name: str, result: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return `result` as valid pixels for `original`, or raise `UserError`. A cast would wrap or truncate them."""
    is_patch_stack = original.ndim == 4
    if is_patch_stack and result.size == original.size and result.shape[-1] == 3:
        result = result.reshape(original.shape)
    if result.shape not in (original.shape, (*original.shape[:-1], 1)):  # One channel stands for all three.
        raise UserError(
            f"the test {name!r} must return an array of shape {original.shape}, but returned {result.shape}"
        )
    if original.dtype != np.uint8:
        return result
    rounded = result.round() if result.dtype.kind == "f" else result
    low, high = result.min(), result.max()
    is_unit_range = high <= 1 and original.max() >= MIN_BRIGHT_LEVEL and not np.array_equal(rounded, result)
    if is_unit_range or not (rounded.min() >= 0 and rounded.max() <= 255):
        raise UserError(
            f"the test {name!r} must return pixel values on a scale of 0 to 255, but returned {low:.3g} to {high:.3g}. "
            "Scale or clip them"
        )
    return rounded
