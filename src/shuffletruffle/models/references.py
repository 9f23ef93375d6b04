"""Finding a project's models, and resolving a reference such as `n_cnn@3f9a12c0` to a directory."""

from pathlib import Path

from shuffletruffle.errors import UserError
from shuffletruffle.files import FileMap
from shuffletruffle.models.dvc_cache import DvcCache, find_pipelines
from shuffletruffle.models.model_store import (
    RECORD_FILE,
    StoredModel,
    add_model,
    get_reference,
    get_store_directory,
    list_stored_models,
    read_record,
)
from shuffletruffle.workspace import get_project


def find_unstored_models() -> dict[str, FileMap]:
    """Return the files of the project's models that are only in a DVC cache, by reference."""
    caches = map(DvcCache, find_pipelines(get_project()))
    return {reference: files for cache in caches for reference, files in cache.find_unstored_models().items()}


def list_project_models() -> list[StoredModel]:
    """Return the project's models, oldest first, including those that are only in a DVC cache. Nothing is copied."""
    models = list(list_stored_models())
    if unstored := find_unstored_models():
        checked_out = {
            get_reference(read_record(path)): path.parent
            for pipeline in find_pipelines(get_project())
            for path in pipeline.glob(f"data/models/**/{RECORD_FILE}")
        }
        for reference, files in unstored.items():
            directory = checked_out.get(reference, get_store_directory() / reference)
            models.append(StoredModel(directory, read_record(files[RECORD_FILE])))
    return sorted(models, key=lambda model: model.record["started_at"])


def resolve_model(model: str | Path) -> Path:
    """Return the directory of `model`, a path or a reference. A model that only DVC has is added to the store."""
    for directory in (Path(model), get_store_directory() / model):
        if directory.exists():
            return directory
    if "@" in Path(model).name and (files := find_unstored_models().get(Path(model).name)):
        return add_model(files).directory
    raise UserError(f"{model} is neither a directory nor a reference that `shuffletruffle models` lists")
