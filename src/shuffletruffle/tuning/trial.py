"""Training one trial as the stage `train` would, but without DVC, MLflow and the model store."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from filelock import FileLock
from pydantic import BaseModel

from shuffletruffle.data.images import Images
from shuffletruffle.errors import UserError
from shuffletruffle.files import hash_json, read_json
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.params.inputs import Inputs
from shuffletruffle.pipeline.plans import FileDigests, Plan, hash_data
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.classifier import compute_validation_accuracy
from shuffletruffle.training.components import create_trainer_factories
from shuffletruffle.training.config import TrainingConfig
from shuffletruffle.training.device import describe_device, describe_precision, set_up_device
from shuffletruffle.training.loop import History, find_best_epoch
from shuffletruffle.tuning.metrics import summarize_epoch

SPLIT_FILES = [Path("data/split", name) for name in ("train.npz", "validation.npz", "inputs.json")]
FIRST_SAVE_SECONDS = 10
PruningCallback = Callable[[History], bool]  # Is called after each epoch, and returns whether to prune the trial.


class SearchInputs(BaseModel):
    """The digests of the data and the code that all trials of a search must use."""

    data_hash: str
    code: FileDigests


class TrialRequest(BaseModel):
    number: int
    config: TrainingConfig
    checkpoint_directory: Path


class TrialResult(BaseModel):
    state: Literal["complete", "pruned", "failed"]
    error: str = ""
    metrics: dict[str, float] = {}  # Those of the trained model, if the trial is complete.
    history: History = []  # The classifier's.
    device: str = ""
    precision: str = ""
    thread_count: int | None = None  # None on a GPU.


class TrialPrunedError(Exception):
    """Ends the training loop of a pruned trial."""


class TrialCheckpoint(Checkpoint):
    """A checkpoint that skips the save at the end of training, since a finished trial keeps no weights."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.next_save_time = time.monotonic() + FIRST_SAVE_SECONDS

    def save(self, state: dict[str, Any]) -> None:
        """Write `state` if the save interval has elapsed."""
        if self.is_due:
            super().save(state)


class TrialTrainer:
    """Trains trials one after another in this process, on data that it loads once. The test split is never read."""

    def __init__(self, search_inputs: SearchInputs) -> None:
        train_path, validation_path, inputs_path = SPLIT_FILES
        self.train_set = Images.load(train_path)
        self.validation_set = Images.load(validation_path)
        self.inputs = Inputs.model_validate(read_json(inputs_path))
        if hash_data(SPLIT_FILES) != search_inputs.data_hash:
            raise build_modified_error(str(train_path.parent))
        self.plan = Plan({}, search_inputs.code)
        self.verified_code_hash = ""
        self.device = set_up_device()

    def run_trial(self, request: TrialRequest, should_prune: PruningCallback) -> TrialResult:
        """Train the trial of `request` until it ends or `should_prune` returns True. A divergence is a failed trial."""
        result = TrialResult(
            state="complete",
            device=describe_device(self.device),
            precision=describe_precision(self.device),
            thread_count=torch.get_num_threads() if self.device.type == "cpu" else None,
        )

        def record_history(history: History) -> None:
            result.history = history
            if should_prune(history) and len(history) < request.config.model.epochs:
                raise TrialPrunedError

        self.require_unmodified_code()
        try:
            model = request.config.build(self.inputs).to(self.device)
            self.fit_components(model, request, result, record_history)
            accuracy = compute_validation_accuracy(model, self.validation_set)
            result.metrics = summarize_epoch(request.config, find_best_epoch(result.history), accuracy)
        except TrialPrunedError:
            result.state = "pruned"
        except (UserError, RuntimeError, ValueError) as error:  # Otherwise the search would retry it on every start.
            result.state = "failed"
            result.error = str(error)
        self.require_unmodified_code()
        return result

    def fit_components(
        self, model: Classifier, request: TrialRequest, result: TrialResult, on_epoch: Callable[[History], None]
    ) -> None:
        """Train `model`, and add its history to `result`. `on_epoch` gets the classifier's epochs."""
        config = request.config
        factories = create_trainer_factories(config, self.train_set, self.validation_set, f"trial {request.number}")
        # Rounding depends on the hardware, so a checkpoint that was resumed on another could not be reproduced.
        hardware = [result.device, result.precision]
        if config.model.solver:  # Trials with the same solver share its checkpoint, and so train it once.
            solver_settings = [config.model.solver.model_dump(), bool(config.model.augment.flip), config.patch_size]
            path = request.checkpoint_directory / f"solver-{hash_json([solver_settings, hardware])[:12]}.pt"
            with FileLock(path.with_suffix(".lock")):
                factories["solver"](model).fit(Checkpoint(path))
        path = request.checkpoint_directory / f"trial-{request.number}-{hash_json(hardware)[:12]}.pt"
        result.history = factories["classifier"](model).fit(TrialCheckpoint(path), on_epoch=on_epoch)

    def require_unmodified_code(self) -> None:
        """Raise `UserError` if the code differs from the search's. It is parsed only if its bytes have changed."""
        code_hash = hash_data([file for file in self.plan.list_files() if file.is_file()])
        if code_hash != self.verified_code_hash and (modified_names := self.plan.list_modified_files()):
            raise build_modified_error(modified_names[0])
        self.verified_code_hash = code_hash


def build_modified_error(path: str) -> UserError:
    return UserError(
        f"{path} has changed during the search. Repeat the command to start a new search, or undo the change to resume"
    )
