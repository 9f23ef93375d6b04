"""Saving and loading a model directory: `weights.safetensors`, `model.json` and any user code in `code/`.

`model.json` has the blueprint, the weights' checksum and a probe: the logits for a fixed input. Loading recomputes the
probe, to detect a change in any code that the model runs.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256, open_atomic, read_json, require_supported_format, write_json
from shuffletruffle.migrations.models import migrate_blueprint
from shuffletruffle.models import kinds
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.layers import use_eval_mode
from shuffletruffle.models.model_store import MODEL_FILE, WEIGHTS_FILE
from shuffletruffle.models.trust import require_trusted
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.params.registry import list_module_names

FORMAT_VERSION = 2
CODE_DIRECTORY = "code"
TRAINING_IMAGE_HASHES = "training_image_hashes.npy"
PROBE_LOGIT_COUNT = 16
PROBE_TOLERANCE = 0.05  # Relative. Results differ by less across devices, precisions and library versions.


def save_model(model: Classifier, directory: Path) -> str:
    """Write `model` to `directory`, and return the SHA-256 of its weights, which ties results to this model."""
    checksum = write_weights(get_stored_state(model), directory)
    model.blueprint.network.store_code(directory / CODE_DIRECTORY, model.image_size)
    if model.training_image_hashes is not None:
        with open_atomic(directory / TRAINING_IMAGE_HASHES) as file:
            np.save(file, model.training_image_hashes)
    inputs = model.blueprint.inputs.model_copy(update={"classes": list(model.classes)})
    blueprint = model.blueprint.model_copy(update={"inputs": inputs})
    metadata = {
        "format_version": FORMAT_VERSION,
        "weights_sha256": checksum,
        "blueprint": blueprint.model_dump(),
        "probe": record_probe(model),
    }
    write_json(directory / MODEL_FILE, metadata)
    return checksum


def save_and_verify(model: Classifier, directory: Path) -> None:
    """Save a `model` that the user may have modified. It replaces the one in `directory` only if it loads."""
    output = OutputDirectory(directory, "model")
    output.check_writable([MODEL_FILE, WEIGHTS_FILE])
    if directory.exists() and any(directory.iterdir()) and not output.read_manifest():
        raise UserError(f"{directory} contains other files. Choose a new directory")
    with output.write() as staging:
        save_model(model, staging)
        try:
            load_model(staging, trust=True)
        except UserError as error:
            raise UserError(
                "the model's layers do not match its blueprint. With a new `head`, set `classes` too"
            ) from error


def load_model(directory: Path, trust: bool = False) -> Classifier:
    """Load the model in `directory`, frozen and in eval mode. `trust` lets code from outside the project run."""
    if not all((directory / name).is_file() for name in (MODEL_FILE, WEIGHTS_FILE)):
        raise UserError(f"{directory} is not a model directory: it must contain {MODEL_FILE} and {WEIGHTS_FILE}")
    metadata = read_json(directory / MODEL_FILE)
    blueprint = parse_blueprint(metadata, directory)
    if blueprint.network.runs_stored_code and not trust:
        require_trusted(directory / CODE_DIRECTORY)
    weights = safetensors.torch.load_file(check_weights(directory, metadata.get("weights_sha256")))
    model = build_stored_model(blueprint, directory)
    assign_weights(model, weights, directory)
    if metadata.get("probe") and not is_probe_reproduced(model, metadata["probe"]):
        raise UserError(
            f"{directory} computes different logits than when it was saved, because the code of its "
            f"kind, {blueprint.network.kind!r}, or a package or file that it uses has changed. Revert that change"
        )
    if (directory / TRAINING_IMAGE_HASHES).exists():
        model.training_image_hashes = np.load(directory / TRAINING_IMAGE_HASHES)
    return model.eval().requires_grad_(False)


def parse_blueprint(metadata: Any, directory: Path) -> Blueprint:
    try:
        version = metadata["format_version"]
        require_supported_format(directory, version, FORMAT_VERSION)
        stored_values = metadata["blueprint"]
        kind = stored_values["network"]["kind"]
        if kind not in list_module_names(kinds):
            raise UserError(
                f"{directory} has a network of the unknown kind {kind!r}. Load it from inside the project that has "
                f"plugins/kinds/{kind}.py. In a project of an earlier release, run `shuffletruffle upgrade` first"
            )
        return Blueprint.parse(migrate_blueprint(stored_values, version), directory / MODEL_FILE)
    except (KeyError, TypeError) as error:
        raise UserError(f"{directory / MODEL_FILE} is not valid shuffletruffle model metadata: {error!r}") from error


def build_stored_model(blueprint: Blueprint, directory: Path) -> Classifier:
    """Build `blueprint` from the code in the model's `directory`, without loading any pretrained weights."""
    try:
        network = blueprint.network.with_stored_code(directory.resolve() / CODE_DIRECTORY)
        with torch.random.fork_rng(devices=[]):  # Loading must not change the caller's random state.
            return Classifier(blueprint.model_copy(update={"network": network}).without_pretrained_weights())
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot build the network of {directory}: {error}") from error


