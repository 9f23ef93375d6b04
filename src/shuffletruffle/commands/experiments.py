"""The `experiments` command, which lists DVC experiments."""

import csv
import io
from itertools import groupby
from operator import itemgetter
from typing import Any

from tabulate import tabulate

from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.models.model_store import TrainingRecord
from shuffletruffle.params.base import flatten_keys, require_known
from shuffletruffle.params.inheritance import AUTO, get_row_name
from shuffletruffle.pipeline.experiments import Experiment, list_experiments
from shuffletruffle.training.validation_summary import summarize_validation

Row = dict[str, Any]
TEXT_COLUMNS = ["experiment", "changed", "model"]
COLUMNS = [*TEXT_COLUMNS, "acc_val", "vs commit", "loss_val"]
MAX_LISTED_MODELS = 3


def show_experiments(sort_column: str | None = None, *, as_csv: bool = False) -> None:
    """Print the params and the metrics that each DVC experiment of this pipeline changed.

    The rows are in chronological order, or sorted by `sort_column`. `as_csv` prints CSV instead of a table.
    """
    rows = []
    for experiment in list_experiments(require_project_root()):
        if experiment.belongs_to_pipeline:
            description = {"experiment": experiment.name, "changed": "\n".join(list_changed_params(experiment))}
            rows += [description | row for row in build_model_rows(experiment) or [{"model": "(no metric changed)"}]]
    if sort_column and rows:
        rows = sort_rows(rows, sort_column)
    if as_csv:
        print(format_csv(rows), end="")
    else:
        print(format_table(rows) if rows else "No experiments yet. Try `shuffletruffle train n_cnn --epochs 2`.")


def list_changed_params(experiment: Experiment) -> list[str]:
    """Return `key=value` for each param in which `experiment` differs from its baseline commit."""
    baseline_params = flatten_keys(experiment.read_params(experiment.baseline))
    params = flatten_keys(experiment.read_params(experiment.commit))
    changes = {key: value for key, value in params.items() if baseline_params.get(key) != value}
    if "lineup" in changes:
        names = changes["lineup"]
        changes["lineup"] = f"[{','.join(names)}]" if len(names) <= MAX_LISTED_MODELS else f"[{len(names)} models]"
    changes = remove_scoping_changes(changes, params["profile"])
    return [f"{key.removeprefix('models.')}={value}" for key, value in changes.items()]


def remove_scoping_changes(changes: dict[str, Any], profile: str) -> dict[str, Any]:
    """Return `changes` without those by which `build_overrides` restricts a changed row to `profile`."""

    def is_scoping_change(key: str, value: Any) -> bool:
        match key.split(".", 2):
            case ["models", model, setting] if value == AUTO:
                return f"profiles.{profile}.models.{model}.{get_row_name(setting)}" in changes
            case ["profiles", other_profile, row_key] if other_profile != profile and row_key.startswith("models."):
                return f"profiles.{profile}.{row_key}" in changes
        return False

    return {key: value for key, value in changes.items() if not is_scoping_change(key, value)}


def build_model_rows(experiment: Experiment) -> list[Row]:
    """Return a table row for each model that `experiment` did not evaluate, or whose metrics it changed."""
    baseline_by_model = experiment.read_metrics(experiment.baseline)
    metrics_by_model = experiment.read_current_metrics()
    rows: list[Row] = []
    for name in experiment.read_params(experiment.commit)["lineup"]:
        if name not in metrics_by_model:
            rows.append({"model": f"{name} (not evaluated)"})
        elif metrics_by_model[name] != baseline_by_model.get(name):
            rows.append(build_model_row(experiment, name))
    return rows


def build_model_row(experiment: Experiment, name: str) -> Row:
    """Return the validation metrics and the test accuracies of the model `name`, which `experiment` evaluated.

    Models are compared by validation accuracy, because selecting on the test set would bias its accuracy upward.
    """
    metrics = experiment.read_metrics(experiment.commit)[name]
    baseline = experiment.read_metrics(experiment.baseline).get(name, {})
    record = experiment.read_record(name)
    row: Row = {"model": name} | (get_validation_metrics(record) if record else {})
    if "acc_val" in metrics and "acc_val" in baseline:
        row["vs commit"] = round(metrics["acc_val"] - baseline["acc_val"], 2)
    return row | {key: value for key, value in metrics.items() if key.startswith("acc")}


def get_validation_metrics(record: TrainingRecord) -> Row:
    """Return the validation metrics of the selected epoch of `record`, if it had a validation split."""
    epoch = record["histories"]["classifier"][record["kept_epoch"] - 1]
    return {} if record["acc_val"] is None else summarize_validation(record["params"], epoch, record["acc_val"])


def list_columns(rows: list[Row]) -> list[str]:
    """Return `COLUMNS`, and then the other keys of `rows`, with the validation metrics first."""
    keys = dict.fromkeys(key for row in rows for key in row if key not in COLUMNS)
    return [*COLUMNS, *sorted(keys, key=lambda key: not key.startswith("acc_val"))]


def sort_rows(rows: list[Row], column: str) -> list[Row]:
    """Sort `rows` by `column`: accuracies descending, anything else ascending, and missing values last."""
    try:
        require_known("column", column, list_columns(rows))
    except ValueError as error:
        raise UserError(f"--sort: {error}") from error
    is_descending = column.startswith("acc") or column == "vs commit"
    filled_rows = [row for row in rows if row.get(column) is not None]
    empty_rows = [row for row in rows if row.get(column) is None]
    return sorted(filled_rows, key=itemgetter(column), reverse=is_descending) + empty_rows


def format_table(rows: list[Row], columns: list[str] | None = None) -> str:
    """Tabulate `columns` of `rows`, by default all. Consecutive rows of one experiment describe it once."""
    columns = columns or list_columns(rows)
    cells = []
    for _, (first_row, *other_rows) in groupby(rows, lambda row: (row.get("experiment"), row.get("changed"))):
        for row in [first_row, *(row | {"experiment": None, "changed": None} for row in other_rows)]:
            cells.append([row.get(column) for column in columns])
    float_formats = [".4f" if column.startswith("loss") else ".2f" for column in columns]
    text_indices = [index for index, column in enumerate(columns) if column in TEXT_COLUMNS]  # A name may be "1e-3".
    return tabulate(cells, columns, floatfmt=float_formats, disable_numparse=text_indices)


def format_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list_columns(rows), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {"changed": row["changed"].replace("\n", " ")} for row in rows)
    return text.getvalue()
