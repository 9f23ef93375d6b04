"""Running a training job, with its cache keys, checkpoints, MLflow run and entry in the model store."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
from filelock import FileLock

from shuffletruffle.files import copy_files, hash_json, list_files, read_json, write_json
from shuffletruffle.fork_server import PRELOAD_VARIABLE
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.dvc_cache import DvcCache
from shuffletruffle.models.model_store import (
    RECORD_FILE,
    StoredModel,
    TrainingRecord,
    add_model,
    list_stored_models,
    read_record,
)
from shuffletruffle.models.storage import CODE_DIRECTORY, check_weights, save_model
from shuffletruffle.models.trust import TRUST_DIRECTORY, is_trusted, mark_trusted
from shuffletruffle.params.base import flatten_keys
from shuffletruffle.pipeline.plans import compute_cache_keys, hash_data
from shuffletruffle.pipeline.stage import FORCED, StageContext, write_output
from shuffletruffle.tracking.provenance import Origin, Provenance, collect_provenance, merge_provenance
from shuffletruffle.tracking.tracker import Tracker
from shuffletruffle.training.checkpoint import Checkpoint
from shuffletruffle.training.device import describe_device, describe_precision
from shuffletruffle.training.loop import History, Trainer, find_best_epoch
from shuffletruffle.workspace import LAUNCHED_VARIABLE, LAUNCHER_VARIABLE, get_project

logger = logging.getLogger(__name__)

MODEL_KEY_NAME = "model"  # The name of the whole model's cache key. The other keys are named after components.


@dataclass(frozen=True)
class Component:
    """A model's solver or classifier. Components with the same `plan_digest`, on the same data, are trained once."""

    plan_digest: str
    create_trainer: Callable[[Classifier], Trainer]


@dataclass(frozen=True)
class TrainingJob:
    """The description of one model's training, which a stage passes to `run_training_job`."""

    name: str
    experiment: str  # The name of the MLflow experiment.
    context: StageContext
    data_files: list[Path]  # Their contents are part of the cache keys.
    has_public_data: bool
    params: dict[str, Any]
    tags: dict[str, str]
    build_model: Callable[[], Classifier]
    components: dict[str, Component]  # In training order: an optional "solver", then "classifier".
    validate: Callable[[Classifier], float | None] = lambda _: None  # Returns the validation accuracy.


def run_training_job(job: TrainingJob, output_directory: Path) -> None:
    """Train the model of `job` unless the model store has it, and copy it to `output_directory`.

    A forced stage always trains. The model is stored before it is copied or logged, so a later failure loses no work.
    """
    plan_digests = {name: component.plan_digest for name, component in job.components.items()}
    keys = compute_cache_keys(plan_digests | {MODEL_KEY_NAME: job.context.plan.digest}, job.data_files)
    model_key = keys[MODEL_KEY_NAME]
    is_forced = job.context.is_forced()
    launcher = os.environ.get(LAUNCHER_VARIABLE)
    if launcher and (is_forced or not find_stored_model(model_key, job.context)):
        launch_stage(launcher, is_forced)
        is_forced = False
    with create_key_lock(model_key):
        model = None if is_forced else find_stored_model(model_key, job.context)
        if model:
            logger.info("%s: using the stored model %s", job.name, model.directory.name)
            check_weights(model.directory, model.record["weights_sha256"])
            tracker = Tracker([model.record])
        else:
            record = create_record(job, keys)
            tracker = Tracker([record])
            model = train_model(job, record, tracker, reuse_components=not is_forced)
    if LAUNCHED_VARIABLE not in os.environ:
        with write_output(output_directory) as staging:
            copy_files(list_files(model.directory), staging)
    tracker.log_model(model)


