"""Updating the MLflow data that an earlier release wrote, or that was written before the project moved."""

import sqlite3
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

from shuffletruffle.signals import defer_signals

ARTIFACT_DIRECTORY = "mlartifacts"
EXPERIMENT_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}


def migrate_manifest_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return `entry`, from a tracked.json, with the keys that release 0.1.0 did not write."""
    defaults = {"stage": PurePosixPath(entry["files"][0]).stem, "origin": None, "shared": not entry["metrics"]}
    return defaults | entry


def relocate_artifacts(database: Path, experiment_id: str, stored_location: str) -> None:
    """Point an experiment, its runs and its models to the artifact directory beside the SQLite file `database`.

    MLflow stores absolute artifact paths and has no API that changes them, so this is the one use of SQL.
    A `stored_location` outside `mlartifacts/` was chosen by the user, and is not changed.
    """
    *_, parent_name, directory_name = stored_location.split("/")
    location = f"{database.with_name(ARTIFACT_DIRECTORY).as_uri()}/{directory_name}"
    if parent_name != ARTIFACT_DIRECTORY or location == stored_location:
        return
    with defer_signals(), closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        for table, column in EXPERIMENT_PATH_COLUMNS.items():
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?"
            connection.execute(statement, (stored_location, location, experiment_id))
        for column in ("source", "storage_location"):  # A registered version belongs to no experiment.
            statement = f"UPDATE model_versions SET {column} = replace({column}, ?, ?)"
            connection.execute(statement, (f"{stored_location}/", f"{location}/"))
