"""Estimating the memory of a training step, and how many micro-batches it needs."""

import math
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.training.device import get_training_dtype

COPIES_PER_TRAINED_WEIGHT = 5  # The weight, its gradient, two optimizer moments and the best epoch's copy.
ACTIVATION_OVERHEAD_FACTOR = 1.5  # For dropout masks and the activations' gradients.
USABLE_MEMORY_FRACTION = 0.75  # The rest is for the data set, validation and the driver.
# The files that hold a container's memory limit, in cgroups v2 and v1.
CGROUP_LIMIT_FILES = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def count_micro_batches(name: str, model: Classifier, batch_size: int, device: torch.device) -> int:
    """Return the number of micro-batches into which `batch_size` must be split to fit in the memory of `device`.

    `model` may be on the meta device. If it cannot be trained on `device`, the error calls it `name`.
    """
    total_bytes = get_total_memory(device)
    max_batch_size = estimate_max_batch_size(model, total_bytes, get_training_dtype(device))
    memory_description = f"the {total_bytes / 1e9:.1f} GB of {device}"
    if max_batch_size < 2:
        raise UserError(f"{name} is too large to train in {memory_description}")
    if not any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        return math.ceil(batch_size / max_batch_size)
    # Micro-batches would change BatchNorm's statistics, so the batch is never split.
    # It is rejected only if it exceeds the estimate without the two safety margins.
    if batch_size > max_batch_size * ACTIVATION_OVERHEAD_FACTOR / USABLE_MEMORY_FRACTION:
        raise UserError(
            f"a step of {name} does not fit in {memory_description}. Lower its `batch_size` to {max_batch_size} or less"
        )
    return 1


def estimate_max_batch_size(model: Classifier, total_bytes: int, activation_dtype: torch.dtype) -> int:
    weight_bytes = sum(
        weight.nbytes * (COPIES_PER_TRAINED_WEIGHT if weight.requires_grad else 1) for weight in model.parameters()
    )
    # The difference cancels the saved tensors that do not grow with the batch, such as the weights.
    activations_per_image = count_saved_activations(model, 3) - count_saved_activations(model, 2)
    bytes_per_image = ACTIVATION_OVERHEAD_FACTOR * activations_per_image * activation_dtype.itemsize
    return int((USABLE_MEMORY_FRACTION * total_bytes - weight_bytes) / max(bytes_per_image, 1))


def get_total_memory(device: torch.device) -> int:
    """Return the memory of `device` in bytes. For a CPU, a container's limit applies."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = (path.read_text().strip() for path in CGROUP_LIMIT_FILES if path.exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def count_saved_activations(model: Classifier, batch_size: int) -> int:
    """Return the number of fp32 values that a forward pass on `batch_size` images saves for the backward pass."""
    storages = set()

    def record_storage(tensor: Tensor) -> None:
        storages.add(tensor.untyped_storage())

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda packed: packed):
        model.run_dummy_forward(batch_size, model.image_size)
    return sum(storage.nbytes() for storage in storages) // torch.float32.itemsize
