"""Sampling each epoch's batches: which images, at what size, in what order and with what augmentation."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shuffletruffle.data.augment import augment_batch, resize_batch
from shuffletruffle.params.recipe import Curriculum, Recipe

# The size of a chunk: several batches that are augmented together, to amortize each operation's launch overhead.
CPU_CHUNK_BYTES = 2**24
GPU_CHUNK_BYTES = 2**27
# In an epoch that skips easy images, this fraction is those with the highest loss.
# The rest is a random sample, so that every image's loss is eventually refreshed.
HARD_IMAGE_FRACTION = 0.7


class Batch(NamedTuple):
    indices: Tensor  # (B,), into the training set.
    inputs: Tensor  # (B, 3, H, W) images or (B, D) features.
    targets: Tensor  # (B, class_count) probabilities, which are one-hot unless images are mixed.


class EpochSampler:
    """Batches `inputs` and `labels` by the batch size, augmentation and curriculum of `recipe`."""

    def __init__(self, inputs: Tensor, labels: Tensor, class_count: int, recipe: Recipe) -> None:
        self.inputs = inputs
        self.labels = labels
        self.class_count = class_count
        self.augmentation = recipe.augment
        self.curriculum = recipe.curriculum or Curriculum()
        self.batch_size = min(recipe.batch_size, len(inputs))
        self.first_skipping_epoch = max(round(self.curriculum.skip_after * recipe.epochs), 1)
        # The last epoch is always at full size, so that BatchNorm's statistics are those of full-size images.
        self.first_full_size_epoch = min(round(self.curriculum.small * recipe.epochs), recipe.epochs - 1)
        # Each image's latest loss. The trainer updates it if `skip_easy` is set.
        self.losses = torch.zeros(len(inputs), device=inputs.device)

    def iterate_batches(self, epoch_index: int) -> Iterator[Batch]:
        """Yield the batches of epoch `epoch_index`. The last is padded with the first images, so all have one shape."""
        batch_size = self.batch_size
        indices = self.sample_indices(self.count_images(epoch_index))
        indices = torch.cat([indices, indices[: -len(indices) % batch_size]])
        chunk_bytes = CPU_CHUNK_BYTES if self.inputs.is_cpu else GPU_CHUNK_BYTES
        batches_per_chunk = max(chunk_bytes // (batch_size * self.inputs[0].nbytes), 1)
        for chunk in indices.split(batch_size * batches_per_chunk):
            targets = F.one_hot(self.labels[chunk], self.class_count).float()
            inputs, targets = augment_batch(
                self.inputs[chunk], targets, self.augmentation, flip_counters=chunk + epoch_index
            )
            if epoch_index < self.first_full_size_epoch:
                inputs = resize_batch(inputs, self.get_image_size(epoch_index))
            yield from map(Batch, chunk.split(batch_size), inputs.split(batch_size), targets.split(batch_size))

    def sample_indices(self, image_count: int) -> Tensor:
        """Return the indices of `image_count` distinct images in random order, preferring those with a high loss."""
        permutation = torch.randperm(len(self.inputs), device=self.inputs.device)
        if image_count == len(permutation):
            return permutation
        priorities = torch.rand_like(self.losses)
        priorities[self.losses.topk(round(HARD_IMAGE_FRACTION * image_count)).indices] = 1
        is_selected = torch.zeros_like(priorities, dtype=torch.bool)
        is_selected.index_fill_(0, priorities.topk(image_count).indices, True)
        return permutation[is_selected[permutation]]

    def get_image_size(self, epoch_index: int) -> int:
        """Return the side length of the images in epoch `epoch_index`."""
        full_size = self.inputs.shape[-1]
        return self.curriculum.get_reduced_size(full_size) if epoch_index < self.first_full_size_epoch else full_size

    def count_images(self, epoch_index: int) -> int:
        """Return the number of distinct images in epoch `epoch_index`."""
        skipped_fraction = self.curriculum.skip_easy if epoch_index >= self.first_skipping_epoch else 0
        return max(round(len(self.inputs) * (1 - skipped_fraction)), self.batch_size)

    def count_steps(self, epoch_index: int) -> int:
        """Return the number of batches in epoch `epoch_index`."""
        return math.ceil(self.count_images(epoch_index) / self.batch_size)

    def count_steps_before(self, epoch_index: int) -> int:
        """Return the number of batches in all epochs before `epoch_index`."""
        complete_epochs = min(epoch_index, self.first_skipping_epoch)
        skipping_epochs = epoch_index - complete_epochs
        return complete_epochs * self.count_steps(0) + skipping_epochs * self.count_steps(self.first_skipping_epoch)

    def compute_step_cost(self, epoch_index: int) -> int:
        """Return the pixels per image in epoch `epoch_index`, by which the progress bar weights a step."""
        return self.get_image_size(epoch_index) ** 2

    def compute_cost_before(self, epoch_index: int) -> int:
        """Return the total cost of the steps in all epochs before `epoch_index`."""
        reduced_size_steps = self.count_steps_before(min(epoch_index, self.first_full_size_epoch))
        full_size_steps = self.count_steps_before(epoch_index) - reduced_size_steps
        return reduced_size_steps * self.compute_step_cost(0) + full_size_steps * self.compute_step_cost(epoch_index)
