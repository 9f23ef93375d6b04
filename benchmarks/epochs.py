"""The epoch time of the library's training loop against that of the conventional one.

Each loop runs in a worker process of its own, so that its peak memory is measured separately.
"""

__lazy_modules__ = ["torch.utils.benchmark"]  # Needed only on a GPU. Importing it would add to the peak memory.

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.benchmark import Timer

from benchmarks.conventional import BaselineSettings, ConventionalTrainer
from benchmarks.timing import Row, read_peak_gigabytes
from shuffletruffle.data.images import Images
from shuffletruffle.params.base import read_yaml
from shuffletruffle.params.inputs import Framing, Inputs
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.training.acceleration import count_flops_per_image
from shuffletruffle.training.classifier import create_classifier_trainer
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.device import get_training_dtype, select_device, set_up_device
from shuffletruffle.workspace import get_workspace

INPUTS = Inputs(framing=Framing(size=32, resize=32), mean=[0.5] * 3, std=[0.29] * 3, classes=list("0123456789"))
ROUNDS = int(os.environ.get("ROUNDS", "3"))
STUDY_IMAGE_COUNT = 40_000
# Whole epochs would take days on a CPU, so it uses these (images per epoch, batch size), by model family.
CPU_EPOCH_SIZES = {"fc": (4096, 1024), "cnn": (4096, 128), "attention": (128, 128)}
# In shorter epochs, which are those of the attention models on a CPU, the time to load data is negligible.
MIN_IMAGES_FOR_WORKERS = 1000
DEVICE = select_device()


@dataclass(frozen=True)
class Workload:
    label: str
    config: TrainingConfig
    image_count: int  # Training images per epoch.


def create_workload(name: str, label_suffix: str = "", data_factor: int = 1, **overrides: Any) -> Workload:
    """Return the model `name` under the `full` profile with `overrides`, on `data_factor` times as many images."""
    params = read_yaml(get_workspace() / "params.yaml") | {"profile": "full", "lineup": [name]}
    profile_row = params["profiles"]["full"]["models"][name]
    image_count = STUDY_IMAGE_COUNT
    if DEVICE.type == "cpu":
        family = PipelineConfig.parse(params).get_training_config(name).model.network.family
        image_count, profile_row["batch_size"] = CPU_EPOCH_SIZES[family]
    profile_row |= overrides
    params["gap_images"] = image_count // 40  # The same fraction of the validation split as in the study.
    config = PipelineConfig.parse(params).get_training_config(name)
    return Workload(f"{name}{label_suffix}", config, image_count * data_factor)


class Worker:
    """The training loop of one worker process. It is class state, so that it persists between submitted calls."""

    run_epoch: Callable[[], object]

    @classmethod
    def set_up(cls, workload: Workload, baseline: BaselineSettings | None) -> tuple[float, int]:
        """Create the conventional loop or, if `baseline` is None, the library's, and run its first epoch.

        Returns the seconds that both took, and the model's FLOPs per image.
        """
        multiprocessing.set_start_method(None, force=True)  # The platform's default, as in a user's script.
        train, validation = generate_random_splits(workload.image_count)
        model = workload.config.build(INPUTS)
        start_time = time.perf_counter()
        if baseline is None:
            model.to(set_up_device())
            cls.run_epoch = create_classifier_trainer(workload.config, model, train, validation, "").run_epoch
        else:
            torch.backends.cudnn.benchmark = True
            model.to(DEVICE)
            cls.run_epoch = ConventionalTrainer(model, workload.config.model, train, validation, baseline).run_epoch
        cls.run_epoch()
        return time.perf_counter() - start_time, count_flops_per_image(model)

    @classmethod
    def time_epoch(cls) -> float:
        start_time = time.perf_counter()
        cls.run_epoch()  # Both loops end by reading a result, which synchronizes with the device.
        return time.perf_counter() - start_time

    @classmethod
    def release_loop(cls) -> float:
        """Release the loop, which ends its DataLoader workers, and return the peak memory in GB."""
        del cls.run_epoch
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_reserved() / 1e9
        return read_peak_gigabytes()


def generate_random_splits(train_count: int) -> tuple[Images, Images]:
    """Return `train_count` random training images, and a quarter as many validation images."""
    rng = np.random.default_rng(0)
    total_count = train_count * 5 // 4
    pixels = rng.integers(256, size=(total_count, 32, 32, 3), dtype=np.uint8)
    images = Images(pixels, rng.integers(10, size=total_count))
    return images[:train_count], images[train_count:]


class Timing(NamedTuple):
    median_seconds: float  # The first field, so that `min` selects the fastest.
    first_seconds: float  # The set-up and the first epoch.
    flops_per_image: int
    peak_gigabytes: float


