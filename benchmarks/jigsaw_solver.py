"""The jigsaw solver's latency relative to ResNet-50, and its robustness to JPEG compression and noise."""

import io
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor

from benchmarks.timing import Row
from shuffletruffle.analysis.perturbations import Pixels
from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors, permute_patches
from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import apply_in_chunks
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.jigsaw.storage import load_solver
from shuffletruffle.training.device import set_up_device

FOODVISION_SOLVER = Path("foodvision/data/solver")
FOODVISION_TEST_SET = Path("foodvision/data/photographs/test.npz")
CIFAR_TEST_SET = Path("data/split/test.npz")
WORKLOADS = {
    "CIFAR-10, 4 patches": (Path("data/models/quick/tuned_d_cnn"), CIFAR_TEST_SET),
    "CIFAR-10, 16 patches": (Path("data/models/quick/tuned_n_cnn"), CIFAR_TEST_SET),
    "CIFAR-10, 64 patches": (Path("data/models/quick/tuned_p4_cnn"), CIFAR_TEST_SET),
    "FoodVision, 196 patches": (FOODVISION_SOLVER, FOODVISION_TEST_SET),
}
MAX_TIMED_IMAGES = 2000
JPEG_QUALITIES = (95, 75)
NOISE_STDS = (2, 5, 15)  # On a scale of 0 to 255.
Corruption = Callable[[Pixels], Pixels]  # Of one image, of shape (height, width, 3).


def measure_latency() -> Iterator[Row]:
    """Yield the solver's time per image for each of `WORKLOADS`, then that of a ResNet-50 forward pass."""
    device = set_up_device()
    resnet_milliseconds = time_resnet(device)

    def build_row(label: str, milliseconds: float) -> Row:
        relative_time = round(milliseconds / resnet_milliseconds, 3)
        return {"workload": label, "ms per image": round(milliseconds, 2), "ResNet-50 passes": relative_time}

    for label, (solver_directory, test_set_path) in WORKLOADS.items():
        solver = load_solver(require_output(solver_directory)).to(device)
        images, _ = as_tensors(Images.load(require_output(test_set_path)), device)
        yield build_row(label, time_solver(solver, images[:MAX_TIMED_IMAGES]))
    yield build_row("ResNet-50 at 224 pixels, fp32", resnet_milliseconds)


def require_output(path: Path) -> Path:
    if not path.exists():
        raise UserError(
            f"{path} is missing. Run `make foodvision` and `shuffletruffle run --profile quick --lineup sprint` first"
        )
    return path


@torch.no_grad()
def time_resnet(device: torch.device) -> float:
    resnet = timm.create_model("resnet50").eval().to(device).to(memory_format=torch.channels_last)
    images, _ = as_tensors(Images.load(require_output(FOODVISION_TEST_SET)), device)
    return time_per_image(lambda batch: apply_in_chunks(resnet, batch), images[:32] / 255)


def time_solver(solver: JigsawSolver, images: Tensor) -> float:
    shuffled, _ = shuffle_patches(images, solver.patch_size)
    return time_per_image(lambda batch: solver(batch).order, shuffled)


def time_per_image(function: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """Return the milliseconds per image that `function` takes on the batch `images`, after a warm-up call."""
    function(images[:4])
    start_time = time.perf_counter()
    function(images).cpu()
    return 1000 * (time.perf_counter() - start_time) / len(images)


def shuffle_patches(images: Tensor, patch_size: int) -> tuple[Tensor, Tensor]:
    """Return the shuffled `images`, and the original index of each of their patches, of shape (images, patches)."""
    patch_count = (images.shape[-1] // patch_size) ** 2
    permutations = torch.rand(len(images), patch_count, generator=torch.Generator().manual_seed(0)).argsort()
    return permute_patches(images, patch_size, permutations), permutations


def create_jpeg_corruption(quality: int) -> Corruption:
    def compress_image(image: Pixels) -> Pixels:
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "jpeg", quality=quality)
        return np.asarray(Image.open(buffer))

    return compress_image


def create_noise_corruption(std: int) -> Corruption:
    rng = np.random.default_rng(0)
    return lambda image: (image + rng.normal(0, std, image.shape)).round().clip(0, 255).astype(np.uint8)


def measure_robustness() -> Iterator[Row]:
    """Yield how well FoodVision's solver reassembles its test images under each corruption."""
    solver = load_solver(require_output(FOODVISION_SOLVER)).to(set_up_device())
    images = Images.load(require_output(FOODVISION_TEST_SET)).data
    yield evaluate_solver("none", solver, images)
    for quality in JPEG_QUALITIES:
        label = f"JPEG at quality {quality}, after shuffling"
        yield evaluate_solver(label, solver, images, create_jpeg_corruption(quality))
    for quality in JPEG_QUALITIES:
        compressed = np.stack(list(map(create_jpeg_corruption(quality), images)))
        yield evaluate_solver(f"JPEG at quality {quality}, before shuffling", solver, compressed)
    for std in NOISE_STDS:
        yield evaluate_solver(f"Gaussian noise, std {std} of 255", solver, images, create_noise_corruption(std))


def evaluate_solver(label: str, solver: JigsawSolver, images: Pixels, corruption: Corruption = np.asarray) -> Row:
    """Shuffle `images`, apply `corruption` to the result, and score the arrangements that `solver` predicts."""
    shuffled, permutations = shuffle_patches(torch.from_numpy(images).permute(0, 3, 1, 2), solver.patch_size)
    corrupted = np.stack([corruption(image) for image in shuffled.permute(0, 2, 3, 1).numpy()])
    solver_input = torch.from_numpy(corrupted).permute(0, 3, 1, 2).to(next(solver.parameters()).device)
    order, confidence = (output.cpu() for output in solver(solver_input))

    # The order is applied to the uncorrupted patches, so that a correct one reproduces `images` exactly.
    reassembled = permute_patches(shuffled, solver.patch_size, order).permute(0, 2, 3, 1).numpy()
    is_exact = (reassembled == images).all(axis=(1, 2, 3))
    grid_side = images.shape[1] // solver.patch_size
    original_indices = permutations.gather(1, order).view(-1, grid_side, grid_side)
    is_right_neighbor = (original_indices.diff(dim=2) == 1).flatten()
    is_lower_neighbor = (original_indices.diff(dim=1) == grid_side).flatten()
    return {
        "corruption": label,
        "restored exactly, %": round(100 * float(is_exact.mean()), 1),
        "correct neighbors, %": round(100 * float(torch.cat([is_right_neighbor, is_lower_neighbor]).float().mean()), 1),
        "mean confidence, %": round(100 * float(confidence.mean())),
    }
