"""The model store: every trained model, outside DVC's outputs so that no change of params or data deletes it."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from filelock import FileLock

from shuffletruffle.errors import UserError
from shuffletruffle.files import FileMap, copy_files, generate_staging_path, hash_json, read_json, write_text
from shuffletruffle.migrations.models import migrate_training_record
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.workspace import get_project

WEIGHTS_FILE = "weights.safetensors"
MODEL_FILE = "model.json"
RECORD_FILE = "training.json"


class TrainingRecord(TypedDict):
    """The content of training.json. The keys that are not required are added during or after training."""

    name: str
    experiment: str  # The MLflow experiment.
    key: str | None  # The model's cache key. None in releases up to 0.2.0.
    parts: dict[str, str]  # The cache key of each component.
    fingerprint: str  # Identifies one training of this key.
    training_id: str
    started_at: float
    public_data: bool
    params: dict[str, Any]
    tags: dict[str, str]
    histories: NotRequired[dict[str, list[dict[str, float]]]]  # By component, the metrics of each epoch.
    provenance: NotRequired[dict[str, dict[str, str]]]  # By component.
    weights_sha256: NotRequired[str]
    parameters: NotRequired[int]
    kept_epoch: NotRequired[int]  # The epoch whose weights were saved.
    acc_val: NotRequired[float | None]
    train_seconds: NotRequired[float]


@dataclass(frozen=True)
class StoredModel:
    directory: Path
    record: TrainingRecord


def get_store_directory() -> Path:
    """Return the directory of the current project's model store."""
    return get_project() / "shelf"


def read_record(path: Path) -> TrainingRecord:
    """Read the training.json at `path`, of any release."""
    return cast(TrainingRecord, migrate_training_record(read_json(path)))


def get_identity(record: TrainingRecord) -> tuple[str, str]:
    """Return the fingerprint and weights checksum of `record`, which together identify a trained model."""
    return record["fingerprint"], record["weights_sha256"]


def get_reference(record: TrainingRecord) -> str:
    """Return the reference of the model of `record`, such as `n_cnn@3f9a12c0`."""
    return f"{record['name']}@{hash_json(get_identity(record))[:8]}"


def list_stored_models() -> Iterator[StoredModel]:
    """Yield the models in the store, sorted by reference."""
    for path in sorted(get_store_directory().glob(f"[!.]*@*/{RECORD_FILE}")):
        yield StoredModel(path.parent, read_record(path))


def add_model(files: FileMap) -> StoredModel:
    """Copy a model's `files` into the store, unless it is there already."""
    record = read_record(files[RECORD_FILE])
    store = get_store_directory()
    directory = store / get_reference(record)
    if directory.parent != store or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
        raise UserError(f"{files[RECORD_FILE]} is corrupt: the model's name or one of its paths leads outside {store}")
    with FileLock(store / ".lock"):
        if not directory.exists():
            with OutputDirectory(directory, "store").write(with_manifest=False) as staging:
                copy_files(files, staging)
    return StoredModel(directory, record)


def get_removal_marker(reference: str) -> Path:
    """Return the path of the file that keeps the removed model `reference` from being imported from DVC again."""
    return get_store_directory() / ".removed" / reference


def remove_model(reference: str) -> None:
    """Delete the model `reference` from the store, and mark it as removed."""
    write_text(get_removal_marker(reference), "")
    if (directory := get_store_directory() / reference).exists():
        shutil.rmtree(directory.rename(generate_staging_path(directory)))
