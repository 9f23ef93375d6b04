"""An in-memory index of MLflow's runs, by model and origin.

A run is one model as one origin evaluated it. An experiment that gets other results from a model that it did not
train has a run of its own. The tag `results.<stage>` holds the digest of what a run has from that stage.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from mlflow.entities import Param, Run

from shuffletruffle.models.model_store import TrainingRecord
from shuffletruffle.tracking.datasets import build_dataset_input
from shuffletruffle.tracking.descriptions import DESCRIPTION_TAG, describe_run
from shuffletruffle.tracking.provenance import Origin, build_source_tags, describe_process
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.stage_results import StageResult
from shuffletruffle.tracking.store import TrackingStore

MODEL_TAG = "results.model"
LOGGED_MODEL_TAG = "logged_model"  # Its id. The tag outlasts a deleted model, which is therefore not logged again.
PENDING_SUFFIX = " waiting"  # On a `results.*` tag, until the files are uploaded.


@dataclass
class IndexedRun:
    """The state of a run. Writes through `log_tags` keep it equal to MLflow's."""

    repository: RunRepository
    id: str
    experiment_id: str
    tags: dict[str, str]
    is_deleted: bool
    is_finished: bool
    metric_names: frozenset[str]

    @classmethod
    def from_mlflow(cls, repository: RunRepository, run: Run) -> "IndexedRun":
        return cls(
            repository,
            run.info.run_id,
            run.info.experiment_id,
            run.data.tags,
            is_deleted=run.info.lifecycle_stage == "deleted",
            is_finished=run.info.status == "FINISHED",
            metric_names=frozenset(run.data.metrics),
        )

    @property
    def origin(self) -> Origin:
        return Origin.from_tags(self.tags)

    def has_result(self, result: StageResult) -> bool:
        """Return whether the metrics of `result` are logged. Its files may still be pending."""
        if MODEL_TAG not in self.tags and self.is_finished:  # Release 0.1.0 wrote no `results.*` tags.
            return self.metric_names >= result.metrics.keys()
        return self.tags.get(f"results.{result.stage}", "").removesuffix(PENDING_SUFFIX) == result.digest

    def log_tags(self, tags: dict[str, str], metrics: dict[str, float] | None = None) -> None:
        """Write `tags` and `metrics` in one batch. The logged model whose source is this run gets `metrics` too."""
        self.repository.log_batch(self.id, metrics or {}, tags, 0, **(self.find_metric_links() if metrics else {}))
        self.tags |= tags

    def find_metric_links(self) -> dict[str, str]:
        """Return the fields of a `Metric` that link it to this run's logged model, if any, and to its data set."""
        if not (model_id := self.find_logged_model()):
            return {}
        links = {"model_id": model_id}
        inputs = self.repository.client.get_run(self.id).inputs
        if inputs and inputs.dataset_inputs:
            dataset = inputs.dataset_inputs[0].dataset
            links |= {"dataset_name": dataset.name, "dataset_digest": dataset.digest}
        return links

    def find_logged_model(self) -> str | None:
        """Return the id of the logged model that was created from this run, unless the user has deleted it."""
        condition = f"source_run_id = '{self.id}' AND tags.fingerprint = '{self.tags['fingerprint']}'"
        models = self.repository.client.search_logged_models([self.experiment_id], condition)
        return next((model.model_id for model in models), None)


class RunIndex:
    """The runs in `store`, or only those with one of `fingerprints`. An experiment is read when it is first needed."""

    def __init__(self, store: TrackingStore, fingerprints: Collection[str] | None = None) -> None:
        self.store = store
        self.filters = [""] if fingerprints is None else [f"tags.fingerprint = '{value}'" for value in fingerprints]
        self.repositories: dict[str, RunRepository] = {}
        self.runs: dict[tuple[str, str], list[IndexedRun]] = defaultdict(list)  # By experiment and fingerprint.

    def get_repository(self, experiment: str) -> RunRepository:
        """Return the repository of `experiment`, and index its runs on the first call."""
        if experiment not in self.repositories:
            repository = RunRepository(self.store, experiment).prepare_for_writing()
            runs = [run for condition in self.filters for run in repository.search_runs(condition, with_deleted=True)]
            for run in sorted(
                (IndexedRun.from_mlflow(repository, run) for run in runs), key=lambda run: run.is_deleted
            ):
                self.runs[experiment, run.tags.get("fingerprint", "")].append(run)
            self.repositories[experiment] = repository
        return self.repositories[experiment]

    def list_origins(self) -> set[Origin]:
        """Return the origins of the runs that are indexed so far."""
        return {run.origin for runs in self.runs.values() for run in runs}

    def list_training_runs(self, record: TrainingRecord) -> list[IndexedRun]:
        """Return the runs of the training that `record` describes, finished or not, the deleted ones last."""
        self.get_repository(record["experiment"])
        return self.runs[record["experiment"], record["fingerprint"]]

    def list_model_runs(self, record: TrainingRecord) -> list[IndexedRun]:
        """Return the runs that have the weights that `record` describes."""
        runs = self.list_training_runs(record)
        return [run for run in runs if run.tags.get("weights_sha256") == record["weights_sha256"]]

    def find_run(self, record: TrainingRecord, origin: Origin | None = None) -> IndexedRun | None:
        """Return the run of the model `record` for `origin`, by default its first run."""
        return next((run for run in self.list_model_runs(record) if origin in (None, run.origin)), None)

    def start_run(self, record: TrainingRecord, origin: Origin) -> IndexedRun:
        """Create a run for the training `record` under `origin`, or resume the one that it left unfinished."""
        repository = self.get_repository(record["experiment"])
        client = repository.client
        tags = record["tags"] | origin.tags | {"process": describe_process(os.getpid())}
        tags |= build_source_tags(record["tags"])
        if run := self.find_unfinished_run(record):
            run.log_tags(tags)
            client.update_run(run.id, status="RUNNING")
        else:
            tags |= {"fingerprint": record["fingerprint"], "training_id": record["training_id"]}
            tags |= {DESCRIPTION_TAG: describe_run(record)}
            start_time = round(1000 * record["started_at"])
            created = client.create_run(repository.experiment_id, start_time, tags, record["name"])
            run = IndexedRun.from_mlflow(repository, created)
            self.list_training_runs(record).append(run)
        client.log_batch(run.id, params=[Param(key, str(value)) for key, value in record["params"].items()])
        if "data" in record["tags"]:
            client.log_inputs(run.id, [build_dataset_input(record)])
        return run

    def find_unfinished_run(self, record: TrainingRecord) -> IndexedRun | None:
        runs = [run for run in self.list_training_runs(record) if run.tags.get("training_id") == record["training_id"]]
        return next((run for run in runs if not run.is_deleted and "weights_sha256" not in run.tags), None)
