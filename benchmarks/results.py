"""Reading and writing results/: results/<profile>/<device>/<model>.json, and results/speed/ for the benchmarks."""

from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.hardware import describe_hardware
from benchmarks.timing import Row
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.metrics import compute_metrics, compute_percent
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.predictions import Predictions
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.data.images import Images
from shuffletruffle.files import read_json, write_json
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.device import get_training_dtype, select_device
from shuffletruffle.training.loop import History

RESULTS_DIRECTORY = Path("results")
BENCHMARK_DIRECTORY = RESULTS_DIRECTORY / "speed"
DEVICE_TITLES = {"cuda": "GPU", "mps": "Apple GPU", "cpu": "CPU"}
MAIN_PERTURBATIONS = (CLEAN, "p16", "p8")  # The order of an entry's `accuracies`. `finer` holds all others.
Entries = dict[str, dict[str, Any]]  # The content of each model's file, by model name.


@dataclass(frozen=True)
class EvaluatedModel:
    config: TrainingConfig
    model: Classifier
    histories: dict[str, History]  # By component: "classifier" or "solver".
    validation_accuracy: float
    test_set: Images
    predictions: Predictions


def record_model(profile: str, name: str, evaluated: EvaluatedModel, command: str) -> dict[str, Any]:
    """Write and return the entry of the model `name`, which `command` trained under `profile`."""
    model = evaluated.model
    metrics = compute_metrics(evaluated.predictions)
    accuracies = {perturbation: round(values["accuracy"], 2) for perturbation, values in metrics.items()}
    seconds = {
        component: sum(epoch["seconds"] for epoch in history) for component, history in evaluated.histories.items()
    }
    entry = {
        "accuracies": [accuracies[perturbation] for perturbation in MAIN_PERTURBATIONS],
        "finer": {key: accuracy for key, accuracy in accuracies.items() if key not in MAIN_PERTURBATIONS},
        "acc_val": evaluated.validation_accuracy,
        "restored": round(metrics[CLEAN]["restored"], 2) if model.solver else None,
        "train_seconds": round(sum(seconds.values())),
        "solver_seconds": round(seconds.get("solver", 0)),
        "epochs": evaluated.config.model.epochs,
        "seed": evaluated.config.seed,
        "hardware": describe_hardware(),
        "command": command,
    }
    if model.blueprint.mirror:
        entry["without_mirror"] = compute_accuracy_without_mirror(model, evaluated.test_set)
    write_json(RESULTS_DIRECTORY / profile / model.mean.device.type / f"{name}.json", entry)
    return entry


def compute_accuracy_without_mirror(model: Classifier, test_set: Images) -> float:
    single_view_model = copy(model)
    single_view_model.blueprint = model.blueprint.model_copy(update={"mirror": False})
    predictions = evaluate_model(single_view_model, {CLEAN: test_set}, Protocol())
    return round(compute_percent(predictions.clean.correct), 2)


def read_model_entries(profile: str, names: list[str]) -> dict[str, Entries]:
    """Return the recorded entries of the models `names` under `profile`, by device title. GPUs come first."""
    entries_by_device = {}
    for device_type, title in DEVICE_TITLES.items():
        paths = {name: RESULTS_DIRECTORY / profile / device_type / f"{name}.json" for name in names}
        if entries := {name: read_json(path) for name, path in paths.items() if path.exists()}:
            entries_by_device[title] = entries
    return entries_by_device


def record_benchmark(name: str, rows: list[Row], command: str) -> None:
    """Write the `rows` that `command` measured for the benchmark `name`. Each device and precision has its own file."""
    device = select_device()
    dtype_name = str(get_training_dtype(device)).removeprefix("torch.")
    path = BENCHMARK_DIRECTORY / f"{name}-{device.type}-{dtype_name}.json"
    write_json(path, {"command": command, "hardware": describe_hardware(), "rows": rows})


def read_benchmark_records(name: str) -> list[dict[str, Any]]:
    """Return what `record_benchmark` wrote for the benchmark `name`, which may be nothing."""
    return [read_json(path) for path in sorted(BENCHMARK_DIRECTORY.glob(f"{name}-*.json"))]
