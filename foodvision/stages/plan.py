"""Check params.yaml, and write down what every other stage is to do."""

from typing import Any

from dvc.repo import Repo

from shuffletruffle.pipeline.planning import PipelinePlans, run_planner
from shuffletruffle.pipeline.plans import create_plan
from shuffletruffle.workspace import PACKAGE

from .config import FoodVisionConfig

STAGES_WITH_DIRECTORIES = ["prepare", "train_scratch", "train_solver", "features", "train_head", "evaluate"]


def create_plans(_: Repo) -> PipelinePlans:
    config = FoodVisionConfig.read()
    weights = {"weights": config.weights}
    tests = {"tests": [f"p{size}" for size in config.patch_sizes], "seed": config.shuffle_seed}
    scratch = {
        "size": config.scratch.size,
        "network": config.scratch.sized_network.model_dump(),
        "recipe": config.scratch.recipe.model_dump(),
        "seed": config.seed,
    }
    settings: dict[str, dict[str, Any]] = {
        "fetch": {},
        "prepare": weights | config.holdout.model_dump(),
        "train_scratch": weights | scratch,
        "train_solver": {"steps": config.solver_steps, "seed": config.seed},
        "features": weights | tests | {"attention_images": config.attention_images},
        "train_head": weights | {"recipe": config.head.model_dump(), "seed": config.seed},
        "evaluate": tests,
    }
    vit_file = PACKAGE / "models/kinds/vit.py"  # Loading a model finds it by name, and not by an import.
    extra_files = {"train_head": [vit_file], "evaluate": [vit_file]}
    plans = {stage: create_plan(stage, values, *extra_files.get(stage, [])) for stage, values in settings.items()}
    return PipelinePlans(plans)


if __name__ == "__main__":
    run_planner(create_plans, STAGES_WITH_DIRECTORIES)
