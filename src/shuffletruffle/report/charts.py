"""Charts that compare models. Each fits the width of a phone, and its height grows with its content."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from shuffletruffle.analysis.drawing import COLORS, MARKERS, create_subplots, truncate_name, use_style
from shuffletruffle.analysis.perturbations import CLEAN
from shuffletruffle.analysis.statistics import Estimate
from shuffletruffle.report.families import Family
from shuffletruffle.report.results import ModelResult

LEGEND_ROW_INCHES = 0.2
BAR_INCHES = 0.14
MAX_LABEL_LENGTH = 40
Scores = dict[str, dict[str, Estimate]]  # By model and test.


def add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]], **options: Any) -> None:
    """Set the labels after creating the legend, since Matplotlib omits a label that starts with an underscore."""
    legend = figure.legend([handle for handle, _ in entries], [" "] * len(entries), fontsize=9, **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(truncate_name(label, MAX_LABEL_LENGTH))


@use_style
def draw_family(family: Family, scores: Scores, axis_label: str, class_counts: Sequence[int] = ()) -> Figure:
    """Plot each model's `scores`, with error bars, against the strength of `family`, on an axis called `axis_label`.

    Each of `class_counts` adds a line at its chance level.
    """
    figure, ((panel,),) = create_subplots(1, 1, 4.4, 3 + LEGEND_ROW_INCHES * (len(scores) + 2))
    tests = sorted(family.ticks, key=family.ticks.__getitem__)
    positions = [family.ticks[test].position for test in tests]
    entries: list[tuple[Artist, str]] = []
    for index, (name, estimates) in enumerate(scores.items()):
        values, low, high = np.transpose([estimates[test] for test in tests])
        # Each curve has smaller markers than the previous one, so that curves that coincide all stay visible.
        style = {"color": COLORS[index], "marker": MARKERS[index], "ms": 8 - index, "mfc": "none", "lw": 1.3}
        (line,) = panel.plot(positions, values, **style)
        errors = [values - low, high - values]
        panel.errorbar(positions, values, errors, fmt="none", ecolor=COLORS[index], lw=0.8, capsize=2, alpha=0.6)
        if CLEAN not in family.ticks:
            panel.axhline(estimates[CLEAN].value, color=COLORS[index], dashes=(8, 3), lw=0.8)
        entries.append((line, name))
    if CLEAN not in family.ticks:
        entries.append((Line2D([], [], color="0.4", dashes=(8, 3), lw=0.8), "on the original images"))
    for class_count in class_counts:
        line = panel.axhline(100 / class_count, color="0.4", linestyle=":")
        entries.append((line, f"chance level ({class_count:,} classes)"))
    panel.set_xscale("log" if family.is_logarithmic else "linear")
    panel.set_xticks(positions, [family.ticks[test].label for test in tests])
    panel.minorticks_off()
    panel.set(xlabel=capitalize_label(family.axis_label), ylabel=axis_label, ylim=(0, 103))
    panel.grid(axis="y", color="0.92")
    add_legend(figure, entries, loc="outside lower center")
    return figure


def capitalize_label(text: str) -> str:
    return text[:1].upper() + text[1:]


def draw_comparison(scores: Scores, test_labels: Mapping[str, str], axis_label: str) -> Figure:
    """Draw a bar for each of `scores`. Colors mark the models or the tests in `test_labels`, whichever are fewer."""
    if len(test_labels) > len(scores):
        return draw_bars_by_test(scores, test_labels, axis_label, 100)
    series = [(label, [row[test] for row in scores.values()]) for test, label in test_labels.items()]
    return draw_bars(list(map(truncate_name, scores)), series, axis_label, 100)


def draw_bars_by_test(scores: Scores, test_labels: Mapping[str, str], axis_label: str, full_scale: float) -> Figure:
    """Draw a group of bars for each test in `test_labels`, and a bar in it for each model in `scores`."""
    series = [(name, [row[test] for test in test_labels]) for name, row in scores.items()]
    return draw_bars(list(test_labels.values()), series, axis_label, full_scale)


@use_style
def draw_bars(
    group_labels: list[str], series: list[tuple[str, list[Estimate]]], axis_label: str, full_scale: float
) -> Figure:
    """Draw labelled `series` that each have a value per group. The axis reaches at least `full_scale`."""
    group_labels = list(map(wrap_label, group_labels))
    line_count = max(label.count("\n") + 1 for label in group_labels)
    group_inches = BAR_INCHES * (max(len(series), line_count) + 1)
    legend_inches = LEGEND_ROW_INCHES * math.ceil(len(series) / 2)
    figure, ((panel,),) = create_subplots(1, 1, 5.6, 0.8 + group_inches * len(group_labels) + legend_inches)
    bar_height = BAR_INCHES / group_inches
    group_positions = np.arange(len(group_labels))
    entries = []
    maximum = full_scale
    for index, ((label, estimates), color) in enumerate(zip(series, cycle(COLORS))):
        values, low, high = np.transpose(estimates)
        positions = group_positions + (index - (len(series) - 1) / 2) * bar_height
        hatch = "///" * (index // len(COLORS))
        bars = panel.barh(
            positions,
            values,
            bar_height,
            xerr=[values - low, high - values],
            color=color,
            hatch=hatch,
            error_kw={"ecolor": "0.25", "lw": 0.8},
        )
        panel.bar_label(bars, fmt="%.1f" if full_scale == 100 else "%.2f", fontsize=8, padding=2)
        entries.append((bars[0], label))
        maximum = np.nanmax([maximum, *high])
    panel.set_yticks(group_positions, group_labels, fontsize=9)
    panel.set_xticks(np.linspace(0, full_scale, 6))
    panel.set(xlabel=axis_label, xlim=(0, 1.13 * maximum), ylim=(len(group_labels) - 0.5, -0.5))
    column_count = 2 if max(len(label) for _, label in entries) <= 30 else 1
    add_legend(figure, entries, loc="outside upper center", ncols=column_count)
    return figure


def wrap_label(label: str) -> str:
    return "\n".join(
        textwrap.fill(line, 28, break_long_words=False, break_on_hyphens=False) for line in label.split("\n")
    )


@use_style
def draw_cost(results: list[ModelResult]) -> Figure:
    """Plot the accuracy of each of `results` against its training time."""
    figure, ((panel,),) = create_subplots(1, 1, 5.6, 3.4 + LEGEND_ROW_INCHES * len(results) / 2)
    period = math.lcm(len(COLORS), len(MARKERS))  # Shifting the markers after this many keeps the pairs distinct.
    entries = []
    for index, result in enumerate(results):
        assert result.training
        (point,) = panel.plot(
            result.training["train_seconds"],
            result.estimates[CLEAN].value,
            color=COLORS[index % len(COLORS)],
            marker=MARKERS[(index + index // period) % len(MARKERS)],
            ms=7,
            ls="",
        )
        entries.append((point, truncate_name(result.name)))
    panel.set(xlabel="Training time (s)", ylabel="Accuracy on original images (%)")
    panel.set_xlim(left=0)
    add_legend(figure, entries, loc="outside lower center", ncols=2)
    return figure
