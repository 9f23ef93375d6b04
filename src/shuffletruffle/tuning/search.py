"""An Optuna study that is stored in a directory: sampling its trials, pruning them, and recording their results."""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from shuffletruffle.errors import UserError
from shuffletruffle.pipeline.overrides import override_settings
from shuffletruffle.tracking.searches import SearchTracker, TrialRecord
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.training.loop import History
from shuffletruffle.tuning.definition import SearchDefinition
from shuffletruffle.tuning.metrics import summarize_epoch
from shuffletruffle.tuning.space import format_settings
from shuffletruffle.tuning.trial import PruningCallback, TrialRequest, TrialResult
from shuffletruffle.workspace import get_project

logger = logging.getLogger(__name__)

STUDY_NAME = "search"
JOURNAL_FILE = "journal.log"
WARMUP_PERCENT = 25  # Of a trial's epochs. A high learning rate looks worse than it is before the schedule decays.
RANDOM_TRIAL_COUNT = 5  # The sampler and the pruner start to use results once this many trials have them.
TrialRunner = Callable[[TrialRequest, PruningCallback], TrialResult]


@dataclass(frozen=True)
class FinishedTrial:
    number: int
    settings: dict[str, Any]
    result: TrialResult

    @classmethod
    def from_optuna(cls, trial: FrozenTrial) -> "FinishedTrial":
        return cls(trial.number, trial.user_attrs["settings"], TrialResult.model_validate(trial.user_attrs["result"]))


