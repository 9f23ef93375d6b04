"""Making a trained model permutation-invariant with a jigsaw solver."""

from copy import deepcopy

from shuffletruffle.errors import UserError
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.jigsaw.solver import JigsawSolver, get_grid_side


def attach_solver(model: Classifier, solver: JigsawSolver) -> Classifier:
    """Return a copy of `model` that applies `solver` first, and so is invariant to permutations of its patches."""
    if model.patch_size and not model.solver:
        raise UserError("this model processes each patch separately, so a jigsaw solver would have no effect")
    try:
        get_grid_side(model.image_size, model.image_size, solver.patch_size)
    except ValueError as error:
        raise UserError(f"the solver does not fit the model: {error}") from error
    invariant_model = deepcopy(model)
    invariant_model.blueprint = model.blueprint.model_copy(
        update={"patch_size": solver.patch_size, "solver": solver.settings}
    )
    invariant_model.patch_size = solver.patch_size
    invariant_model.solver = deepcopy(solver).to(model.mean.device)
    return invariant_model.eval()
