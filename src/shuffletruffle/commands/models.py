"""The `models` and `remove` commands, which list and delete the models in the model store."""

import json
from datetime import datetime
from typing import Any

from tabulate import tabulate

from shuffletruffle.errors import UserError
from shuffletruffle.models.model_store import StoredModel, get_reference, get_store_directory, remove_model
from shuffletruffle.models.references import find_unstored_models, list_project_models
from shuffletruffle.params.base import suggest_matches
from shuffletruffle.workspace import find_project, get_workspace


def require_project() -> None:
    if not find_project(get_workspace()):
        raise UserError("run this inside a project. `shuffletruffle init DIR` creates one")


def remove_models(references: list[str]) -> None:
    """Delete all of `references` or, if one is unknown, none. No record is read, so corrupt models can be deleted."""
    require_project()
    known_references = {path.name for path in get_store_directory().glob("[!.]*@*")} | find_unstored_models().keys()
    for reference in references:
        if reference not in known_references:
            suggestion = suggest_matches(reference, known_references)
            raise UserError(f"no model has the reference {reference!r}{suggestion}. None was removed")
    for reference in dict.fromkeys(references):
        remove_model(reference)
        print(f"Removed {reference}.")
    print("Copies in DVC's cache, on remotes and in MLflow remain. `dvc gc -A --all-experiments` prunes the cache.")


def show_models(*, as_json: bool) -> None:
    """Print a table of the project's models or, if `as_json`, JSON that adds their directories and params."""
    require_project()
    models = list_project_models()
    if as_json:
        entries = [
            summarize_model(model) | {"folder": str(model.directory), "params": model.record["params"]}
            for model in models
        ]
        print(json.dumps(entries, indent=2))
    elif models:
        print(tabulate(map(summarize_model, models), "keys", floatfmt=".2f"))
    else:
        print("No models yet. Try `dvc repro`.")


def summarize_model(model: StoredModel) -> dict[str, Any]:
    record = model.record
    tags = record["tags"]
    return {
        "reference": get_reference(record),
        "name": record["name"],
        "profile": tags["profile"],
        "data": f"{tags.get('data', '')}:{tags['data_hash'][:6]}".lstrip(":"),
        "acc_val": record["acc_val"],
        "experiment": tags["dvc_experiment"],
        "trained": f"{datetime.fromtimestamp(record['started_at']):%Y-%m-%d %H:%M}",
    }