def find_stored_model(key: str, context: StageContext) -> StoredModel | None:
    """Return a trusted stored model with `key`. Of several, that is the one in dvc.lock, or else the latest."""
    models = [model for model in list_stored_models() if model.record["key"] == key and is_model_trusted(model)]
    locked_id = read_locked_training_id(context) if len(models) > 1 and not os.environ.get(LAUNCHER_VARIABLE) else None
    return max(
        models, key=lambda model: (model.record["training_id"] == locked_id, model.record["started_at"]), default=None
    )


def is_model_trusted(model: StoredModel) -> bool:
    code_directory = model.directory / CODE_DIRECTORY
    return not code_directory.exists() or is_trusted(code_directory)


def read_locked_training_id(context: StageContext) -> str | None:
    """Return the training id of the model that dvc.lock names for this stage, if DVC's cache has its record."""
    outs = context.definition.outs if context.definition else []
    paths = [DvcCache(Path.cwd()).list_files(out.hash_info.value).get(RECORD_FILE) for out in outs if out.hash_info]
    return next((read_record(path)["training_id"] for path in paths if path and path.exists()), None)


def launch_stage(launcher: str, is_forced: bool) -> None:
    """Rerun this script through `launcher`, to train into the model store. The output is written on this host."""
    environment = {name: value for name, value in os.environ.items() if name != LAUNCHER_VARIABLE}
    environment |= {LAUNCHED_VARIABLE: FORCED if is_forced else "1", PRELOAD_VARIABLE: "0"}
    environment["SLURM_DISABLE_STATUS"] = "1"  # Otherwise `srun` only prints its status on the first Ctrl-C.
    with subprocess.Popen([*shlex.split(launcher), sys.executable, *sys.orig_argv[1:]], env=environment) as process:
        try:
            process.wait()
        finally:
            process.terminate()
    if process.returncode:
        raise SystemExit(abs(process.returncode))


def create_record(job: TrainingJob, keys: dict[str, str]) -> TrainingRecord:
    """Return the fields of the training record of `job` that are known before training."""
    identity = load_run_identity(get_checkpoint_directory(keys[MODEL_KEY_NAME]))
    return {
        "name": job.name,
        "experiment": job.experiment,
        "key": keys[MODEL_KEY_NAME],
        "fingerprint": hash_json([keys[MODEL_KEY_NAME], identity["training_id"]]),
        "parts": {name: keys[name] for name in job.components},
        "public_data": job.has_public_data,
        "params": {key: value for key, value in flatten_keys(job.params).items() if value is not None},
        "tags": job.tags | Origin.from_environment().tags | {"data_hash": hash_data(job.data_files)[:12]},
        "training_id": identity["training_id"],
        "started_at": identity["started_at"],
    }


def train_model(job: TrainingJob, record: TrainingRecord, tracker: Tracker, *, reuse_components: bool) -> StoredModel:
    """Train the model of `job`, complete `record`, and add both to the model store.

    With `reuse_components`, a component that a stored model has is copied instead of trained.
    """
    logger.info("%s: %s", job.name, ", ".join(f"{key}={value}" for key, value in record["params"].items()))
    model = job.build_model()
    job.context.require_unmodified()  # Once the model is built, all of its code has been imported.
    hardware = {"device": describe_device(model.mean.device), "precision": describe_precision(model.mean.device)}
    provenance = collect_provenance(job.context.plan.list_files()) | hardware
    job_tags = record["tags"]
    record |= {"tags": job_tags | provenance, "histories": {}, "provenance": {}}
    with tracker.open_run(record) as log_history:
        train_components(job, model, record, provenance, log_history, reuse_components=reuse_components)
        # A copied or resumed component has a different provenance than this process.
        solver_tags = {f"solver.{tag}": value for tag, value in record["provenance"].get("solver", {}).items()}
        record["tags"] = job_tags | record["provenance"]["classifier"] | solver_tags
        stored_model = store_model(job, model, record)
    delete_checkpoints(record)
    return stored_model


