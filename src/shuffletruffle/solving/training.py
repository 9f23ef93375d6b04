"""Training a standalone jigsaw solver on unlabeled images."""

import math
import random
from pathlib import Path

import torch

from shuffletruffle.analysis.perturbations import Pixels
from shuffletruffle.data.loading import create_samples, list_image_files, load_images, measure_levels
from shuffletruffle.errors import UserError
from shuffletruffle.models.jigsaw.solver import JigsawSolver, get_grid_side
from shuffletruffle.params.inputs import Framing
from shuffletruffle.params.solver import SolverRecipe
from shuffletruffle.training.device import set_up_device
from shuffletruffle.training.solver import create_solver_trainer

DEFAULT_STEPS = 2300
BATCH_SIZE = 8
MAX_DATASET_BYTES = 2**28  # Of decoded pixels. A larger data set is subsampled.


def create_solver_recipe(image_count: int, steps: int) -> SolverRecipe:
    """Return a recipe of about `steps` optimizer steps, whatever the `image_count`."""
    epochs = math.ceil(steps / math.ceil(image_count / BATCH_SIZE))
    return SolverRecipe(epochs=epochs, batch_size=BATCH_SIZE, lr=6e-3, weight_decay=0.05)


def train_solver(images: Pixels, patch_size: int, recipe: SolverRecipe, *, flip: bool, seed: int) -> JigsawSolver:
    """Train a solver for `patch_size`-pixel patches on uint8 NHWC `images`. `flip` enables horizontal flips."""
    device = set_up_device()
    pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
    solver = JigsawSolver(recipe.settings, patch_size).to(device)
    create_solver_trainer(solver, recipe, pixels, "solver", flip=flip, seed=seed).fit()
    return solver.eval().requires_grad_(False)


def train_solver_on_directory(
    directory: Path, size: int, patch_size: int, steps: int, *, flip: bool, seed: int
) -> JigsawSolver:
    """Train a solver for about `steps` steps on the images in `directory`, resized and cropped to `size` pixels."""
    try:
        get_grid_side(size, size, patch_size)
    except ValueError as error:
        raise UserError(str(error)) from error
    samples = create_samples(list_image_files([directory]))
    max_count = max(min(steps * BATCH_SIZE, MAX_DATASET_BYTES // (3 * size**2)), 1)
    if len(samples) > max_count:
        print(f"Training on a random sample of {max_count:,} of the {len(samples):,} images.", flush=True)
        samples = random.Random(seed).sample(samples, max_count)
    images = load_images(samples, len(samples), Framing(size=size, resize=size, levels=measure_levels(samples)))
    return train_solver(images, patch_size, create_solver_recipe(len(images), steps), flip=flip, seed=seed)
