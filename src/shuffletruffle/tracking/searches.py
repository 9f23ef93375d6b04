"""Logging a hyperparameter search to MLflow: a parent run, with a child run for each finished trial.

They have an experiment of their own and no `fingerprint` tag, so they are never taken for the runs of stored models.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlflow.entities import Param, Run
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from shuffletruffle.tracking.provenance import build_source_tags, describe_caller, describe_process
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore

logger = logging.getLogger(__name__)

EXPERIMENT = "tuning"
SEARCH_TAG = "search"
TRIAL_TAG = "trial"
RUN_STATUSES = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


@dataclass(frozen=True)
class TrialRecord:
    """What the child run of a finished trial must hold. Its times are in seconds since the Unix epoch."""

    number: int
    state: str  # A key of `RUN_STATUSES`.
    params: dict[str, Any]
    tags: dict[str, str]
    metrics: dict[str, float]
    history: list[dict[str, float]]
    started_at: float
    ended_at: float


class SearchRuns:
    """The runs in `store` of the search `key`. The parent run is created with `name` and `params` if it is missing."""

    def __init__(self, store: TrackingStore, key: str, name: str, params: dict[str, Any]) -> None:
        self.repository = RunRepository(store, EXPERIMENT).prepare_for_writing()
        self.client = self.repository.client
        self.key = key
        runs = self.repository.search_runs(f"tags.{SEARCH_TAG} = '{key}'", with_deleted=True)
        self.runs = {run.data.tags.get(TRIAL_TAG): run for run in runs}  # The parent is under None.
        self.parent = self.runs.get(None) or self.create_run(name, {})
        self.parent_id = self.parent.info.run_id
        self.is_deleted = self.parent.info.lifecycle_stage == "deleted"
        if not self.is_deleted:
            self.log_params(self.parent_id, params)
            self.client.set_tag(self.parent_id, "process", describe_process(os.getpid()))
            self.client.update_run(self.parent_id, status="RUNNING")

    def log_trial(self, trial: TrialRecord) -> None:
        """Log `trial`, unless its run has ended already or was deleted."""
        run = self.runs.get(str(trial.number))
        if self.is_deleted or (run and (run.info.end_time or run.info.lifecycle_stage == "deleted")):
            return
        tags = trial.tags | {MLFLOW_PARENT_RUN_ID: self.parent_id, TRIAL_TAG: str(trial.number), "state": trial.state}
        run_id = (run or self.create_run(f"trial {trial.number}", tags, round(1000 * trial.started_at))).info.run_id
        self.log_params(run_id, trial.params)
        self.repository.log_history(run_id, trial.history)
        self.repository.log_batch(run_id, trial.metrics, {})
        self.client.set_terminated(run_id, RUN_STATUSES[trial.state], round(1000 * trial.ended_at))

    def finish_search(self, status: str, metrics: dict[str, float], tags: dict[str, str]) -> None:
        """Log `metrics` and `tags` to the parent run, and give it `status`."""
        if not self.is_deleted:
            self.repository.log_batch(self.parent_id, metrics, tags)
            self.client.set_terminated(self.parent_id, status)

    def create_run(self, name: str, tags: dict[str, str], start_time: int | None = None) -> Run:
        tags = tags | build_source_tags(describe_caller()) | {SEARCH_TAG: self.key}
        return self.client.create_run(self.repository.experiment_id, start_time, tags, name)

    def log_params(self, run_id: str, params: dict[str, Any]) -> None:
        self.client.log_batch(run_id, params=[Param(key, str(value)) for key, value in params.items()])


class SearchTracker:
    """Logs to the `SearchRuns` of the same arguments until the first failure, which causes a warning."""

    def __init__(self, store: TrackingStore, key: str, name: str, params: dict[str, Any]) -> None:
        self.store = store
        self.runs: SearchRuns | None = None
        with self.warn_on_failure():
            self.runs = SearchRuns(store, key, name, params)

    def log_trial(self, trial: TrialRecord) -> None:
        """Log `trial` as a child run, if it has none."""
        with self.warn_on_failure():
            if self.runs:
                self.runs.log_trial(trial)

    def finish_search(self, status: str, metrics: dict[str, float], tags: dict[str, str]) -> None:
        """Log `metrics` and `tags` to the parent run, and give it `status`."""
        with self.warn_on_failure():
            if self.runs:
                self.runs.finish_search(status, metrics, tags)

    @contextmanager
    def warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.runs = None
            logger.debug("MLflow failed here", exc_info=True)
            logger.warning(
                "%s. The search continues, and repeating the command logs the missing trials",
                self.store.describe_error(error),
            )