def train_components(
    job: TrainingJob,
    model: Classifier,
    record: TrainingRecord,
    provenance: Provenance,
    log_history: Callable[[History], None],
    *,
    reuse_components: bool,
) -> None:
    """Train or copy each component of `model`, and add its history and provenance to `record`."""
    for name, component in job.components.items():
        key = record["parts"][name]
        with create_key_lock(key):  # Parallel jobs wait here for the one that trains a shared component.
            source = find_model_with_component(name, key) if reuse_components else None
            if source:
                result = copy_component(model, name, source)
            else:
                on_history = log_history if name == "classifier" else lambda _: None
                result = fit_component(component.create_trainer(model), name, key, provenance, on_history)
        record["histories"][name], record["provenance"][name] = result


def store_model(job: TrainingJob, model: Classifier, record: TrainingRecord) -> StoredModel:
    """Add the summary of the trained `model` to `record`, and add both to the model store."""
    with TemporaryDirectory(dir=get_checkpoint_directory(str(record["key"]))) as temporary:
        directory = Path(temporary)
        record |= {
            "weights_sha256": save_model(model, directory),
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "kept_epoch": int(find_best_epoch(record["histories"]["classifier"])["epoch"]),
            "acc_val": job.validate(model),
            "train_seconds": sum(epoch["seconds"] for history in record["histories"].values() for epoch in history),
        }
        write_json(directory / RECORD_FILE, record)
        mark_trusted(directory / CODE_DIRECTORY, get_project() / TRUST_DIRECTORY)
        return add_model(list_files(directory))


def delete_checkpoints(record: TrainingRecord) -> None:
    """Delete the checkpoints of the model of `record`, whose lock the caller holds, and of its components."""
    shutil.rmtree(get_checkpoint_directory(str(record["key"])))
    for key in record["parts"].values():
        with create_key_lock(key):
            shutil.rmtree(get_checkpoint_directory(key), ignore_errors=True)


def fit_component(
    trainer: Trainer, name: str, key: str, provenance: Provenance, on_history: Callable[[History], None]
) -> tuple[History, Provenance]:
    """Train the component `name`, resuming from the checkpoint of `key` if there is one."""
    logger.info("%s: on %s, in %s", trainer.task.name, provenance["device"], provenance["precision"])
    checkpoint = Checkpoint(get_checkpoint_directory(key) / f"{name}.pt", provenance)
    return trainer.fit(checkpoint, on_history), merge_provenance(checkpoint.saved_provenance)


def find_model_with_component(name: str, key: str) -> StoredModel | None:
    """Return the latest stored model whose component `name` has `key`, or None."""
    models = (model for model in list_stored_models() if model.record["parts"].get(name) == key)
    return max(models, key=lambda model: model.record["started_at"], default=None)


def copy_component(model: Classifier, name: str, source: StoredModel) -> tuple[History, Provenance]:
    """Load the weights of the component `name` from `source` into `model`. No code of `source` is executed."""
    logger.info("Reusing the %s of %s", name, source.directory.name)
    weights = safetensors.torch.load_file(check_weights(source.directory, source.record["weights_sha256"]))
    is_solver = name == "solver"
    component_weights = {key: tensor for key, tensor in weights.items() if key.startswith("solver.") == is_solver}
    model.load_state_dict(component_weights, strict=False)
    return source.record["histories"][name], {"donor": source.directory.name} | source.record["provenance"][name]


def get_checkpoint_directory(key: str) -> Path:
    """Return the directory for `key`. It is outside stage outputs and temporary copies, both of which DVC deletes."""
    return get_project() / ".checkpoints" / key[:16]


def create_key_lock(key: str) -> FileLock:
    return FileLock(get_checkpoint_directory(key).with_suffix(".lock"))


def load_run_identity(directory: Path) -> dict[str, Any]:
    """Read or create the training id and start time in `directory`, so that a resumed training keeps its MLflow run."""
    path = directory / "identity.json"
    if not path.exists():
        write_json(path, {"training_id": uuid.uuid4().hex, "started_at": time.time()})
    return dict(read_json(path))
