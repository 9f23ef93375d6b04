"""Transfer learning on cached features, against a conventional loop that runs the frozen backbone in every epoch."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.conventional import PilDataset
from benchmarks.foodvision_data import FOODVISION_PARAMS_FILE, load_dataset
from benchmarks.timing import Row
from foodvision.stages.config import FoodVisionConfig
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.foodvision.features import extract_features
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.foodvision.pretrained import load_published_model, pretrained_classifier
from shuffletruffle.foodvision.trainers import head_trainer
from shuffletruffle.training.device import set_up_device

WEIGHTS = "timm"


def measure_transfer() -> Iterator[Row]:
    """Yield one row. Every baseline epoch does the same work, so its total is extrapolated from one epoch."""
    params = FoodVisionConfig.read(FOODVISION_PARAMS_FILE)
    device = set_up_device()
    dataset = load_dataset(params, WEIGHTS)
    model = pretrained_classifier(WEIGHTS, dataset.classes).to(device)

    start_time = time.perf_counter()
    head_trainer(model, extract_features(model, dataset), params.head, params.seed).fit()
    our_seconds = time.perf_counter() - start_time
    baseline_epoch_seconds = time_baseline_epoch(dataset, params, device)
    yield {
        "features and head, s": round(our_seconds, 1),
        "baseline s/epoch": round(baseline_epoch_seconds, 1),
        "epochs": params.head.epochs,
        "speedup": round(params.head.epochs * baseline_epoch_seconds / our_seconds, 1),
    }


def time_baseline_epoch(dataset: Dataset, params: FoodVisionConfig, device: torch.device) -> float:
    """Return the seconds of one training epoch and one pass over the test split."""
    model = load_published_model(WEIGHTS).requires_grad_(False)
    model.head = head = torch.nn.Linear(768, len(dataset.classes))
    model.to(device)
    optimizer = torch.optim.Adam(head.parameters(), params.head.lr)
    preprocessing = PREPROCESSING[WEIGHTS]
    normalization = [transforms.ToTensor(), transforms.Normalize(preprocessing.mean, preprocessing.std)]
    start_time = time.perf_counter()
    for split in (dataset.train, dataset.test):
        for images, labels in DataLoader(PilDataset(split, normalization), params.head.batch_size, shuffle=True):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = F.cross_entropy(model(images.to(device)), labels.to(device))
            if split is dataset.train:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()  # Synchronizes with the device, as logging the loss would.
    return time.perf_counter() - start_time
