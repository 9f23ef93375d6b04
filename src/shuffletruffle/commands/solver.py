"""The `train-solver` and `unshuffle` commands, which use a jigsaw solver without a classifier."""

from pathlib import Path

from tabulate import tabulate

from shuffletruffle.models.jigsaw.storage import SOLVER_FILE, load_solver, save_solver
from shuffletruffle.models.model_store import MODEL_FILE, WEIGHTS_FILE
from shuffletruffle.models.references import resolve_model
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.solving.training import DEFAULT_STEPS, train_solver_on_directory
from shuffletruffle.solving.unshuffle import unshuffle_files


def train_and_save_solver(
    image_directory: Path,
    output_directory: Path,
    *,
    image_size: int,
    patch_size: int,
    steps: int | None,
    flip: bool,
    seed: int,
) -> None:
    """Train a jigsaw solver on the images in `image_directory`, and save it to `output_directory`."""
    output = OutputDirectory(output_directory, "solver")
    # `load_solver` would load a model in that directory instead of the solver.
    output.check_writable([SOLVER_FILE, WEIGHTS_FILE, MODEL_FILE])
    steps = steps or DEFAULT_STEPS
    solver = train_solver_on_directory(image_directory, image_size, patch_size, steps, flip=flip, seed=seed)
    with output.write() as staging:
        save_solver(solver, staging)
    print(f"The solver is in {output_directory}")


def unshuffle_and_report(solver_path: Path, image_paths: list[Path], output_directory: Path, *, trust: bool) -> None:
    """Restore the images in `image_paths` to `output_directory` with the solver at `solver_path`, and print a table."""
    solver = load_solver(resolve_model(solver_path), trust)
    results = unshuffle_files(solver, image_paths, output_directory)
    rows = [[input_path, output_path, f"{confidence:.0%}"] for input_path, output_path, confidence in results]
    print(tabulate(rows, ["image", "restored", "confidence"], disable_numparse=True))
