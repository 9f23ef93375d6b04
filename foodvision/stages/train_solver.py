"""Train a jigsaw solver for the ViT's patch size, on the unshuffled training images."""

from pathlib import Path

from shuffletruffle.data.images import Images
from shuffletruffle.models.jigsaw.storage import save_solver
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.solving.training import create_solver_recipe, train_solver

PATCH_SIZE = 16


def main(dataset_directory: Path, output_directory: Path, *, steps: int, seed: int) -> None:
    images = Images.load(dataset_directory / "train.npz").data
    solver = train_solver(images, PATCH_SIZE, create_solver_recipe(len(images), steps), flip=True, seed=seed)
    with write_output(output_directory) as staging:
        save_solver(solver, staging)


if __name__ == "__main__":
    run(main)
