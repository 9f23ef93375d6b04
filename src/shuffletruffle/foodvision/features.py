"""The frozen backbone's features, which are computed once and then reused in every epoch."""

import torch
from torch import Tensor

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.training.classifier import precompute_features


@torch.no_grad()
def extract_features(model: Classifier, dataset: Dataset) -> dict[str, Tensor]:
    """Return the features of `dataset` under `model`, as `train` and `test`, with `train_labels` and `test_labels`."""
    train_images, train_labels = as_tensors(dataset.train, model.mean.device)
    test_images, test_labels = as_tensors(dataset.test)
    return {
        "train": precompute_features(model, train_images).cpu(),
        "test": model.embed(test_images).cpu(),  # In fp32, so that scores match those of `shuffletruffle.load`.
        "train_labels": train_labels.cpu(),
        "test_labels": test_labels,
    }