def time_interleaved(workload: Workload, loops: list[BaselineSettings | None]) -> list[Timing]:
    """Time `ROUNDS` epochs of each of `loops` in round-robin order. None is the library's loop."""
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in loops]
        first_epochs = [
            pool.submit(Worker.set_up, workload, loop).result() for pool, loop in zip(pools, loops, strict=True)
        ]
        rounds = [[pool.submit(Worker.time_epoch).result() for pool in pools] for _ in range(ROUNDS)]
        timings = []
        for index, pool in enumerate(pools):
            median_seconds = statistics.median(round_seconds[index] for round_seconds in rounds)
            timings.append(Timing(median_seconds, *first_epochs[index], pool.submit(Worker.release_loop).result()))
        return timings


def list_baselines(workload: Workload) -> list[BaselineSettings]:
    """Return each combination of dtype and worker count to try. The main baseline's dtype comes first."""
    core_count = len(os.sched_getaffinity(0))
    if DEVICE.type != "cpu":
        return [BaselineSettings(max(core_count - 2, 2), get_training_dtype(DEVICE))]
    worker_counts = [0] if workload.image_count < MIN_IMAGES_FOR_WORKERS else [0, core_count]
    dtypes = dict.fromkeys([torch.float32, get_training_dtype(DEVICE)])
    return [BaselineSettings(worker_count, dtype) for dtype in dtypes for worker_count in worker_counts]


def compare_loops(workload: Workload) -> Row:
    baselines = list_baselines(workload)
    loops: list[BaselineSettings | None] = [None, *baselines]
    if DEVICE.type == "cpu":
        ours, *baseline_timings = time_interleaved(workload, loops)
    else:  # GPU memory may not hold several loops at once.
        ours, *baseline_timings = (time_interleaved(workload, [loop])[0] for loop in loops)
    # For each dtype, the baseline is credited with its fastest worker count.
    fastest: dict[torch.dtype, Timing] = {}
    for settings, timing in zip(baselines, baseline_timings, strict=True):
        fastest[settings.dtype] = min(timing, fastest.get(settings.dtype, timing))
    baseline = fastest.pop(baselines[0].dtype)

    row: Row = {
        "model": workload.label,
        "images": workload.image_count,
        "batch": workload.config.model.batch_size,
        "s/epoch": round(ours.median_seconds, 3),
        "baseline s/epoch": round(baseline.median_seconds, 3),
        "speedup": round(baseline.median_seconds / ours.median_seconds, 2),
    }
    if autocast := fastest.get(torch.bfloat16):
        row["speedup over bf16 autocast"] = round(autocast.median_seconds / ours.median_seconds, 2)
    row["set-up s"] = round(max(ours.first_seconds - ours.median_seconds, 0), 1)
    row["GB"] = round(ours.peak_gigabytes, 1)
    row["baseline GB"] = round(baseline.peak_gigabytes, 1)
    if DEVICE.type == "cuda":
        flops_per_second = ours.flops_per_image * workload.image_count / ours.median_seconds
        row["% of peak"] = round(100 * flops_per_second / measure_peak_flops())
    return row


def measure_peak_flops() -> float:
    """Return the FLOP/s that this GPU reaches on a large matrix product."""
    size = 8192
    matrix = torch.randn(size, size, dtype=get_training_dtype(DEVICE), device=DEVICE)
    return 2 * size**3 / Timer("m @ m", globals={"m": matrix}).timeit(20).mean


def measure_study_models() -> Iterator[Row]:
    """Yield a row for each model of the study, then the speedups' geometric mean and that of the whole study."""
    rows = []
    epoch_weights = []  # How many of the timed epochs equal each model's full training.
    for name in read_yaml(get_workspace() / "params.yaml")["lineups"]["study"]:
        workload = create_workload(name)
        rows.append(compare_loops(workload))
        epoch_weights.append(workload.config.model.epochs * STUDY_IMAGE_COUNT / workload.image_count)
        yield rows[-1]
    speedup_columns = [column for column in rows[0] if column.startswith("speedup")]
    means = {column: round(statistics.geometric_mean(row[column] for row in rows), 2) for column in speedup_columns}
    yield {"model": "geometric mean"} | means
    our_seconds = np.dot(epoch_weights, [row["s/epoch"] for row in rows])
    baseline_seconds = np.dot(epoch_weights, [row["baseline s/epoch"] for row in rows])
    yield {"model": "whole study", "speedup": round(float(baseline_seconds / our_seconds), 2)}


def measure_other_sizes() -> Iterator[Row]:
    """Yield rows for a batch size, widths and a data set size that the study does not use."""
    narrow_widths: dict[str, Any] = {"patch_widths": [307, 307, 154], "widths": [154, 77]}
    yield compare_loops(create_workload("plain_cnn", ", batch 80", batch_size=80))
    yield compare_loops(create_workload("n_attention", ", width 320", width=320, mlp_width=640, channels=160))
    yield compare_loops(create_workload("d_fc", ", widths × 0.3", **narrow_widths))
    yield compare_loops(create_workload("d_fc", ", widths × 0.3, data × 10", data_factor=10, **narrow_widths))
