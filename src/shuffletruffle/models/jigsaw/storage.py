"""Saving and loading a standalone jigsaw solver: a directory with `weights.safetensors` and `solver.json`."""

from pathlib import Path

import safetensors.torch
import torch

from shuffletruffle.errors import UserError
from shuffletruffle.files import read_json, require_supported_format, write_json
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.model_store import MODEL_FILE
from shuffletruffle.models.storage import check_weights, load_model, write_weights
from shuffletruffle.params.solver import SolverSettings

FORMAT_VERSION = 1
SOLVER_FILE = "solver.json"


def save_solver(solver: JigsawSolver, directory: Path) -> None:
    """Write the weights and settings of `solver` to `directory`."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "weights_sha256": write_weights(solver.state_dict(), directory),
        "patch_size": solver.patch_size,
        "settings": solver.settings.model_dump(),
    }
    write_json(directory / SOLVER_FILE, metadata)


def load_solver(directory: Path, trust: bool = False) -> JigsawSolver:
    """Load the solver in `directory`, which is a solver's or a model's. `trust` lets a model's stored code run."""
    if (directory / MODEL_FILE).is_file() and isinstance(solver := load_model(directory, trust).solver, JigsawSolver):
        return solver
    if not (directory / SOLVER_FILE).is_file():
        raise UserError(
            f"{directory} contains no standalone jigsaw solver. Train one with `shuffletruffle train-solver`"
        )
    metadata = read_json(directory / SOLVER_FILE)
    try:
        require_supported_format(directory, metadata["format_version"], FORMAT_VERSION)
        with torch.random.fork_rng(devices=[]):
            solver = JigsawSolver(SolverSettings.model_validate(metadata["settings"]), metadata["patch_size"])
        solver.load_state_dict(safetensors.torch.load_file(check_weights(directory, metadata["weights_sha256"])))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{directory / SOLVER_FILE} is corrupt: it does not match the weights") from error
    return solver.eval().requires_grad_(False)
