"""Self-supervised training of a jigsaw solver, on unshuffled images."""

import torch
from torch import Tensor

from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.params.recipe import Augmentation, Recipe, Schedule
from shuffletruffle.params.solver import SolverRecipe, SolverSettings
from shuffletruffle.training.loop import Trainer, TrainingTask

SCHEDULE = Schedule(decay="linear", warmup=0.05, start=0, end=0)


def create_solver_trainer(
    solver: JigsawSolver, solver_recipe: SolverRecipe, images: Tensor, name: str, *, flip: bool, seed: int
) -> Trainer:
    """Reinitialize `solver` from `seed`, and return its trainer on the (N, 3, H, W) uint8 `images`.

    `flip` enables random horizontal flips, and `name` appears in messages.
    """

    def compute_loss(inputs: Tensor, _targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = solver.compute_loss(inputs)
        return loss, {"train_loss": loss.detach().expand(len(inputs))}

    # This makes the weights independent of the network's random draws, so that models can share a solver.
    torch.manual_seed(seed)
    solver.load_state_dict(JigsawSolver(solver.settings, solver.patch_size).state_dict())
    dummy_labels = torch.zeros(len(images), dtype=torch.long, device=images.device)
    task = TrainingTask(name, solver, compute_loss, images, dummy_labels, class_count=1)
    return Trainer(task, build_recipe(solver_recipe, flip), seed)


def build_recipe(solver_recipe: SolverRecipe, flip: bool) -> Recipe:
    hyperparameters = solver_recipe.model_dump(exclude=set(SolverSettings.model_fields))
    # There is no random crop, because its padding would add false edges.
    return Recipe(**hyperparameters, schedule=SCHEDULE, augment=Augmentation(flip=flip))