def assign_weights(model: Classifier, weights: dict[str, torch.Tensor], directory: Path) -> None:
    expected_shapes = {(name, tensor.shape) for name, tensor in get_stored_state(model).items()}
    actual_shapes = {(name, tensor.shape) for name, tensor in weights.items()}
    if mismatches := expected_shapes ^ actual_shapes:
        name, _ = min(mismatches)
        raise UserError(f"the weights in {directory} do not fit the network that {MODEL_FILE} describes, at {name}")
    model.load_state_dict(weights, strict=False)


def write_weights(state: dict[str, torch.Tensor], directory: Path) -> str:
    """Write `state` to the weights file in `directory`, and return the file's SHA-256."""
    # Copy the tensors, because safetensors supports neither channels-last nor tied weights.
    copies = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    weights = safetensors.torch.save(copies)
    with open_atomic(directory / WEIGHTS_FILE) as file:
        file.write(weights)
    return hashlib.sha256(weights).hexdigest()


def check_weights(directory: Path, checksum: str | None) -> Path:
    """Return the path of the weights file in `directory`. Raise UserError if its SHA-256 is not `checksum`."""
    path = directory / WEIGHTS_FILE
    if compute_sha256(path) != checksum:
        raise UserError(f"{path} is corrupt: its checksum differs. Fetch it again, or remove the model")
    return path


def get_stored_state(model: Classifier) -> dict[str, torch.Tensor]:
    """Return the state dict of `model`, without the weights that its network saves with its code."""
    state = model.state_dict()
    if model.blueprint.network.stores_weights:
        return {name: tensor for name, tensor in state.items() if not name.startswith("network.")}
    return state


def record_probe(model: Classifier) -> list[float] | None:
    """Return the probe logits of `model`, or None if they are not finite or are random even in eval mode."""
    logits = compute_probe_logits(model)
    with torch.random.fork_rng(devices=[]):
        torch.rand(1)  # Advances the random state.
        is_repeatable = torch.equal(logits, compute_probe_logits(model))
    if not (is_repeatable and logits.isfinite().all()):
        return None
    return [float(f"{logit:.4g}") for logit in logits]


def is_probe_reproduced(model: Classifier, probe: list[float]) -> bool:
    expected = torch.tensor(probe)
    return bool((compute_probe_logits(model) - expected).norm() <= PROBE_TOLERANCE * expected.norm() + 1e-4)


@torch.no_grad()
def compute_probe_logits(model: Classifier) -> torch.Tensor:
    """Return the first logits of `model` for a fixed image, without changing its mode or the random state."""
    size = model.image_size
    device = model.mean.device
    pixels = (torch.arange(2 * 3 * size * size) * 37 % 251).to(device, torch.uint8).view(2, 3, size, size)
    with use_eval_mode(model), torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
        return model.compute_logits(pixels)[0, :PROBE_LOGIT_COUNT].float().cpu()
