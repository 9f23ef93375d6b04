"""The complete model: patch sorting, an optional jigsaw solver, normalization, the network and its head."""

# The solvers' code is not in the cache key of a model without a solver, so such a model must not run it.
__lazy_modules__ = ["shuffletruffle.models.jigsaw.beam_search", "shuffletruffle.models.jigsaw.solver"]

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from shuffletruffle.data.patches import permute_patches, sort_patches
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.jigsaw.beam_search import BeamSolver
from shuffletruffle.models.jigsaw.solver import JigsawSolver, get_grid_side
from shuffletruffle.models.layers import LogitConverter, OutputKind
from shuffletruffle.params.base import require
from shuffletruffle.params.solver import BeamSettings

# Pixels per forward pass in evaluation: small enough for a CPU's caches, or large enough to fill a GPU.
CPU_CHUNK_PIXELS = 125 * 32 * 32
GPU_CHUNK_PIXELS = 1000 * 32 * 32
MIN_CHUNK_SIZE = 8
MIN_GPU_CHUNK_SIZE = 64
SOLVER_CHUNK_PIXELS = 2000 * 32 * 32  # The jigsaw solver is fastest on larger batches than a network is.
# Noise or an adversarial attack may move floats slightly outside [0, 1]. Normalized or 0-255 floats go much further.
MIN_FLOAT_PIXEL = -0.5
MAX_FLOAT_PIXEL = 1.5


class Classifier(nn.Module):
    """Maps images to logits. Images are a tensor or a NumPy array, NCHW or NHWC, of uint8 or floats from 0 to 1.

    A parameter named `pixels` is an NCHW tensor from 0 to 255.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.classes = blueprint.inputs.classes
        self.image_size = blueprint.inputs.framing.size
        self.patch_size = blueprint.patch_size
        self.register_buffer("mean", 255 * torch.tensor(blueprint.inputs.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(blueprint.inputs.std).view(3, 1, 1))
        if self.patch_size and not blueprint.solver:
            self.network, width = blueprint.network.build_immune(self.image_size, self.patch_size)
        else:  # With a jigsaw solver, the network takes the whole restored image.
            self.network, width = blueprint.network.build(self.image_size)
        blueprint.network.set_memory_format(self.network)
        self.width = width
        self.head: nn.Module
        if blueprint.own_head:
            self.set_outputs(blueprint.outputs, self.classes)
        else:
            self.head = nn.Linear(width, len(self.classes))
        self.solver = build_solver(blueprint)
        self.training_image_hashes: np.ndarray | None = None  # Of a user's own images; `audit` excludes those.

    def forward(self, images: Tensor | np.ndarray) -> Tensor:
        return self.head(self.embed(images))

    def embed(self, images: Tensor | np.ndarray) -> Tensor:
        """Return the features of `images` that the head takes, as [batch, width]."""
        pixels = convert_to_pixels(images, self.image_size, self.mean.device)
        if self.training:
            return self.embed_arranged(pixels)
        batches = pixels.split(max(SOLVER_CHUNK_PIXELS // self.image_size**2, 1))
        return torch.cat([apply_in_chunks(self.embed_arranged, self.arrange_patches(batch)) for batch in batches])

    def arrange_patches(self, pixels: Tensor) -> Tensor:
        """Sort the patches of `pixels`, then apply the jigsaw solver if there is one."""
        return self.apply_solver(self.sort_patches(pixels))

    def sort_patches(self, pixels: Tensor) -> Tensor:
        """Put the patches of `pixels` in a canonical order, which makes invariance exact despite rounding."""
        return sort_patches(pixels, self.patch_size) if self.patch_size else pixels

    def apply_solver(self, pixels: Tensor) -> Tensor:
        """Reorder the patches of `pixels` as the jigsaw solver predicts, if there is one."""
        if not self.solver:
            return pixels
        with torch.no_grad():
            if isinstance(self.blueprint.solver, BeamSettings):
                order = apply_in_chunks(self.solver, self.normalise(pixels))
            else:
                order = self.solver(pixels).order
        return permute_patches(pixels, self.solver.patch_size, order)

    def embed_arranged(self, pixels: Tensor) -> Tensor:
        """Return the features of arranged `pixels`, averaged with those of their flip if `mirror` applies."""
        if self.blueprint.mirror and not self.training:  # The head is linear, so this averages the logits.
            return (self.extract_features(pixels) + self.extract_features(pixels.flip(-1))) / 2
        return self.extract_features(pixels)

    def extract_features(self, pixels: Tensor) -> Tensor:
        """Return the features of arranged `pixels` from a single forward pass, regardless of `mirror`."""
        return self.network(self.normalise(pixels))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Subtract the mean from `pixels` and divide by the standard deviation. The result is channels-last."""
        # Process whole rows, because broadcasting over an innermost axis of three channels is not vectorized.
        rows = pixels.permute(0, 2, 3, 1).flatten(2).contiguous().to(self.mean.dtype, copy=True)
        mean, std = (values.flatten().repeat(pixels.shape[3]) for values in (self.mean, self.std))
        return rows.sub_(mean).div_(std).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)

    def compute_logits(self, pixels: Tensor) -> Tensor:
        """Return the logits of `pixels` as in training: without patch sorting, the solver or `mirror`."""
        return self.head(self.extract_features(pixels))

    def set_outputs(self, kind: OutputKind, classes: list[str]) -> None:
        """Declare that the network's own head returns `kind` for `classes`, which if empty are named by index."""
        class_count = 0 if kind == "embeddings" else max(self.width, 2)
        self.classes = classes or list(map(str, range(class_count)))
        require(
            len(self.classes) == class_count,
            f"the model returns {kind} for {class_count} classes, but {len(classes)} are named",
        )
        self.head = LogitConverter(kind)
        self.blueprint = self.blueprint.model_copy(update={"outputs": kind})

    def run_dummy_forward(self, batch_size: int, size: int) -> Tensor:
        """Switch to eval mode, and run the network on `batch_size` zero images of `size`, on its weights' device."""
        device = next(self.network.parameters(), self.mean).device
        return self.eval().network(torch.zeros(batch_size, size, size, 3, device=device).permute(0, 3, 1, 2))


