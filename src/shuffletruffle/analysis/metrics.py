"""Metrics of a model's predictions. Each is a column of audit.csv."""

import math
import re
import statistics
from collections.abc import Callable

import numpy as np

from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.predictions import PredictionArrays, Predictions
from shuffletruffle.analysis.statistics import estimate_accuracy
from shuffletruffle.errors import UserError
from shuffletruffle.plugins import import_plugin

CALIBRATION_BIN_COUNT = 15
Metric = Callable[[PredictionArrays], float]


def compute_percent(flags: np.ndarray) -> float:
    """Return the percentage of `flags` that are true, or NaN if the array is empty."""
    return 100 * float(flags.mean()) if len(flags) else math.nan


def compute_calibration_error(arrays: PredictionArrays) -> float:
    """Return the expected calibration error of `arrays` in percent, over equal bins that include their upper edge."""
    confidence = arrays.confidence.astype(float)
    bins = np.ceil(confidence * CALIBRATION_BIN_COUNT).clip(1, CALIBRATION_BIN_COUNT).astype(int)
    return 100 * float(np.abs(np.bincount(bins, arrays.correct - confidence)).sum()) / len(bins)


def compute_class_accuracies(arrays: PredictionArrays) -> dict[int, float]:
    """Return the accuracy in percent by class index, for each class that has images in `arrays`."""
    image_counts = np.bincount(arrays.expected)
    correct_counts = np.bincount(arrays.expected, arrays.correct)
    return {int(label): 100 * correct_counts[label] / image_counts[label] for label in np.flatnonzero(image_counts)}


def compute_mean_class_accuracies(draws: list[PredictionArrays]) -> dict[int, float]:
    """Return the mean of `compute_class_accuracies` over `draws`."""
    accuracies = list(map(compute_class_accuracies, draws))
    return {label: statistics.fmean(by_class[label] for by_class in accuracies) for label in accuracies[0]}


# Each is a function of one draw, and is averaged over the draws. The first table's need labels.
ACCURACY_METRICS: dict[str, Metric] = {
    "accuracy": lambda arrays: compute_percent(arrays.correct),
    "balanced_accuracy": lambda arrays: float(np.mean(list(compute_class_accuracies(arrays).values()))),
    "majority_rate": lambda arrays: 100 * np.bincount(arrays.expected).max() / len(arrays.expected),
    "accuracy_moved": lambda arrays: compute_percent(arrays.correct[arrays.moved]),
    "loss": lambda arrays: float(arrays.loss.mean(dtype=float)),
    "top5": lambda arrays: compute_percent(arrays.rank < 5),
    "ece": compute_calibration_error,
}
METRICS: dict[str, Metric] = {
    "images": lambda arrays: len(arrays.predicted),
    **ACCURACY_METRICS,
    "changed": lambda arrays: compute_percent(arrays.changed),
    "images_moved": lambda arrays: int(arrays.moved.sum()),
    "restored": lambda arrays: compute_percent(arrays.restored),
    "embedding_shift": lambda arrays: float(arrays.shift.mean(dtype=float)),
    "embedding_cosine": lambda arrays: float(arrays.cosine.mean(dtype=float)),
}
# The library's columns of audit.csv, in order. Those that `METRICS` lacks depend on more than one draw.
COLUMNS = [
    *("images", "accuracy", "low", "high", "balanced_accuracy", "majority_rate", "accuracy_moved", "loss", "changed"),
    *("images_moved", "restored", "embedding_shift", "embedding_cosine"),
    *("top5", "ece", "relative_accuracy", "accuracy_std", "draws"),
]


def load_metrics() -> tuple[dict[str, Metric], list[str]]:
    """Return the library's metrics and those of plugins/metrics.py, and the names of those that need labels."""
    plugin = import_plugin("metrics")
    accuracy_metrics = getattr(plugin, "ACCURACY_METRICS", {})
    plugin_metrics = getattr(plugin, "METRICS", {}) | accuracy_metrics
    if duplicates := sorted(plugin_metrics.keys() & {"model", "test", *COLUMNS}):
        raise UserError(f"plugins/metrics.py: audit.csv already has the column {duplicates[0]!r}. Rename the metric")
    return METRICS | plugin_metrics, [*ACCURACY_METRICS, *accuracy_metrics]


