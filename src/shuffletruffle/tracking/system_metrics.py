"""A training's CPU and memory usage, for the UI's system metrics.

MLflow's own monitor is public only through its global active run, and logs nothing in the first ten seconds.
"""

import time

import psutil
import torch

from shuffletruffle.tracking.run_index import IndexedRun

MIN_INTERVAL_SECONDS = 5
BYTES_PER_MEGABYTE = 1e6


class SystemMonitor:
    """Logs samples to `run`. A sample's step is the number of seconds since the Unix time `started_at`."""

    def __init__(self, run: IndexedRun, started_at: float) -> None:
        self.run = run
        self.started_at = started_at
        self.next_sample_time = 0.0
        psutil.cpu_percent()  # Each later call returns the mean since the previous one.

    def log_sample(self) -> None:
        """Log the current usage, unless the previous sample is more recent than `MIN_INTERVAL_SECONDS`."""
        now = time.time()
        if now >= self.next_sample_time:
            self.next_sample_time = now + MIN_INTERVAL_SECONDS
            metrics = {f"system/{name}": round(value, 1) for name, value in measure_usage().items()}
            self.run.repository.log_batch(self.run.id, metrics, {}, step=round(now - self.started_at))


def measure_usage() -> dict[str, float]:
    memory = psutil.virtual_memory()
    usage = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": memory.used / BYTES_PER_MEGABYTE,
        "system_memory_usage_percentage": 100 * memory.used / memory.total,
        "process_memory_usage_megabytes": psutil.Process().memory_info().rss / BYTES_PER_MEGABYTE,
    }
    if torch.cuda.is_initialized():
        usage["gpu_memory_reserved_megabytes"] = torch.cuda.memory_reserved() / BYTES_PER_MEGABYTE
    return usage
