"""An audit's output: its report directory, its MLflow runs and the summary that the command prints."""

__lazy_modules__ = ["shuffletruffle.tracking.audits", "shuffletruffle.tracking.store"]

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tabulate import tabulate

from shuffletruffle.analysis.metrics import compute_score_spread
from shuffletruffle.analysis.saved_outputs import OutputStore
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.privacy import ATTENTION_DIRECTORY, exclude_from_git
from shuffletruffle.report.page import write_page, write_report
from shuffletruffle.report.results import ModelResult, ReportData
from shuffletruffle.report.summary import LAYOUT_HEADING, SOLVER_HEADING, summarize_results
from shuffletruffle.tracking.audits import log_audit
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.workspace import find_project

PRINTED_HEADINGS = (LAYOUT_HEADING, SOLVER_HEADING)
MAX_TABLE_COLUMNS = 8
OUTPUT_FILES = [
    "report.html",
    "audit.csv",
    "audit.json",
    "pairs.csv",
    "predictions.csv",
    "classes.csv",
    "table.tex",
    "methods.tex",
]


def check_output_directory(directory: Path, store: OutputStore) -> None:
    """Raise an error if the report and `store` cannot be written to `directory`. Call it first, to fail early."""
    OutputDirectory(directory, "audit").check_writable([*OUTPUT_FILES, *(f"{name}.npz" for name in store.arrays)])


def write_audit(report_data: ReportData, store: OutputStore, directory: Path, *, share_images: bool = False) -> Path:
    """Write the report of `report_data` and the arrays in `store` to `directory`, and return the page's path.

    Inside a project, or with `MLFLOW_TRACKING_URI` set, it is also logged to MLflow. Without `share_images`, git
    ignores the page and the attention maps, and MLflow's copy has no example images.
    """
    project = find_project(Path.cwd())
    logs_to_mlflow = project or os.environ.get("MLFLOW_TRACKING_URI")
    with TemporaryDirectory() as temporary_directory:
        with OutputDirectory(directory, "audit").write() as staging:
            store.save(staging)
            page = directory / write_report(report_data, staging).name
            shared_page = Path(temporary_directory, page.name)
            if logs_to_mlflow:  # From `staging`, because the page lists its files, and `directory` may have others.
                write_page(report_data, staging, shared_page, show_images=share_images)
        if not share_images:
            hide_images_from_git(report_data, page)
        if logs_to_mlflow:
            files = {page.name: shared_page, "audit.csv": directory / "audit.csv"}
            if log_audit(report_data, files, TrackingStore.for_project(project or Path.cwd())) and not share_images:
                print("Left out of MLflow's copy of the report: your images. `--share-images` includes them.")
    return page


def hide_images_from_git(report_data: ReportData, page: Path) -> None:
    has_attention = any(result.attention for result in report_data.all_results)
    for path in [page, page.with_name(ATTENTION_DIRECTORY)] if has_attention else [page]:
        if exclude_from_git(path):
            print(f"Git now ignores {path}, since it shows your images. `git add -f` overrides that.")


def format_summary(report_data: ReportData) -> str:
    """Return the text that the command prints for `report_data`: each model's preprocessing, the notes and scores."""
    lines = [f"{name}: {format_decisions(model)}." for name, model in report_data.decisions["models"].items()]
    lines += report_data.notes
    image_count = len(report_data.image_names)
    if report_data.results:
        if report_data.has_labels:
            title, metric = f"Accuracy (%) on {image_count:,} images:", "accuracy"
        else:
            title, metric = f"Changed predictions (%) on {image_count:,} images without labels:", "changed"
        if (repeats := report_data.results[0].predictions.repeats) > 1:
            title = title.replace(":", f", as the mean ± standard deviation of {repeats} draws:")
        lines += ["", title, format_table(report_data.results, metric, ".1f")]
        summary = summarize_results(report_data)
        for heading in PRINTED_HEADINGS:
            lines += ["", *summary[heading]] if heading in summary else []
    if report_data.embedding_results:
        title = (
            f"Mean cosine similarity between perturbed and original embeddings of {image_count:,} images. "
            "For accuracy, add `--probe knn`:"
        )
        lines += ["", title, format_table(report_data.embedding_results, "embedding_cosine", ".3f")]
    return "\n".join(lines)


def format_decisions(decisions: dict[str, Any]) -> str:
    """Return one model's `decisions` from audit.json as one line."""
    if decisions["resizes_arrays_of_its_size"]:
        clauses = [f"resize {decisions['resize']} ({decisions['interpolation']}), crop {decisions['size']}"]
    else:
        clauses = [f"size {decisions['size']}"]
    for key in ("mean", "std"):
        clauses.append(f"{key} {','.join(f'{value:.3g}' for value in decisions[key])}")
    if "prompts" in decisions:
        clauses.append("zero-shot")
    else:
        clauses.append("k-NN probe" if decisions["probe"] else decisions["outputs"])
    if decisions["class_matching"]:
        clauses.append(f"classes matched {decisions['class_matching']}")
    return ", ".join(clauses)


def format_table(results: list[ModelResult], metric: str, number_format: str) -> str:
    """Return `metric` with a row for each of `results` or, if there are many tests, a row for each test."""
    tests = list(results[0].metrics)
    rows = [["model", *tests]]
    rows += [[result.name, *(format_cell(result, test, metric, number_format) for test in tests)] for result in results]
    if len(tests) > max(MAX_TABLE_COLUMNS, len(results)):
        rows = [list(column) for column in zip(*rows, strict=True)]
        rows[0][0] = "test"
    return tabulate(rows, "firstrow", disable_numparse=True, colalign=["left"] + ["right"] * (len(rows[0]) - 1))


def format_cell(result: ModelResult, test: str, metric: str, number_format: str) -> str:
    cell = format(result.metrics[test][metric], number_format)
    has_spread = result.predictions.classes and len(result.predictions.draws[test]) > 1
    return f"{cell} ± {compute_score_spread(result.predictions, test):{number_format}}" if has_spread else cell
