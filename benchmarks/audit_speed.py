"""`audit` against a conventional evaluation script, on FoodVision's test images."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.foodvision_data import list_test_images
from benchmarks.timing import Row, measure_in_subprocess
from shuffletruffle.analysis.perturbations import CLEAN, Perturbation
from shuffletruffle.auditing.audit import run_audit
from shuffletruffle.auditing.options import AuditOptions
from shuffletruffle.models.external.config import ModelOptions
from shuffletruffle.training.device import disable_malloc_trim, get_training_dtype, select_device

MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k"]
PERTURBATIONS = [CLEAN, "g2", "g4", "g7", "g14"]
BASELINE_BATCH_SIZE = 64
OVERHEAD_COPY_COUNT = 8
CLOCKS = {
    "main thread, ms": time.thread_time,
    "all threads, ms": time.process_time,
    "wall clock, ms": time.perf_counter,
}
DEVICE = select_device()


@contextmanager
def link_test_images(copy_count: int = 1) -> Iterator[Path]:
    """Yield a flat directory of the images, in which they have no labels, and both sides read them in one order."""
    with TemporaryDirectory() as directory:
        for index, path in enumerate(list_test_images() * copy_count):
            Path(directory, f"{index:05}.jpg").symlink_to(path.resolve())
        yield Path(directory)


def measure_audit() -> Iterator[Row]:
    """Yield a row per model, and a second one with `--bf16` where the device supports it."""
    with link_test_images() as directory:
        for model_name in MODELS:
            yield from compare_with_baseline(model_name, directory)


def measure_overhead() -> Iterator[Row]:
    """Yield the CPU time per image of `audit` and of the baseline, for a model that does nothing."""
    timm_model = timm.create_model(MODELS[0])
    config = resolve_model_data_config(timm_model)
    model_options = ModelOptions(size=224, resize=235, interpolation="bicubic", mean=config["mean"], std=config["std"])
    disable_malloc_trim()
    with link_test_images(OVERHEAD_COPY_COUNT) as directory:
        image_count = len(list(directory.iterdir()))
        scripts: dict[str, Callable[[], Any]] = {
            "audit": partial(run_audit, ConstantModel(), directory, AuditOptions(PERTURBATIONS, model=model_options)),
            "baseline": partial(run_baseline, ConstantModel(), config, directory),
        }
        for name, script in scripts.items():
            script()  # Imports and caches are not timed.
            start_times = {title: clock() for title, clock in CLOCKS.items()}
            script()
            elapsed = {title: clock() - start_times[title] for title, clock in CLOCKS.items()}
            yield {"script": name} | {title: round(1000 * value / image_count, 2) for title, value in elapsed.items()}


class ConstantModel(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return torch.arange(1000.0, device=images.device).repeat(len(images), 1)


def compare_with_baseline(model_name: str, directory: Path) -> Iterator[Row]:
    timm.create_model(model_name, pretrained=True)  # Downloads the weights outside the timed sections.
    baseline = measure_in_subprocess(predict_with_baseline, model_name, directory)
    has_bf16 = get_training_dtype(DEVICE) == torch.bfloat16
    for bf16 in [False, True] if has_bf16 else [False]:
        ours = measure_in_subprocess(predict_with_audit, model_name, directory, bf16)
        yield {
            "model": f"{model_name}, bf16" if bf16 else model_name,
            "seconds": round(ours.seconds, 1),
            "baseline seconds": round(baseline.seconds, 1),
            "speedup": round(baseline.seconds / ours.seconds, 2),
            "predictions that differ": f"{(ours.result != baseline.result).sum()} of {baseline.result.size}",
            "GB": ours.peak_gigabytes,
            "baseline GB": baseline.peak_gigabytes,
        }


def predict_with_audit(model_name: str, directory: Path, bf16: bool) -> np.ndarray:
    """Return the predicted classes, of shape (perturbations, images)."""
    disable_malloc_trim()  # The `audit` command does this too.
    (result,) = run_audit(f"timm:{model_name}", directory, AuditOptions(PERTURBATIONS, bf16=bf16)).results
    return np.stack([predictions.predicted for (predictions,) in result.predictions.draws.values()])


class PerturbedDataset(Dataset[Tensor]):
    """timm's transforms, with the library's perturbation after the crop so that the predictions are comparable."""

    def __init__(self, directory: Path, timm_transforms: list[object], perturbation: str) -> None:
        self.paths = sorted(directory.iterdir())
        self.perturbation = perturbation
        self.resize_and_crop = transforms.Compose(timm_transforms[:2])
        self.normalize = transforms.Compose(timm_transforms[2:])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = Image.open(self.paths[index]).convert("RGB")
        pixels = np.array(self.resize_and_crop(image))
        if self.perturbation != CLEAN:
            checksum = zlib.crc32(image.tobytes())
            (pixels,) = Perturbation.parse(self.perturbation).apply(pixels[None], seed=0, keys=[checksum])
        return self.normalize(pixels)


def predict_with_baseline(model_name: str, directory: Path) -> np.ndarray:
    """Return the same array as `predict_with_audit`, from one DataLoader pass per perturbation."""
    model = timm.create_model(model_name, pretrained=True).eval().to(DEVICE)
    return run_baseline(model, resolve_model_data_config(model), directory)


@torch.no_grad()
def run_baseline(model: nn.Module, data_config: dict[str, Any], directory: Path) -> np.ndarray:
    timm_transforms = create_transform(**data_config).transforms
    worker_count = 0 if DEVICE.type == "cpu" else len(os.sched_getaffinity(0))
    predictions = []
    for perturbation in PERTURBATIONS:
        dataset = PerturbedDataset(directory, timm_transforms, perturbation)
        loader = DataLoader(dataset, BASELINE_BATCH_SIZE, num_workers=worker_count)
        predictions.append(torch.cat([model(images.to(DEVICE)).argmax(1).cpu() for images in loader]))
    return np.stack(predictions)
