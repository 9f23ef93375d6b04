"""The figures of a report: which ones it has, their captions, and their files."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from shuffletruffle.analysis.drawing import save_figure
from shuffletruffle.analysis.perturbations import RELIANCE_TESTS
from shuffletruffle.privacy import ATTENTION_DIRECTORY
from shuffletruffle.report.charts import Scores, draw_bars_by_test, draw_comparison, draw_cost, draw_family
from shuffletruffle.report.families import Family, group_families
from shuffletruffle.report.results import ReportData

CURVES_PER_CHART = 6  # More cannot be distinguished.


class Chart(NamedTuple):
    stem: str  # Of its files.
    caption: str
    draw: Callable[[], Figure]


def list_charts(report_data: ReportData) -> dict[str, list[Chart]]:
    """Return the charts of `report_data`, by the section of the page that shows them."""
    results = report_data.results
    if not results:
        return {"curves": [], "scores": [], "reliance": []}
    scores = {result.name: result.estimates for result in results}
    axis_label = f"{report_data.score_name} (%), with 95% CI"
    families = group_families(report_data.protocol.perturbations, {result.predictions.image_size for result in results})
    model_groups = group_models({result.name: result.get_tag("family") for result in results})
    class_counts = sorted({len(result.predictions.classes) for result in results}) if report_data.has_labels else []
    test_labels = {test: report_data.protocol.describe_test(test) for test in report_data.tests}
    score_charts = [
        Chart(
            "comparison",
            "Every model under every perturbation.",
            partial(draw_comparison, scores, test_labels, axis_label),
        )
    ]
    if all(result.training for result in results):
        score_charts.append(Chart("cost", "Accuracy against training time.", partial(draw_cost, results)))
    reliance = Chart(
        "reliance", "A shorter bar means a greater reliance on the feature.", partial(draw_reliance, report_data)
    )
    return {
        "curves": list_curve_charts(families, model_groups, scores, axis_label, class_counts),
        "scores": score_charts,
        "reliance": [reliance] if report_data.has_reliance_tests else [],
    }


def group_models(architectures: Mapping[str, str]) -> list[list[str]]:
    """Split the models in `architectures` into groups of at most `CURVES_PER_CHART`, by value if one is not enough."""
    groups = defaultdict(list)
    for name, architecture in architectures.items():
        groups[architecture if len(architectures) > CURVES_PER_CHART else ""].append(name)
    return [list(names) for group in groups.values() for names in batched(group, CURVES_PER_CHART)]


def list_curve_charts(
    families: list[Family],
    model_groups: list[list[str]],
    scores: Scores,
    axis_label: str,
    class_counts: Sequence[int] = (),
) -> list[Chart]:
    """Return a chart for each of `families` and `model_groups`. `draw_family` explains the other parameters."""
    charts = []
    for family, stem in zip(families, list_file_stems(family.name for family in families), strict=True):
        for number, names in enumerate(model_groups, start=1):
            draw = partial(draw_family, family, {name: scores[name] for name in names}, axis_label, class_counts)
            caption = f"Tests: {', '.join(family.ticks)}."
            charts.append(Chart(f"{stem}_{number}" if len(model_groups) > 1 else stem, caption, draw))
    return charts


def draw_reliance(report_data: ReportData) -> Figure:
    """Draw the score that each model of `report_data` keeps when a feature is suppressed, relative to its clean one."""
    scores = {
        result.name: {test: result.estimate_relative_score(test) for test in RELIANCE_TESTS}
        for result in report_data.results
    }
    labels = {
        test: f"{feature.capitalize()}\n{report_data.protocol.describe_test(test)}"
        for test, feature in RELIANCE_TESTS.items()
    }
    name = "Relative accuracy" if report_data.has_labels else "Fraction unchanged"
    return draw_bars_by_test(scores, labels, f"{name}, with 95% CI", full_scale=1)


def list_file_stems(names: Iterable[str]) -> list[str]:
    """Return a file name stem for each of `names` that is safe, and unique even where case is ignored."""
    stems = [re.sub(r"[^A-Za-z0-9+-]", "_", name)[:80] for name in names]
    counts = Counter(map(str.lower, stems))
    return [stem if counts[stem.lower()] == 1 else f"{stem}({number})" for number, stem in enumerate(stems, start=1)]


def list_attention_files(report_data: ReportData, directory: Path) -> dict[str, Path]:
    """Return, by model name, the PNG file below `directory` of each model in `report_data` that has attention maps."""
    results = [result for result in report_data.all_results if result.attention]
    stems = list_file_stems(result.name for result in results)
    return {
        result.name: directory / ATTENTION_DIRECTORY / f"{stem}.png"
        for result, stem in zip(results, stems, strict=True)
    }


def save_figures(report_data: ReportData, output_directory: Path) -> None:
    """Save each figure of `report_data` to `output_directory`: as SVG or PNG for the page, and as PDF for a paper."""
    for section, charts in list_charts(report_data).items():
        extra_formats = ("pdf", "png") if section == "scores" else ("pdf",)  # `dvc plots` shows the PNG.
        for chart in charts:
            save_figure(chart.draw(), output_directory / f"{chart.stem}.svg", *extra_formats)
    attention_files = list_attention_files(report_data, output_directory)
    for result in report_data.all_results:
        if isinstance(result.attention, Figure):
            save_figure(result.attention, attention_files[result.name], "pdf")
        elif result.attention:
            attention_files[result.name].parent.mkdir(exist_ok=True)
            for suffix in (".png", ".pdf"):
                shutil.copyfile(result.attention.with_suffix(suffix), attention_files[result.name].with_suffix(suffix))
        if result.figure_directory:
            shutil.copyfile(result.figure_directory / "curves.pdf", output_directory / f"training_{result.name}.pdf")
    if report_data.pca_directory:
        shutil.copyfile(report_data.pca_directory / "overview.pdf", output_directory / "pca.pdf")
