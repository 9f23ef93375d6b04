"""The forward passes of an evaluation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.protocol import PerturbedBatch
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier, apply_in_chunks


class EmbeddingBatch(NamedTuple):
    features: Tensor  # N x width. For a model with its own head, these are its outputs.
    restored: Tensor | None  # For an invariant model, N flags: whether the network's input was the original image.
    head_inputs: Tensor | None = None  # If requested, the inputs of the final linear layer.


class Embedder:
    """Runs `model` on batches in the order of `Protocol.perturb_batch`, and skips the passes that invariance saves."""

    def __init__(self, model: Classifier, *, keeps_head_inputs: bool = False) -> None:
        self.model = model
        self.keeps_head_inputs = keeps_head_inputs

    @torch.no_grad()
    def embed(self, batch: PerturbedBatch) -> EmbeddingBatch:
        """Return the embeddings of `batch`."""
        sorted_pixels = self.model.sort_patches(batch.images.permute(0, 3, 1, 2))
        if batch.test == CLEAN:
            self.clean_images = batch.images
            self.clean_sorted_pixels = sorted_pixels
            self.clean_embeddings = self.embed_sorted(sorted_pixels)
        elif not (self.model.patch_size and torch.equal(sorted_pixels, self.clean_sorted_pixels)):
            return self.embed_sorted(sorted_pixels)
        return self.clean_embeddings

    def embed_sorted(self, sorted_pixels: Tensor) -> EmbeddingBatch:
        model = self.model
        arranged = model.apply_solver(sorted_pixels)
        restored = find_equal_images(arranged.permute(0, 2, 3, 1), self.clean_images) if model.patch_size else None
        if not (self.keeps_head_inputs and model.blueprint.own_head and model.blueprint.outputs != "embeddings"):
            features = apply_in_chunks(model.embed_arranged, arranged).float()
            return EmbeddingBatch(features, restored, features if self.keeps_head_inputs else None)
        with record_head_inputs(model) as chunks:
            features = apply_in_chunks(model.embed_arranged, arranged).float()
        if sum(map(len, chunks)) != len(features):
            raise UserError(
                "cannot save embeddings, because a model's outputs do not come from one linear layer. "
                "Save its logits instead"
            )
        return EmbeddingBatch(features, restored, torch.cat(chunks).float())


@contextmanager
def record_head_inputs(model: Classifier) -> Iterator[list[Tensor]]:
    """Yield a list that collects the inputs of the last linear layer of `model`, if that layer has its output width."""
    chunks: list[Tensor] = []
    linear_calls: list[tuple[Tensor, Tensor]] = []

    def record_linear_call(_layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        linear_calls[:] = [(inputs[0], output)]

    def record_forward_pass(_network: nn.Module, _inputs: tuple[Tensor, ...], network_output: Tensor) -> None:
        chunks.extend(inputs for inputs, output in linear_calls if output.shape == network_output.shape)
        linear_calls.clear()

    with ExitStack() as stack:
        for layer in model.network.modules():
            if isinstance(layer, nn.Linear):
                stack.enter_context(layer.register_forward_hook(record_linear_call))
        stack.enter_context(model.network.register_forward_hook(record_forward_pass))
        yield chunks


def find_equal_images(images: Tensor, others: Tensor) -> Tensor:
    """Return, for each of the uint8 `images`, whether it equals its counterpart in `others`."""
    return (images ^ others).flatten(1).amax(1) == 0  # Unlike `==` and `all`, these are vectorized on a CPU.
