"""Train a ViT from random weights."""

from pathlib import Path

import torch

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.files import list_files
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier, apply_in_chunks
from shuffletruffle.models.kinds.vit import ViT
from shuffletruffle.params.recipe import Recipe
from shuffletruffle.pipeline.stage import StageContext, run
from shuffletruffle.pipeline.train_job import Component, TrainingJob, run_training_job
from shuffletruffle.tracking.datasets import build_split_tags
from shuffletruffle.training.device import set_up_device
from shuffletruffle.training.loop import Trainer, TrainingTask
from shuffletruffle.training.memory import count_micro_batches
from shuffletruffle.training.objectives import create_classification_objective, score_logits


def main(
    dataset_directory: Path,
    output_directory: Path,
    *,
    weights: str,
    size: str,
    network: ViT,
    recipe: Recipe,
    seed: int,
    context: StageContext,
) -> None:
    dataset = Dataset.load(dataset_directory)

    def build_model() -> Classifier:
        torch.manual_seed(seed)
        inputs = PREPROCESSING[weights].create_inputs(dataset.classes, dataset.framing)
        return Classifier(Blueprint(inputs=inputs, network=network)).to(set_up_device())

    split_tags = build_split_tags(**{split: len(images) for split, images in dataset.splits.items()})
    job = TrainingJob(
        "scratch",
        experiment="foodvision",
        context=context,
        data_files=list(list_files(dataset_directory).values()),
        has_public_data=dataset.is_public,
        params=recipe.model_dump() | {"network": network.model_dump(), "seed": seed, "framing": weights},
        tags={"family": network.family, "variant": "plain", "profile": size, "data": "photographs"} | split_tags,
        build_model=build_model,
        components={
            "classifier": Component(context.plan.digest, lambda model: create_trainer(model, dataset, recipe, seed))
        },
    )
    run_training_job(job, output_directory)


def create_trainer(model: Classifier, dataset: Dataset, recipe: Recipe, seed: int) -> Trainer:
    """There is no validation set. The test set is scored only for the curves, and the last epoch's weights are kept."""
    device = model.mean.device
    test_images, test_labels = as_tensors(dataset.test, device)
    task = TrainingTask(
        "scratch",
        model,
        create_classification_objective(model.compute_logits, recipe.label_smoothing),
        *as_tensors(dataset.train, device),
        class_count=len(model.classes),
        validate=lambda: score_logits(apply_in_chunks(model.compute_logits, test_images), test_labels, "test_"),
        micro_batch_count=count_micro_batches("scratch", model, min(recipe.batch_size, len(dataset.train)), device),
    )
    return Trainer(task, recipe, seed)


if __name__ == "__main__":
    run(main)