class Search:
    """The study of `definition`, which `open_search` returns. Several threads may call `run_trials` at once."""

    def __init__(self, definition: SearchDefinition, store: TrackingStore) -> None:
        self.definition = definition
        self.lock = threading.Lock()
        self.storage = open_journal(definition.directory / JOURNAL_FILE)
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=STUDY_NAME,
            direction=definition.metric.direction,
            pruner=optuna.pruners.MedianPruner(RANDOM_TRIAL_COUNT, WARMUP_PERCENT, n_min_trials=3),
            load_if_exists=True,
        )
        if "id" not in self.study.user_attrs:  # Another study with the same key, as after a restart, gets its own runs.
            self.study.set_user_attr("id", f"{definition.key}-{uuid.uuid4().hex[:8]}")
        run_name = f"tune {definition.model_name}"
        self.tracker = SearchTracker(store, self.study.user_attrs["id"], run_name, definition.to_params())
        self.interrupted_numbers = [trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])]

    def list_finished_trials(self) -> list[FinishedTrial]:
        """Return the complete, pruned and failed trials, in order."""
        trials = self.study.get_trials(deepcopy=False)
        return [FinishedTrial.from_optuna(trial) for trial in trials if trial.state.is_finished()]

    def find_best_trial(self) -> FinishedTrial | None:
        """Return the best complete trial, or None. Ties go to the earliest."""
        has_result = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return FinishedTrial.from_optuna(self.study.best_trial) if has_result else None

    def run_trials(self, run_trial: TrialRunner, trial_count: int) -> None:
        """Train trials with `run_trial`, the interrupted ones first, until the study has `trial_count` in total."""
        while trial := self.start_trial(trial_count):
            result = self.find_duplicate_result(trial) or self.train_trial(trial, run_trial)
            self.finish_trial(trial, result)

    def start_trial(self, trial_count: int) -> Trial | None:
        """Return an interrupted or a new trial with its settings sampled, or None if `trial_count` is reached."""
        with self.lock:
            if self.interrupted_numbers:
                study_id = self.storage.get_study_id_from_name(STUDY_NAME)
                number = self.interrupted_numbers.pop(0)
                trial = Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
            elif len(self.study.get_trials(deepcopy=False)) < trial_count:
                trial = self.study.ask()
            else:
                return None
            # With one seed per trial, a resumed search continues the sequence of samples instead of repeating it.
            seed = hash((self.definition.config.seed, trial.number)) % 2**32
            self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed)
            settings = {name: values.suggest_value(trial, name) for name, values in self.definition.space.items()}
            trial.set_user_attr("settings", settings)
            return trial

    def find_duplicate_result(self, trial: Trial) -> TrialResult | None:
        """Return the result of a complete trial with the same settings as `trial`, or None."""
        complete_trials = self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        params = trial.params
        duplicates = (other for other in complete_trials if other.params == params)
        return next((FinishedTrial.from_optuna(duplicate).result for duplicate in duplicates), None)

    def train_trial(self, trial: Trial, run_trial: TrialRunner) -> TrialResult:
        definition = self.definition
        try:
            config = override_settings(definition.config, definition.model_name, trial.user_attrs["settings"])
        except UserError as error:  # Each value is valid, but not their combination.
            return TrialResult(state="failed", error=str(error))
        request = TrialRequest(number=trial.number, config=config, checkpoint_directory=definition.directory)
        return run_trial(request, partial(self.should_prune, trial, request))

    def should_prune(self, trial: Trial, request: TrialRequest, history: History) -> bool:
        """Report the last epoch of `history`. Steps are percentages, since trials may differ in their epoch count."""
        epoch = history[-1]
        if not self.definition.is_pruning or "val_acc" not in epoch:
            return False
        score = summarize_epoch(request.config, epoch, epoch["val_acc"])[self.definition.metric_name]
        step = 100 * len(history) // request.config.model.epochs
        with self.lock:
            if step not in self.study.get_trials(deepcopy=False)[trial.number].intermediate_values:
                trial.report(score, step)
            return bool(trial.should_prune())  # It may be NumPy's type, which JSON cannot serialize.

    def finish_trial(self, trial: Trial, result: TrialResult) -> None:
        """Store `result` in the study, delete the checkpoint of `trial`, and log it."""
        with self.lock:
            trial.set_user_attr("result", result.model_dump())
            if result.state == "complete":
                frozen_trial = self.study.tell(trial, result.metrics[self.definition.metric_name])
            else:  # The sampler avoids the settings of a pruned trial, whereas it would ignore a failed one.
                frozen_trial = self.study.tell(trial, state=TrialState.PRUNED)
            for path in self.definition.directory.glob(f"trial-{trial.number}-*.pt"):
                path.unlink()
            logger.info("%s", self.describe_trial(FinishedTrial.from_optuna(frozen_trial)))
            self.track_trial(frozen_trial)

    def track_trial(self, frozen_trial: FrozenTrial) -> None:
        trial = FinishedTrial.from_optuna(frozen_trial)
        result = trial.result
        tags = {"device": result.device, "precision": result.precision, "error": result.error}
        assert frozen_trial.datetime_start
        assert frozen_trial.datetime_complete
        record = TrialRecord(
            trial.number,
            result.state,
            params=trial.settings,
            tags={name: value for name, value in tags.items() if value},
            metrics=result.metrics,
            history=result.history,
            started_at=frozen_trial.datetime_start.timestamp(),
            ended_at=frozen_trial.datetime_complete.timestamp(),
        )
        self.tracker.log_trial(record)

    def describe_trial(self, trial: FinishedTrial) -> str:
        """Return one line with the settings and the outcome of `trial`."""
        result = trial.result
        name = self.definition.metric_name
        outcomes = {
            "complete": f"{name} {result.metrics.get(name)}",
            "pruned": f"pruned after epoch {len(result.history)}",
            "failed": f"failed: {result.error}",
        }
        return f"trial {trial.number} ({format_settings(trial.settings)}): {outcomes[result.state]}"


@contextmanager
def open_search(definition: SearchDefinition) -> Iterator[Search]:
    """Lock and yield the search of `definition`, with the trials of earlier commands, and mirror it in MLflow."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        lock = FileLock(definition.directory / "search.lock", timeout=0).acquire()
    except Timeout:
        raise UserError("this search is running already. Use --jobs to train several trials at once") from None
    with lock:
        search = Search(definition, TrackingStore.for_project(get_project()))
        try:
            for trial in search.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]):
                search.track_trial(trial)
            yield search
        except BaseException as error:
            search.tracker.finish_search("FAILED" if isinstance(error, Exception) else "KILLED", {}, {})
            raise


def open_journal(path: Path) -> JournalStorage:
    """Return the storage in the file `path`, without any partial last line that a crash has left."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    # Unlike Optuna's default lock, this one is released when its process is killed.
    file_lock: Any = FileLock(path.with_suffix(".lock"))
    return JournalStorage(JournalFileBackend(str(path), file_lock))