def build_solver(blueprint: Blueprint) -> JigsawSolver | BeamSolver | None:
    settings = blueprint.solver
    patch_size = blueprint.patch_size
    if not (settings and patch_size):
        return None
    image_size = blueprint.inputs.framing.size
    get_grid_side(image_size, image_size, patch_size)  # Raises for an unsupported grid.
    if isinstance(settings, BeamSettings):
        return BeamSolver(settings, image_size, patch_size)
    return JigsawSolver(settings, patch_size)


def apply_in_chunks(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Apply `function` to chunks of `inputs`, so that its peak memory does not grow with the batch size."""
    chunk_pixels = CPU_CHUNK_PIXELS if inputs.is_cpu else GPU_CHUNK_PIXELS
    min_chunk_size = MIN_CHUNK_SIZE if inputs.is_cpu else MIN_GPU_CHUNK_SIZE
    chunk_size = max(3 * chunk_pixels // inputs.shape[1:].numel(), min_chunk_size)
    return torch.cat([function(chunk) for chunk in inputs.split(chunk_size)])


def convert_to_pixels(images: Tensor | np.ndarray, size: int, device: torch.device) -> Tensor:
    """Validate `images` and return them on `device`, NCHW from 0 to 255. Floats keep their gradients."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(images.copy())  # The array may be read-only or have negative strides.
    if images.shape[1:] == (size, size, 3) and size != 3:
        images = images.permute(0, 3, 1, 2)
    if images.shape[1:] != (3, size, size) or not (images.dtype == torch.uint8 or images.is_floating_point()):
        raise ValueError(
            f"expected uint8 images of N x 3 x {size} x {size} or N x {size} x {size} x 3, or floats from 0 to 1, "
            f"got {images.dtype} {list(images.shape)}"
        )
    if images.dtype == torch.uint8:
        return images.to(device)
    low, high = map(float, images.detach().aminmax()) if len(images) else (0, 1)
    if not MIN_FLOAT_PIXEL <= low <= high <= MAX_FLOAT_PIXEL:
        raise ValueError(
            f"expected floats from 0 to 1, not normalized ones, but `images` range from {low:.3g} to {high:.3g}"
        )
    return 255 * images.to(device, torch.float32)
