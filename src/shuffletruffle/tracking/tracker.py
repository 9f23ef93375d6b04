"""Logging to MLflow from a stage. A failure of MLflow causes one warning, and never fails the stage."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shuffletruffle.files import list_files
from shuffletruffle.models.model_store import RECORD_FILE, StoredModel, TrainingRecord, get_identity, read_record
from shuffletruffle.tracking.provenance import Origin
from shuffletruffle.tracking.run_index import RunIndex
from shuffletruffle.tracking.stage_results import StageResult, list_workspace_results, write_manifest
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.tracking.sync import RunRecord, sync_runs
from shuffletruffle.tracking.system_metrics import SystemMonitor
from shuffletruffle.workspace import LAUNCHED_VARIABLE, get_project

logger = logging.getLogger(__name__)


class Tracker:
    """Logs the runs of the trainings `records`, until the first failure."""

    def __init__(self, records: Iterable[TrainingRecord]) -> None:
        self.store = TrackingStore.for_project(get_project())
        self.index = RunIndex(self.store, {record["fingerprint"] for record in records})
        # SQLite is unsafe across hosts. A launched training is logged by the stage that launched it.
        self.is_active = not (self.store.database and os.environ.get(LAUNCHED_VARIABLE))

    def try_call[Result](self, function: Callable[[], Result]) -> Result | None:
        """Return the result of `function`, or None if it or an earlier call failed."""
        if not self.is_active:
            return None
        try:
            return function()
        except Exception as error:
            self.is_active = False
            logger.debug("MLflow failed here", exc_info=True)
            logger.warning(
                "%s. The stage continues, and `shuffletruffle restore` logs what is missing later",
                self.store.describe_error(error),
            )
            return None

    @contextmanager
    def open_run(self, record: TrainingRecord) -> Iterator[Callable[[list[dict[str, float]]], None]]:
        """Start the run of `record`, and yield a callback that logs its history. Only `sync_runs` finishes a run."""
        run = self.try_call(lambda: self.index.start_run(record, Origin.from_environment()))
        if run is None:
            yield lambda _: None
            return
        monitor = SystemMonitor(run, record["started_at"])

        def log_progress(history: list[dict[str, float]]) -> None:
            self.try_call(lambda: run.repository.log_history(run.id, history))
            self.try_call(monitor.log_sample)

        try:
            yield log_progress
            self.try_call(monitor.log_sample)  # A model whose classifier is reused reports no progress.
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            self.try_call(lambda: run.repository.client.set_terminated(run.id, status))
            raise

    def log_model(self, model: StoredModel) -> None:
        """Finish the run of `model`, and create its logged model."""
        self.try_call(lambda: sync_runs(self.index, [RunRecord(model)]))


class ModelOutputs(NamedTuple):
    """The files and metrics that a stage produced for the model in `model_directory`."""

    model_directory: Path
    files: list[Path]
    metrics: dict[str, float] = {}


def log_stage_results(stage: str, output_directory: Path, outputs: list[ModelOutputs], *, shared: bool = False) -> None:
    """Log `outputs` to their models' runs, and list them in a manifest from which they can be restored.

    Args:
        stage: The name under which each run records these results.
        output_directory: It holds the files of `outputs`, and gets the manifest.
        outputs: One entry for each model.
        shared: Whether the files are about the whole lineup, and so are no reason for a model to get another run.
    """
    models = [StoredModel(entry.model_directory, read_record(entry.model_directory / RECORD_FILE)) for entry in outputs]
    stage_output = list_files(output_directory)
    results = [
        StageResult(
            stage,
            get_identity(model.record),
            Origin.from_environment(),
            stage_output,
            [file.relative_to(output_directory).as_posix() for file in entry.files],
            entry.metrics,
            is_shared=shared,
        )
        for model, entry in zip(models, outputs, strict=True)
    ]
    tracker = Tracker(model.record for model in models)
    tracker.try_call(lambda: sync_runs(tracker.index, generate_run_records(tracker.index, models, results)))
    write_manifest(output_directory, results)


def generate_run_records(index: RunIndex, models: list[StoredModel], results: list[StageResult]) -> Iterator[RunRecord]:
    """Yield a record for each of `models`, and then for its entry in `results`.

    A result that a run of another origin already has is assigned to that origin, so it gets no second run.
    """
    yield from map(RunRecord, models)
    origin = Origin.from_environment()
    workspace_results = list_workspace_results(Path())
    origin_has_runs = origin == Origin() or any(index.find_run(model.record, origin) for model in models)
    for model, result in zip(models, results, strict=True):
        if not index.find_run(model.record, origin):
            if matching_runs := [run for run in index.list_model_runs(model.record) if run.has_result(result)]:
                result.origin = matching_runs[0].origin
            elif result.is_shared and origin_has_runs:
                continue
        other_results = [
            other
            for other in workspace_results
            if other.model_identity == result.model_identity and other.stage != result.stage
        ]
        yield RunRecord(model, result, other_results, replace=True)
