"""The mean and standard deviation of metrics over training seeds, in the report's export formats."""

import statistics
from pathlib import Path

from shuffletruffle.analysis.drawing import save_figure
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.statistics import Estimate
from shuffletruffle.report.charts import Scores, draw_comparison
from shuffletruffle.report.exports import write_csv, write_latex
from shuffletruffle.report.families import group_families
from shuffletruffle.report.figures import group_models, list_curve_charts

Table = dict[str, dict[str, float]]  # By model and column, as `dvc metrics show` prints it.
Summary = dict[str, dict[str, tuple[float, float]]]  # The mean and standard deviation, by model and column.


def summarize_seeds(tables: list[Table]) -> Summary:
    """Return each cell's mean and sample standard deviation over `tables`, of which there is one per seed."""
    summary: Summary = {name: {} for name in tables[0]}
    for name, row in tables[0].items():
        for column in row:
            values = [table[name][column] for table in tables]
            summary[name][column] = statistics.mean(values), statistics.stdev(values)
    return summary


def write_seed_summary(summary: Summary, seed_count: int, image_size: int, output_directory: Path) -> None:
    """Write the accuracies in `summary`, which are for images of `image_size`, to `output_directory`.

    The files are audit.csv, table.tex, comparison.pdf and a PDF for each curve.
    """
    rows = []
    cells: dict[str, list[str]] = {name: [] for name in summary}
    scores: Scores = {name: {} for name in summary}
    for name, row in summary.items():
        accuracies = {column.removeprefix("acc_"): cell for column, cell in row.items() if column.startswith("acc_")}
        for test, (mean, std) in accuracies.items():
            rows.append([name, test, seed_count, mean, std])
            if test != "val":
                cells[name].append(f"{mean:.2f} ± {std:.2f}")
                scores[name][test] = Estimate(mean, mean - std, mean + std)
    protocol = Protocol.parse(next(iter(scores.values())))
    labels = {test: protocol.describe_test(test) for test in [CLEAN, *protocol.tests]}
    write_csv(output_directory / "audit.csv", ["model", "test", "seeds", "accuracy", "standard_deviation"], rows)
    write_latex(output_directory / "table.tex", labels.values(), cells)
    axis_label = f"Accuracy (%), mean ± SD of {seed_count} seeds"
    save_figure(draw_comparison(scores, labels, axis_label), output_directory / "comparison.pdf")
    families = group_families(protocol.perturbations, [image_size])
    for chart in list_curve_charts(families, group_models(dict.fromkeys(summary, "")), scores, axis_label):
        save_figure(chart.draw(), output_directory / f"{chart.stem}.pdf")
