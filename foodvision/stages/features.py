"""Run the frozen backbone once on every image that the later stages need."""

from pathlib import Path

import safetensors.torch
import torch

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.foodvision.attention import class_token_attention, spread_over
from shuffletruffle.foodvision.features import extract_features
from shuffletruffle.foodvision.pretrained import pretrained_classifier
from shuffletruffle.models.jigsaw.storage import load_solver
from shuffletruffle.models.storage import save_model
from shuffletruffle.pipeline.stage import run, write_output
from shuffletruffle.solving.invariance import attach_solver
from shuffletruffle.training.device import set_up_device

from .cached_embeddings import embed_test_set


def main(
    dataset_directory: Path,
    solver_directory: Path,
    backbone_directory: Path,
    features_file: Path,
    test_embeddings_file: Path,
    *,
    weights: str,
    tests: list[str],
    seed: int,
    attention_images: int,
) -> None:
    """The head trains on `features_file` alone, so other `tests` or another solver do not retrain it."""
    dataset = Dataset.load(dataset_directory)
    torch.manual_seed(0)  # The head is a placeholder here, but its weights are hashed.
    model = pretrained_classifier(weights, dataset.classes, dataset.framing).to(set_up_device())
    with write_output(backbone_directory) as staging:
        save_model(model, staging)
    safetensors.torch.save_file(extract_features(model, dataset), features_file)

    embeddings = embed_test_set(model, dataset.test, tests, seed)
    embeddings |= embed_test_set(attach_solver(model, load_solver(solver_directory)), dataset.test, tests, seed)
    embeddings["attention"] = class_token_attention(model, spread_over(dataset.test, attention_images))
    safetensors.torch.save_file(embeddings, test_embeddings_file)


if __name__ == "__main__":
    run(main)
