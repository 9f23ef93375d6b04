"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all, and records their tables in results/speed/."""

import os
import sys
from pkgutil import resolve_name

from tabulate import tabulate

from benchmarks.hardware import describe_hardware
from benchmarks.results import record_benchmark
from shuffletruffle.errors import UserError, exit_with_message
from shuffletruffle.startup import configure_logging

# Each function yields the rows of a table. Its module is imported on demand, so that `epochs` and `airbench` run
# without DVC and MLflow.
BENCHMARKS = {
    "epochs": "epochs:measure_study_models",
    "sizes": "epochs:measure_other_sizes",
    "airbench": "airbench:compare_recipes",
    "start-up": "startup:measure_fork_server",
    "waits": "command_latency:measure_latencies",
    "restore": "mlflow_restore:measure_large_project",
    "tuning": "tuning:measure_trial_overhead",
    "photographs": "image_loading:measure_image_loading",
    "audit": "audit_speed:measure_audit",
    "overhead": "audit_speed:measure_overhead",
    "streaming": "streaming:measure_sources",
    "solver": "jigsaw_solver:measure_latency",
    "damage": "jigsaw_solver:measure_robustness",
    "transfer": "transfer:measure_transfer",
    "imagenet": "imagenet:measure_imagenet",
    "reliance": "imagenet:measure_reliance",
}
PRINTED_ONLY = {"sizes", "waits", "transfer"}
# These change the measurements, so the recorded command includes those that are set.
RECORDED_VARIABLES = ["ROUNDS", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS"]


def run_benchmark(name: str) -> None:
    rows = []
    for row in resolve_name(f"benchmarks.{BENCHMARKS[name]}")():
        print(", ".join(f"{column}: {value}" for column, value in row.items()), file=sys.stderr, flush=True)
        rows.append(row)
    print(f"\n{name} on {describe_hardware()}\n{tabulate(rows, 'keys')}\n", flush=True)
    if name not in PRINTED_ONLY:
        assignments = "".join(f"{key}={os.environ[key]} " for key in RECORDED_VARIABLES if key in os.environ)
        record_benchmark(name, rows, f"{assignments}make bench PARTS={name}")


def main(names: list[str]) -> None:
    if unknown_names := [name for name in names if name not in BENCHMARKS]:
        raise UserError(f"unknown benchmark {unknown_names[0]!r} in PARTS; choose from {', '.join(BENCHMARKS)}")
    os.environ.pop("MLFLOW_TRACKING_URI", None)  # Keeps the benchmarks' runs off the user's tracking server.
    for name in names:
        run_benchmark(name)


if __name__ == "__main__":
    configure_logging()
    with exit_with_message():
        main(sys.argv[1:] or list(BENCHMARKS))
