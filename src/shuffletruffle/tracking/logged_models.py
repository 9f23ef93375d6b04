"""A run's logged model, which holds the only copy of the weights in MLflow. Other runs of that model link to it."""

__lazy_modules__ = ["shuffletruffle.tracking.model_format"]

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from mlflow.entities import LoggedModelInput, LoggedModelOutput

from shuffletruffle.models.model_store import TrainingRecord, get_reference
from shuffletruffle.tracking.descriptions import DESCRIPTION_TAG, describe_model
from shuffletruffle.tracking.model_format import create_mlflow_model, find_loading_error
from shuffletruffle.tracking.provenance import build_source_tags
from shuffletruffle.tracking.run_index import LOGGED_MODEL_TAG, IndexedRun

COPIED_TAGS = ["family", "variant", "profile", "data"]  # From the run to its logged model.

logger = logging.getLogger(__name__)


def attach_logged_model(run: IndexedRun, record: TrainingRecord, model_runs: Sequence[IndexedRun]) -> None:
    """Give `run` the logged model of `record`: as an input if one of `model_runs` has logged it, else as an output."""
    client = run.repository.client
    source_runs = (other for other in model_runs if other is not run and not other.is_deleted)
    if model_id := next(filter(None, (other.find_logged_model() for other in source_runs)), None):
        client.log_inputs(run.id, models=[LoggedModelInput(model_id)])
    else:
        model_id = run.find_logged_model() or create_logged_model(run, record)  # An interrupted call leaves one.
        outputs = client.get_run(run.id).outputs
        if not (outputs and any(output.model_id == model_id for output in outputs.model_outputs)):
            client.log_outputs(run.id, [LoggedModelOutput(model_id, step=0)])
    run.log_tags({LOGGED_MODEL_TAG: model_id})


def create_logged_model(run: IndexedRun, record: TrainingRecord) -> str:
    """Create a logged model for `record`, without files, and return its id. `run` is its source run."""
    tags = {key: record["tags"][key] for key in COPIED_TAGS if key in record["tags"]}
    tags |= build_source_tags(record["tags"])
    tags |= {"reference": get_reference(record), "fingerprint": record["fingerprint"]}
    model = run.repository.client.create_logged_model(
        run.experiment_id,
        name=re.sub(r"""[/:.%"']""", "_", record["name"]),  # MLflow rejects these characters.
        source_run_id=run.id,
        tags=tags | {DESCRIPTION_TAG: describe_model(record)},
        params={key: str(value) for key, value in record["params"].items()},
    )
    return str(model.model_id)


def upload_logged_model(run: IndexedRun, directory: Path) -> None:
    """Upload the model in `directory` to the logged model whose source is `run`, if any, and set its status."""
    if model_id := run.find_logged_model():
        with create_mlflow_model(directory, run.id, model_id) as mlflow_model:
            run.repository.client.log_model_artifacts(model_id, mlflow_model)
        if error := find_loading_error(directory):
            logger.warning("the logged model %s has its weights, but cannot be served: %s", model_id, error)
        run.repository.client.finalize_logged_model(model_id, "FAILED" if error else "READY")
