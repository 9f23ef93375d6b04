"""The one function that logs stored models and stage results to MLflow.

It is idempotent and only adds, so whatever a user wrote, renamed or deleted in MLflow stays that way.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from shuffletruffle.models.model_store import StoredModel, TrainingRecord
from shuffletruffle.tracking.logged_models import attach_logged_model, upload_logged_model
from shuffletruffle.tracking.provenance import Origin
from shuffletruffle.tracking.run_index import LOGGED_MODEL_TAG, MODEL_TAG, PENDING_SUFFIX, IndexedRun, RunIndex
from shuffletruffle.tracking.stage_results import StageResult

logger = logging.getLogger(__name__)

MODEL_SAVED = "saved"  # The value of `MODEL_TAG`.


@dataclass(frozen=True)
class RunRecord:
    """What MLflow must hold: a run for `model` and, in the run for its origin, `result`."""

    model: StoredModel
    result: StageResult | None = None
    other_results: Sequence[StageResult] = ()  # A run that is created for `result` gets these too.
    replace: bool = False  # Whether `result` replaces a different result of the same stage.


@dataclass
class UploadQueue:
    """The functions that upload the remaining files, by run id and `results.*` tag."""

    share_images: bool
    uploads: dict[tuple[str, str], tuple[IndexedRun, Callable[[], None]]] = field(default_factory=dict)
    withheld_names: set[str] = field(default_factory=set)


def sync_runs(index: RunIndex, records: Iterable[RunRecord], *, share_images: bool = False) -> None:
    """Log whatever the runs in `index` lack of `records`.

    Args:
        index: It is updated after each record, so a generator of `records` may query it.
        records: Their files are uploaded last, so that a failing artifact store delays no metric or status.
        share_images: Also upload the figures that show a user's own images.
    """
    queue = UploadQueue(share_images)
    for record in records:
        run = sync_model(index, record.model, None, queue)
        if record.result:
            training_record = record.model.record
            origin = record.result.origin or run.origin
            is_new_run = index.find_run(training_record, origin) is None
            run = sync_model(index, record.model, origin, queue)
            sync_result(run, record.result, training_record, queue, replace=record.replace)
            for result in record.other_results if is_new_run else []:
                sync_result(run, result, training_record, queue, replace=False)
    upload_files(queue)


def sync_model(index: RunIndex, model: StoredModel, origin: Origin | None, queue: UploadQueue) -> IndexedRun:
    """Return the finished run of `model` for `origin`, by default its first. A missing run is created."""
    record = model.record
    run = index.find_run(record, origin)
    if run is None:
        run = index.start_run(record, origin or Origin.from_tags(record["tags"]))
        run.log_tags({"weights_sha256": record["weights_sha256"], MODEL_TAG: MODEL_SAVED + PENDING_SUFFIX})
    if run.is_deleted:
        return run
    model_state = run.tags.get(MODEL_TAG)
    if model_state == MODEL_SAVED or (run.is_finished and not model_state):  # Release 0.1.0 wrote no such tag.
        return run
    if LOGGED_MODEL_TAG not in run.tags:
        attach_logged_model(run, record, index.list_model_runs(record))
    if not run.is_finished:
        finish_run(run, record)
    queue.uploads[run.id, MODEL_TAG] = run, partial(upload_logged_model, run, model.directory)
    return run


def finish_run(run: IndexedRun, record: TrainingRecord) -> None:
    """Log the remaining epochs and the summary of the training `record`, and mark `run` as finished."""
    for component, history in record["histories"].items():
        run.repository.log_history(run.id, history, prefix="" if component == "classifier" else f"{component}_")
    summary = {
        "acc_val": record.get("acc_val"),
        "parameters": record.get("parameters"),
        "kept_epoch": record.get("kept_epoch"),
        "train_seconds": record["train_seconds"],
    }
    metrics: dict[str, float] = {name: value for name, value in summary.items() if value is not None}
    run.log_tags({MODEL_TAG: MODEL_SAVED + PENDING_SUFFIX}, metrics)
    end_time = round(1000 * (record["started_at"] + record["train_seconds"]))
    run.repository.client.set_terminated(run.id, end_time=end_time)
    run.is_finished = True


def sync_result(
    run: IndexedRun, result: StageResult, record: TrainingRecord, queue: UploadQueue, *, replace: bool
) -> None:
    """Log the metrics of `result` to `run`, and add its files to `queue`. Only `replace` overwrites another result."""
    result_tag = f"results.{result.stage}"
    withheld_tag = f"withheld.{result.stage}"
    pending_tags = {result_tag: result.digest + PENDING_SUFFIX}
    if run.is_deleted:
        return
    if not run.has_result(result) and (replace or result_tag not in run.tags):
        run.log_tags(pending_tags, result.metrics)
    if result_tag not in run.tags or not run.has_result(result):
        return
    if queue.share_images and run.tags.get(withheld_tag):
        run.log_tags(pending_tags)
    if run.tags[result_tag].endswith(PENDING_SUFFIX):
        files, withheld_names = result.select_files(with_images=queue.share_images or record["public_data"])
        queue.uploads[run.id, result_tag] = run, partial(run.repository.upload_files, run.id, files)
        queue.withheld_names.update(withheld_names)
        if withheld_names or withheld_tag in run.tags:
            run.log_tags({withheld_tag: ", ".join(withheld_names)})


def upload_files(queue: UploadQueue) -> None:
    """Upload the files in `queue`, and remove the pending suffix from their tags."""
    for (_, tag), (run, upload) in queue.uploads.items():
        upload()
        run.log_tags({tag: run.tags[tag].removesuffix(PENDING_SUFFIX)})
    if queue.withheld_names:
        logger.info(
            "Left out of MLflow: your own images, in %s. `shuffletruffle restore --share-images` adds them",
            ", ".join(sorted(queue.withheld_names)),
        )
