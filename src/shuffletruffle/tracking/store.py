"""Locating and connecting to the MLflow tracking store."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from urllib.parse import quote, unquote, urlsplit

import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.store.db.db_types import DATABASE_ENGINES

from shuffletruffle.errors import UserError
from shuffletruffle.migrations.tracking import ARTIFACT_DIRECTORY
from shuffletruffle.signals import defer_signals

SQLITE_PREFIX = "sqlite:///"
HEALTH_TIMEOUT_SECONDS = 4


def build_sqlite_uri(path: Path) -> str:
    return SQLITE_PREFIX + quote(str(path), safe="/ ")


@dataclass(frozen=True)
class TrackingStore:
    """The MLflow store at `uri`. For a database other than SQLite, artifacts are stored in `project`."""

    uri: str
    project: Path = Path()

    @classmethod
    def for_project(cls, project: Path) -> "TrackingStore":
        """Return the store at MLFLOW_TRACKING_URI, by default mlflow.db. A relative path is relative to `project`."""
        store = cls(os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE_PREFIX}mlflow.db", project)
        if not store.database:
            return store
        _, separator, query = store.uri.partition("?")
        return cls(build_sqlite_uri(project / store.database) + separator + query, project)

    @property
    def database(self) -> Path | None:
        """The file of an SQLite store, or None for any other."""
        match = re.match(r"sqlite(?:\+pysqlite)?:///([^?]*)", self.uri)
        return Path(unquote(match[1])) if match else None

    @property
    def is_server(self) -> bool:
        return self.uri.startswith("http")

    def __str__(self) -> str:
        """Return the location without the user name, password or query, so that it is safe to print."""
        scheme, separator, rest = self.uri.partition("://")
        return str(self.database or scheme + separator + rest.rpartition("@")[2].partition("?")[0])

    def describe_error(self, error: Exception) -> str:
        """Return a message for `error`, which may quote a database's URI. If that has secrets, name only its type."""
        has_secrets = not (self.database or self.is_server) and self.uri != str(self)
        reason = type(error).__name__ if has_secrets else str(error).partition("\n")[0][:200]
        return f"cannot use MLflow at {self}: {reason}"

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Raise any exception as a `UserError`. This is for commands that cannot succeed without MLflow."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(self.describe_error(error)) from None

    def connect(self) -> MlflowClient:
        """Return a client for this store. A missing SQLite database is created."""
        if self.is_server:
            self.check_server_health()
            url = urlsplit(self.uri)
            if url.username:  # Passed outside the URI, credentials cannot appear in MLflow's messages.
                os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(url.username)
                os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(url.password or "")
            return MlflowClient(str(self))
        if not self.database:
            return MlflowClient(self.uri)
        with FileLock(f"{self.database}.lock"), defer_signals():  # Concurrent initialization of one store crashes.
            create_database(self.database)
            return cast(MlflowClient, SignalSafeClient(MlflowClient(self.uri)))

    def check_server_health(self) -> None:
        """Fail within seconds if the server does not respond. MLflow's own timeout must allow for slow queries."""
        try:
            requests.head(f"{str(self).rstrip('/')}/health", timeout=HEALTH_TIMEOUT_SECONDS)
        except requests.exceptions.SSLError:
            pass  # The server responded. MLflow's own requests use the user's certificate settings.
        except requests.RequestException:
            raise ConnectionError("it is unreachable") from None

    def get_artifact_location(self, experiment: str) -> str | None:
        """Return the artifact URI for a new `experiment`, or None if the store chooses it.

        MLflow's default for a database is the working directory, which may be a DVC experiment's temporary copy.
        """
        if urlsplit(self.uri).scheme.partition("+")[0] not in DATABASE_ENGINES:
            return None  # A server chooses its own.
        root = self.database.parent if self.database else self.project
        return (root.absolute() / ARTIFACT_DIRECTORY / quote(experiment, safe=" ")).as_uri()


class SignalSafeClient:
    """Defers signals during each call to `client`. An exception from a signal handler would leave SQLite locked."""

    def __init__(self, client: MlflowClient) -> None:
        self.client = client

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return defer_signals()(getattr(self.client, name))


def create_database(path: Path) -> None:
    """Create the database `path` atomically, because a kill during MLflow's migrations leaves it corrupt."""
    if path.exists():
        return
    with TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.") as directory:
        staging_path = Path(directory) / path.name
        MlflowClient(build_sqlite_uri(staging_path)).search_experiments()
        staging_path.replace(path)
