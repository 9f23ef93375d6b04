"""The results as CSV, JSON and LaTeX files. Names are escaped, so that none is run as a formula or command."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shuffletruffle.analysis.curves import GAP_PREFIX
from shuffletruffle.analysis.metrics import compute_mean_class_accuracies, compute_score_spread
from shuffletruffle.analysis.paired_tests import PairedComparison
from shuffletruffle.files import open_atomic, write_json, write_text
from shuffletruffle.report.methods import compose_methods, list_references
from shuffletruffle.report.results import ModelResult, ReportData

PREDICTION_COLUMNS = ["model", "test", "image", "label", "predicted", "confidence"]
CURVE_COLUMNS = ["epoch", "train_loss", "val_loss", "train_acc", "val_acc"]
LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, `[` and `*` would be parsed as part of the preceding `\\`.
    "*": "{*}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "\n": " ",
}
Row = Iterable[Any]


def build_audit_rows(report_data: ReportData) -> list[dict[str, Any]]:
    """Return the unrounded rows of audit.csv: one for each model and perturbation in `report_data`."""
    return [
        {"model": result.name, "test": test, **metrics}
        for result in report_data.all_results
        for test, metrics in result.metrics.items()
    ]


def write_exports(report_data: ReportData, output_directory: Path) -> None:
    """Write the CSV, LaTeX and JSON files that apply to `report_data` to `output_directory`."""
    audit_rows = build_audit_rows(report_data)
    write_csv(
        output_directory / "audit.csv", list(audit_rows[0]), (map(format_cell, row.values()) for row in audit_rows)
    )
    write_csv(output_directory / "pairs.csv", PairedComparison._fields, map(format_pair, report_data.comparisons))
    prediction_columns = [*PREDICTION_COLUMNS, "draw"] if report_data.protocol.repeats > 1 else PREDICTION_COLUMNS
    write_csv(output_directory / "predictions.csv", prediction_columns, iter_prediction_rows(report_data))
    if report_data.has_labels:
        class_columns = ["model", "test", "class", "accuracy"]
        write_csv(output_directory / "classes.csv", class_columns, iter_class_rows(report_data))
    if any(result.training for result in report_data.results):
        write_curves(report_data.results, output_directory / "curves.csv")
    if report_data.results:
        cells = {
            result.name: [format_score(result, test) for test in report_data.tests] for result in report_data.results
        }
        write_latex(output_directory / "table.tex", map(report_data.protocol.describe_test, report_data.tests), cells)
    paragraphs = compose_methods(report_data)
    comments = [f"% {reference}" for reference in list_references(paragraphs)]
    write_text(
        output_directory / "methods.tex", "\n\n".join([*map(escape_latex, paragraphs), "\n".join(comments)]) + "\n"
    )
    if report_data.decisions:
        write_json(output_directory / "audit.json", report_data.decisions)


def format_score(result: ModelResult, test: str) -> str:
    score = f"{result.estimates[test].value:.2f}"
    has_spread = len(result.predictions.draws[test]) > 1
    return f"{score} ± {compute_score_spread(result.predictions, test):.2f}" if has_spread else score


def format_pair(comparison: PairedComparison) -> Row:
    """Return the cells of `comparison`. Numbers are not rounded, since p-values can be tiny."""
    return [format_cell(cell) if isinstance(cell, str) or math.isnan(cell) else cell for cell in comparison]


def iter_prediction_rows(report_data: ReportData) -> Iterator[Row]:
    image_names = list(map(escape_formula, report_data.image_names))
    for result in report_data.results:
        predictions = result.predictions
        class_names = list(map(escape_formula, predictions.classes))
        labels = [class_names[label] if predictions.labelled else "" for label in predictions.clean.expected]
        for test, draws in predictions.draws.items():
            names = escape_formula(result.name), escape_formula(test)
            for repeat, arrays in enumerate(draws):
                draw_cells = [repeat] if report_data.protocol.repeats > 1 else []
                columns = image_names, labels, arrays.predicted.tolist(), arrays.confidence.tolist()
                for image_name, label, predicted, confidence in zip(*columns, strict=True):
                    yield *names, image_name, label, class_names[predicted], f"{confidence:.4f}", *draw_cells


def iter_class_rows(report_data: ReportData) -> Iterator[Row]:
    for result in report_data.results:
        for test, draws in result.predictions.draws.items():
            for label, accuracy in compute_mean_class_accuracies(draws).items():
                names = result.name, test, result.predictions.classes[label]
                yield *map(escape_formula, names), format_cell(accuracy)


def write_curves(results: list[ModelResult], path: Path) -> None:
    """Write to `path` a row for each epoch in which the classifier of one of `results` was validated."""
    epochs = [
        (result.name, epoch_metrics)
        for result in results
        if result.training
        for epoch_metrics in result.training["histories"]["classifier"]
        if "val_acc" in epoch_metrics
    ]
    gap_columns = dict.fromkeys(key for _, metrics in epochs for key in metrics if key.startswith(GAP_PREFIX))
    columns = [*CURVE_COLUMNS, *gap_columns]
    write_csv(path, ["model", *columns], ([name, *map(metrics.get, columns)] for name, metrics in epochs))


def format_cell(cell: str | float) -> str | float:
    if isinstance(cell, str):
        return escape_formula(cell)
    return "" if math.isnan(cell) else round(cell, 6)


def escape_formula(name: str) -> str:
    """Prefix `name` with an apostrophe, a spreadsheet's marker for text, if it would be evaluated as a formula."""
    return f"'{name}" if re.match(r"\s*[=+\-@]|[\t\r]", name) else name


def write_csv(path: Path, header: Row, rows: Iterable[Row]) -> None:
    """Write `header` and `rows` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        text_file = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text_file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
        text_file.detach()


def write_latex(path: Path, headings: Iterable[str], cells: dict[str, list[str]]) -> None:
    """Write `cells` to `path` as a booktabs table, with a row per model and a column for each of `headings`."""
    headings = list(headings)
    lines = [
        r"% Requires \usepackage{booktabs}. The values are percentages.",
        rf"\begin{{tabular}}{{l{'r' * len(headings)}}}",
        r"\toprule",
        format_latex_row(["Model", *headings]),
        r"\midrule",
        *(format_latex_row([name, *row]) for name, row in cells.items()),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    write_text(path, "\n".join(lines) + "\n")


def format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"


def escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))
