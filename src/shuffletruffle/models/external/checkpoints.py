"""Reading a fine-tuned state dict, without executing any code in its file."""

import argparse
import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from shuffletruffle.errors import UserError

StateDict = dict[str, Tensor]
# Types that training scripts save with the weights. Unpickling them executes no code from the file.
METADATA_TYPES: list[Any] = [
    argparse.Namespace,
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]
# State dict keys that belong to weight averaging or to the loss, and not to the model.
TRAINING_STATE_KEY = re.compile(r"(n_averaged$|(criterion|loss|loss_fn)\.)")


def read_checkpoint(path: Path, key: str | None) -> StateDict:
    """Return the state dict in the file `path`. If it holds several, as with EMA weights, `key` selects one."""
    content = load_checkpoint_file(path)
    if is_state_dict(content) and key is None:
        return dict(content)
    keys = [name for name, value in content.items() if is_state_dict(value)] if isinstance(content, dict) else []
    if key in keys or (key is None and len(keys) == 1):
        return dict(content[key or keys[0]])
    if not keys:
        raise UserError(f"{path} holds no state dict" + (f" under the key {key!r}" if key else ""))
    raise UserError(f"{path} holds the state dicts {', '.join(keys)}. Choose one with `--checkpoint-key`")


def load_checkpoint_file(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"the checkpoint {path} is not a file. Pass a .pt or .safetensors file")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(METADATA_TYPES):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is corrupt, or holds Python objects, whose code is never run. Save only `model.state_dict()`"
        ) from error
    except Exception as error:  # Each format has its own exceptions for a corrupt file.
        raise UserError(f"{path} is not a valid .pt or .safetensors file: {str(error).partition('. ')[0]}") from error


def is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def strip_prefixes(state: StateDict, expected_names: Collection[str] = ()) -> StateDict:
    """Remove the key prefixes that DataParallel, `torch.compile` or Lightning add to `state`, and training state.

    A prefix that all keys share is removed repeatedly, until a key is in `expected_names`.
    """
    state = {
        name: tensor for name, tensor in state.items() if name in expected_names or not TRAINING_STATE_KEY.match(name)
    }
    while state.keys().isdisjoint(expected_names) and all("." in name for name in state):
        if len({name.partition(".")[0] for name in state}) > 1:
            break
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


def load_weights(module: nn.Module, state: StateDict, path: Path) -> nn.Module:
    """Load `state` strictly into `module`, and return `module`. Errors name `path`, the source of `state`."""
    try:
        module.load_state_dict(strip_prefixes(state, module.state_dict()))
    except RuntimeError as error:
        details = [line.strip()[:200] for line in str(error).splitlines()[1:4]]
        if "pos_embed" in str(error) and "size mismatch" in str(error):
            details.append("If it was trained at another image size, pass `--size`")
        raise UserError("\n  ".join([f"{path} does not match the model:", *details])) from error
    return module


def build_from_checkpoint(
    create_module: Callable[..., nn.Module], path: Path, key: str | None
) -> tuple[nn.Module, bool]:
    """Return a module with the weights of `read_checkpoint(path, key)`, and whether its head has a new size.

    `create_module` must accept the keyword `num_classes`, and no arguments.
    """
    module = create_module()
    expected = module.state_dict()
    state = strip_prefixes(read_checkpoint(path, key), expected)
    class_count = infer_class_count(state, expected)
    if class_count is not None:
        module = create_module(num_classes=class_count)
    return load_weights(module, state, path), class_count is not None


def infer_class_count(state: StateDict, expected: StateDict) -> int | None:
    """Return the class count of a head that `state` resizes or adds relative to `expected`, or 0 if it removes one."""
    changed = [tensor for name, tensor in state.items() if name not in expected or tensor.shape != expected[name].shape]
    if not changed:
        return 0 if expected.keys() - state.keys() else None
    # A head's tensors are a bias, and a linear or convolution weight. Each has one row per class.
    counts = {len(tensor) for tensor in changed if tensor.ndim in (1, 2, 4)}
    return counts.pop() if len(counts) == 1 else None
