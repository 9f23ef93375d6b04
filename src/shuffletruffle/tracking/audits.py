"""Logging an audit to MLflow, with one run per model."""

import logging

from mlflow.entities import Param

from shuffletruffle.analysis.metrics import build_mlflow_metrics
from shuffletruffle.files import FileMap
from shuffletruffle.report.results import ReportData
from shuffletruffle.tracking.descriptions import DESCRIPTION_TAG, describe_audit
from shuffletruffle.tracking.provenance import build_source_tags, describe_caller
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore

logger = logging.getLogger(__name__)

LOGGED_DECISIONS = ["size", "resize", "interpolation", "mean", "std", "outputs", "probe", "subset", "class_matching"]


def log_audit(report_data: ReportData, files: FileMap, store: TrackingStore) -> bool:
    """Log to `store` a run per model of `report_data`, each with `files`, and print their locations.

    Returns False, after logging a warning, if MLflow failed.
    """
    settings = report_data.settings | {
        "data": report_data.data_description,
        "split": report_data.decisions["data"]["split"],
    }
    shared_params = [Param(key, str(value)) for key, value in settings.items()]
    try:
        repository = RunRepository(store, "audit").prepare_for_writing()
        run_ids = []
        for result in report_data.all_results:
            tags = build_source_tags(describe_caller()) | {DESCRIPTION_TAG: describe_audit(result.name)}
            run_id = repository.client.create_run(repository.experiment_id, tags=tags, run_name=result.name).info.run_id
            run_ids.append(run_id)
            decisions = report_data.decisions["models"][result.name]
            model_params = [Param(key, str(decisions[key])) for key in LOGGED_DECISIONS]
            repository.client.log_batch(run_id, params=shared_params + model_params)
            repository.log_batch(run_id, build_mlflow_metrics(result.predictions), {})
            repository.client.set_terminated(run_id)
        for result, run_id in zip(report_data.all_results, run_ids, strict=True):
            repository.upload_files(run_id, files)
            url = f"{str(store).rstrip('/')}/#/experiments/{repository.experiment_id}/runs/{run_id}"
            location = url if store.is_server else f"run {run_id} in {store}"
            print(f"{result.name} in MLflow: {location}")
    except Exception as error:
        logger.warning("%s. The audit's files are written nevertheless", store.describe_error(error))
        return False
    return True
