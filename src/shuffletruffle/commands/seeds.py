"""The `seeds` command, which runs a DVC experiment for each of several training seeds."""

import csv
import io
import json
import time
from pathlib import Path

from tabulate import tabulate

from shuffletruffle.commands.dvc_runner import run_temporary_experiment
from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.pipeline.experiments import Experiment, MetricsByModel
from shuffletruffle.report.seeds import summarize_seeds, write_seed_summary


def run_seeds(seeds: list[int]) -> None:
    """Run a DVC experiment for each of `seeds`, and print and save each metric's mean and standard deviation."""
    project = require_project_root()
    if len(seeds) < 2 or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
        raise UserError(f"expected two or more different seeds from 0 to 4294967295, got {seeds}")

    start_time = time.strftime("%Y%m%d-%H%M%S")
    experiments = [run_temporary_experiment(project, f"seed-{seed}-{start_time}", [f"seed={seed}"]) for seed in seeds]
    run_settings = json.loads(experiments[0].read_file("plans/report.json"))["settings"]["run_settings"]
    plot_directory = Path("plots", run_settings["profile"])
    summary = summarize_seeds([read_all_metrics(experiment, plot_directory) for experiment in experiments])
    output_directory = plot_directory / "seeds"
    with OutputDirectory(output_directory, "seeds").write() as staging:
        write_seed_summary(summary, len(experiments), run_settings["data"]["image_size"], staging)

    rows = [
        {"model": name} | {metric: format_mean_std(metric, mean, std) for metric, (mean, std) in statistics.items()}
        for name, statistics in summary.items()
    ]
    print(f"\nMean ± standard deviation over {len(experiments)} seeds: {', '.join(map(str, seeds))}")
    print(f"{tabulate(rows, 'keys')}\n\nThe table and its charts are in {output_directory}.")


def read_all_metrics(experiment: Experiment, plot_directory: Path) -> MetricsByModel:
    """Return the metrics of `experiment`, with the accuracy under every test from its report in `plot_directory`."""
    metrics = experiment.read_metrics(experiment.commit)
    audit_table = experiment.read_file(f"{plot_directory.as_posix()}/report/audit.csv").decode()
    for row in csv.DictReader(io.StringIO(audit_table)):
        metrics[row["model"]].setdefault(f"acc_{row['test']}", round(float(row["accuracy"]), 2))
    return {
        name: dict(sorted(row.items(), key=lambda item: not item[0].startswith("acc"))) for name, row in metrics.items()
    }


def format_mean_std(metric: str, mean: float, std: float) -> str:
    digits = 3 if metric.startswith("loss") else 2
    return f"{mean:.{digits}f} ± {std:.{digits}f}"
