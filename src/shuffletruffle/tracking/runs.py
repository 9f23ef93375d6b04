"""Reading and writing a pipeline's MLflow runs, even after the user has renamed or deleted their experiment."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, Metric, Run, RunTag, ViewType
from mlflow.store.entities import PagedList

from shuffletruffle.files import FileMap
from shuffletruffle.migrations.tracking import relocate_artifacts
from shuffletruffle.tracking.provenance import has_process_exited
from shuffletruffle.tracking.store import TrackingStore

ORIGINAL_NAME_TAG = "shuffletruffle.first_name"  # Identifies an experiment after it has been renamed.
PAGE_SIZE = 20_000


def read_all_pages[Item](search: Callable[..., PagedList[Item]]) -> list[Item]:
    page = search(page_token=None)
    items = list(page)
    while page.token:
        page = search(page_token=page.token)
        items += page
    return items


def list_tagged_experiments(client: MlflowClient) -> list[Experiment]:
    """Return the experiments in the store of `client` that this library has written to, including deleted ones."""
    condition = f"tags.`{ORIGINAL_NAME_TAG}` LIKE '%'"
    return read_all_pages(partial(client.search_experiments, ViewType.ALL, filter_string=condition))


def relocate_experiments(store: TrackingStore) -> None:
    """Update the artifact paths of all of this library's experiments in `store`, if the project has moved."""
    if store.database and store.database.exists():
        for experiment in list_tagged_experiments(store.connect()):
            relocate_artifacts(store.database, experiment.experiment_id, experiment.artifact_location)


def can_accept_runs(experiment: Experiment) -> bool:
    """Return False if `experiment` is deleted, or has its artifacts in a temporary copy, as release 0.2.0 allowed."""
    return experiment.lifecycle_stage == "active" and "/.dvc/tmp/exps/" not in experiment.artifact_location


class RunRepository:
    """The runs in `store` of every experiment that is, or originally was, named `experiment`.

    MLFLOW_EXPERIMENT_NAME overrides `experiment`.
    """

    def __init__(self, store: TrackingStore, experiment: str) -> None:
        self.store = store
        self.client = store.connect()
        self.name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment
        tagged_experiments = list_tagged_experiments(self.client)
        self.experiments = [entry for entry in tagged_experiments if entry.tags[ORIGINAL_NAME_TAG] == self.name]
        named_experiment = self.client.get_experiment_by_name(self.name)
        if named_experiment and named_experiment.experiment_id not in self.list_experiment_ids():
            self.experiments.append(named_experiment)

    def list_experiment_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.experiments]

    def prepare_for_writing(self) -> Self:
        """Tag the experiments, update artifact paths if the project moved, and terminate runs whose process exited."""
        for experiment in self.experiments:
            if experiment.lifecycle_stage == "active" and ORIGINAL_NAME_TAG not in experiment.tags:
                self.client.set_experiment_tag(experiment.experiment_id, ORIGINAL_NAME_TAG, self.name)
            if self.store.database:
                relocate_artifacts(self.store.database, experiment.experiment_id, experiment.artifact_location)
        for run in self.search_runs("status = 'RUNNING'"):
            if (process := run.data.tags.get("process")) and has_process_exited(process):
                self.client.set_terminated(run.info.run_id, "KILLED")
        return self

    @cached_property
    def experiment_id(self) -> str:
        """The experiment for new runs, created if needed. A deleted one keeps its name, so the next is numbered."""
        if usable_experiments := list(filter(can_accept_runs, self.experiments)):
            return str(usable_experiments[0].experiment_id)
        # The second tag tells the UI that these are training runs, not traces of a language model.
        tags = {ORIGINAL_NAME_TAG: self.name, "mlflow.experimentKind": "custom_model_development"}
        for number in count(1):
            name = self.name if number == 1 else f"{self.name} {number}"
            try:
                self.client.create_experiment(name, self.store.get_artifact_location(name), tags)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # It was deleted, or a parallel stage created it.
                    raise
            experiment = self.client.get_experiment_by_name(name)
            if experiment and can_accept_runs(experiment) and experiment.tags.get(ORIGINAL_NAME_TAG) == self.name:
                self.experiments.append(experiment)
                return str(experiment.experiment_id)
        raise AssertionError

    def search_runs(self, condition: str = "", *, with_deleted: bool = False) -> list[Run]:
        """Return the runs that match the MLflow filter `condition`, oldest first. Deleted ones need `with_deleted`."""
        ids = self.list_experiment_ids()
        if not ids:
            return []
        view_type = ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY
        return read_all_pages(
            partial(self.client.search_runs, ids, condition, view_type, PAGE_SIZE, ["start_time ASC"])
        )

    def log_batch(
        self, run_id: str, metrics: dict[str, float], tags: dict[str, str], step: int = 0, **links: str
    ) -> None:
        """Log `metrics`, at `step`, and `tags` to the run `run_id`. `links` are further fields of each `Metric`."""
        timestamp = round(1000 * time.time())
        points = [Metric(key, value, timestamp, step, **links) for key, value in metrics.items()]
        self.client.log_batch(run_id, points, tags=[RunTag(*tag) for tag in tags.items()])

    def log_history(self, run_id: str, history: list[dict[str, float]], prefix: str = "") -> None:
        """Log the epochs of `history` that the run `run_id` lacks, with `prefix` before each metric's name."""
        run = self.client.get_run(run_id)
        last_logged_epoch = run.data.metrics.get(f"{prefix}epoch", 0)
        timestamp = run.info.start_time
        points = []
        for metrics in history:
            timestamp += round(1000 * metrics["seconds"])  # Deterministic, so that MLflow deduplicates repeated points.
            if metrics["epoch"] > last_logged_epoch:
                # Accuracies are first, for the UI's order. `epoch` is last, since it marks the epoch as fully logged.
                keys = sorted(metrics, key=lambda key: (key == "epoch", key != "val_acc", "_acc" not in key))
                points += [Metric(prefix + key, metrics[key], timestamp, int(metrics["epoch"])) for key in keys]
        self.client.log_batch(run_id, points)

    def upload_files(self, run_id: str, files: FileMap) -> None:
        """Upload `files` as artifacts of the run `run_id`."""
        with link_files(files) as directory:
            self.client.log_artifacts(run_id, directory)


@contextmanager
def link_files(files: FileMap) -> Iterator[str]:
    """Yield a temporary directory with a symbolic link to each of `files`, under its name."""
    with TemporaryDirectory() as directory:
        for name, file in files.items():  # Files in DVC's cache are named by hash.
            link = Path(directory, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
        yield directory
