"""Train a new classification head on the cached features."""

from pathlib import Path

import safetensors.torch
import torch

from shuffletruffle.files import read_json
from shuffletruffle.foodvision.trainers import head_trainer
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.model_store import MODEL_FILE
from shuffletruffle.models.storage import load_model
from shuffletruffle.params.recipe import Recipe
from shuffletruffle.pipeline.stage import StageContext, run
from shuffletruffle.pipeline.train_job import Component, TrainingJob, run_training_job
from shuffletruffle.tracking.datasets import build_split_tags
from shuffletruffle.training.device import set_up_device


def main(
    backbone_directory: Path,
    features_path: Path,
    summary_path: Path,
    output_directory: Path,
    *,
    weights: str,
    recipe: Recipe,
    seed: int,
    context: StageContext,
) -> None:
    features = safetensors.torch.load_file(features_path)

    def build_model() -> Classifier:
        model = load_model(backbone_directory)
        torch.manual_seed(seed)
        model.head = torch.nn.Linear(features["train"].shape[1], len(model.classes))
        return model.to(set_up_device())

    summary = read_json(summary_path)
    split_tags = build_split_tags(**{split: sum(counts.values()) for split, counts in summary["counts"].items()})
    job = TrainingJob(
        "transfer",
        experiment="foodvision",
        context=context,
        data_files=[backbone_directory / MODEL_FILE, features_path, summary_path],
        has_public_data=summary["public"],
        params=recipe.model_dump() | {"weights": weights, "seed": seed},
        tags={"family": "attention", "variant": "plain", "profile": "full", "data": "photographs"} | split_tags,
        build_model=build_model,
        components={
            "classifier": Component(context.plan.digest, lambda model: head_trainer(model, features, recipe, seed))
        },
    )
    run_training_job(job, output_directory)


if __name__ == "__main__":
    run(main)