def compute_metrics(predictions: Predictions) -> dict[str, dict[str, float]]:
    """Return the metrics of `predictions` by perturbation and metric name. A metric that does not apply is NaN."""
    metrics, names_needing_labels = load_metrics()
    undefined_names = [] if predictions.labelled else list(names_needing_labels)
    if not predictions.classes:
        undefined_names.append("changed")
    rows = {}
    for test, draws in predictions.draws.items():
        row = dict.fromkeys(COLUMNS, math.nan) | {"draws": len(draws)}
        for name, metric in metrics.items():
            row[name] = math.nan if name in undefined_names else average_draws([metric(arrays) for arrays in draws])
        rows[test] = row | summarize_accuracy(predictions, test) if predictions.labelled else row
    return rows


def average_draws(values: list[float]) -> float:
    """Return the mean of the `values` that are defined. Equal values keep their type and every bit."""
    defined = [value for value in values if not math.isnan(value)] or values
    return defined[0] if len(set(defined)) == 1 else statistics.fmean(defined)


def summarize_accuracy(predictions: Predictions, test: str) -> dict[str, float]:
    """Return the interval of the accuracy under `test`, its ratio to the clean one, and its spread over the draws."""
    estimate = estimate_accuracy(predictions.get_correct_flags(test))
    clean_accuracy = compute_percent(predictions.clean.correct)
    return {
        "low": estimate.low,
        "high": estimate.high,
        "relative_accuracy": estimate.value / clean_accuracy if clean_accuracy else math.nan,
        "accuracy_std": compute_score_spread(predictions, test),
    }


def compute_score_spread(predictions: Predictions, test: str) -> float:
    """Return the sample standard deviation of the accuracy over the draws of `test`, or NaN without repeats."""
    accuracies = [compute_percent(arrays.correct) for arrays in predictions.draws[test]]
    if predictions.repeats == 1:
        return math.nan
    return statistics.stdev(accuracies) if len(accuracies) > 1 else 0.0


def build_table_row(predictions: Predictions, tests: list[str]) -> dict[str, float]:
    """Return the rounded accuracy and loss of `predictions` for each of `tests`, as a row for `dvc metrics show`.

    A test with several draws also gets `std_*`, the standard deviation of its accuracy.
    """
    metrics = compute_metrics(predictions)
    row = {f"acc_{test}": round(metrics[test]["accuracy"], 2) for test in tests}
    row |= {f"loss_{test}": round(metrics[test]["loss"], 4) for test in tests}
    return row | {
        f"std_{test}": round(metrics[test]["accuracy_std"], 2) for test in tests if metrics[test]["draws"] > 1
    }


def build_mlflow_metrics(predictions: Predictions) -> dict[str, float]:
    """Return the MLflow metrics of `predictions`. `gap_*` is the accuracy that a perturbation costs, in points."""
    metrics = compute_metrics(predictions)
    tests = [test for test in metrics if test != CLEAN]
    if not predictions.classes:
        row = {f"embedding_shift_{test}": round(metrics[test]["embedding_shift"], 4) for test in tests}
    elif not predictions.labelled:
        row = {f"changed_{test}": round(metrics[test]["changed"], 2) for test in tests}
    else:
        row = build_table_row(predictions, list(metrics))
        row |= {f"gap_{test}": round(row["acc_clean"] - row[f"acc_{test}"], 2) for test in tests}
        row |= {f"{name}_{test}": round(metrics[test][name], 2) for name in ("top5", "ece") for test in metrics}
    return {format_metric_key(key): value for key, value in row.items()}


def format_metric_key(key: str) -> str:
    """Return `key` without the characters that MLflow rejects in a metric's name, such as the `+` of a composition."""
    return re.sub(r"[^\w\-. ]|(?<=\.)\.", "_", key.replace("+", "_then_"))
