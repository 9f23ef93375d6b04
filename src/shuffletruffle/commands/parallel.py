"""Training models in parallel: one job per GPU, or each job through a launcher such as `srun`."""

import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from shuffletruffle.commands.dvc_runner import run_dvc
from shuffletruffle.errors import UserError
from shuffletruffle.fork_server import PRELOAD_VARIABLE
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.preflight import count_training_flops
from shuffletruffle.training.cuda_devices import list_usable_gpus
from shuffletruffle.training.device import select_device
from shuffletruffle.workspace import LAUNCHER_VARIABLE

LOG_DIRECTORY = Path("logs")
Slot = dict[str, str]  # The environment variables that assign resources to one job.


def train_in_parallel(job_count: int, launcher: str) -> None:
    """Train the lineup, at most `job_count` models at a time, each through the command `launcher` if there is one.

    If a training fails, the other models are still trained and evaluated, and `UserError` is then raised.
    """
    slots = create_slots(job_count, launcher)
    free_slots: SimpleQueue[Slot] = SimpleQueue()
    for slot in slots:
        free_slots.put(slot)
    run_dvc("repro", "make_shuffled_tests")
    LOG_DIRECTORY.mkdir(exist_ok=True)

    names = sort_by_cost(PipelineConfig.read())
    with ThreadPoolExecutor(len(slots)) as pool:
        succeeded = dict(zip(names, pool.map(partial(run_train_stage, free_slots), names), strict=True))
    if failed_names := [name for name in names if not succeeded[name]]:
        if evaluate_stages := [f"evaluate@{name}" for name in names if succeeded[name]]:
            run_dvc("repro", *evaluate_stages)
        raise UserError(
            f"training failed for {', '.join(failed_names)}; see {LOG_DIRECTORY}/. The other models are saved"
        )


def run_train_stage(free_slots: SimpleQueue[Slot], name: str) -> bool:
    """Train the model `name` in one of `free_slots`, and return whether that succeeded."""
    slot = free_slots.get()
    log_path = LOG_DIRECTORY / f"{name}.log"
    environment = slot | {PRELOAD_VARIABLE: "0"}  # A fork server would save no time for a single stage.
    print(f"{name}: started, writing to {log_path}", flush=True)
    try:
        with log_path.open("wb") as file:
            run_dvc(
                "--wait-for-lock", "repro", "--single-item", f"train@{name}", environment=environment, log_file=file
            )
    except UserError:
        print(f"{name}: failed", flush=True)
        return False
    finally:
        free_slots.put(slot)
    print(f"{name}: done", flush=True)
    return True


def create_slots(job_count: int, launcher: str) -> list[Slot]:
    """Return a slot for each of up to `job_count` jobs, which run through `launcher` or, without one, on this host."""
    if not launcher:
        return create_local_slots(job_count, list_visible_gpus())
    try:
        program, *_ = shlex.split(launcher)
    except ValueError as error:
        raise UserError(f"the launcher {launcher!r} is not a valid command line") from error
    if not shutil.which(program):
        raise UserError(f"the launcher {program!r} is not on PATH")
    return [{LAUNCHER_VARIABLE: launcher}] * job_count


def list_visible_gpus() -> list[str]:
    """Return the GPUs that jobs may use, as values for CUDA_VISIBLE_DEVICES."""
    device = select_device()
    if device.type != "cuda":
        return []
    has_explicit_index = ":" in os.environ.get("SHUFFLETRUFFLE_DEVICE", "")
    indices = [device.index] if has_explicit_index else list_usable_gpus()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible_devices.split(",")[index] if visible_devices else str(index) for index in indices]


def create_local_slots(job_count: int, gpus: list[str]) -> list[Slot]:
    """Return up to `job_count` slots, each with one of `gpus` or, without any, an equal fraction of the CPU threads."""
    if gpus:
        return [{"CUDA_VISIBLE_DEVICES": gpu, "SHUFFLETRUFFLE_DEVICE": "cuda"} for gpu in gpus[:job_count]]
    return [{"OMP_NUM_THREADS": str(max(torch.get_num_threads() // job_count, 1))}] * job_count


def sort_by_cost(config: PipelineConfig) -> list[str]:
    """Return the lineup of `config` in descending order of training FLOPs."""
    return sorted(config.lineup, key=partial(count_training_flops, config), reverse=True)
