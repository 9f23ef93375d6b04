"""Exporting any saved model to its run's artifacts, in MLflow's model format."""

from pathlib import Path

from shuffletruffle.errors import UserError
from shuffletruffle.models.model_store import RECORD_FILE, StoredModel, read_record
from shuffletruffle.models.storage import load_model
from shuffletruffle.tracking.model_format import create_mlflow_model
from shuffletruffle.tracking.provenance import build_source_tags, describe_caller
from shuffletruffle.tracking.run_index import RunIndex
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.tracking.sync import RunRecord, sync_runs
from shuffletruffle.workspace import get_project


def export_model(directory: Path, trust: bool = False) -> str:
    """Log the model in `directory` to its run, and return its model URI. See `load_model` for `trust`."""
    if not load_model(directory, trust).classes:
        raise UserError(f"{directory} outputs embeddings, and has no classes to serve")
    store = TrackingStore.for_project(get_project())
    with store.report_errors():
        repository, run_id = find_or_create_run(directory, store)
        with create_mlflow_model(directory, run_id) as mlflow_model:
            repository.client.log_artifacts(run_id, mlflow_model, "exported")
    return f"runs:/{run_id}/exported"


def find_or_create_run(directory: Path, store: TrackingStore) -> tuple[RunRepository, str]:
    """Return the repository and id of the run in `store` for the model in `directory`."""
    if not (directory / RECORD_FILE).exists():  # It came from `shuffletruffle.save`.
        repository = RunRepository(store, "saved").prepare_for_writing()
        tags = build_source_tags(describe_caller())
        run_name = directory.resolve().name
        run_id = repository.client.create_run(repository.experiment_id, tags=tags, run_name=run_name).info.run_id
        repository.client.set_terminated(run_id)
        return repository, run_id
    record = read_record(directory / RECORD_FILE)
    index = RunIndex(store, [record["fingerprint"]])
    sync_runs(index, [RunRecord(StoredModel(directory, record))])
    run = index.list_model_runs(record)[0]
    if run.is_deleted:
        raise UserError(f"the model's run, {run.id}, has been deleted. Restore it in MLflow first")
    return run.repository, run.id
