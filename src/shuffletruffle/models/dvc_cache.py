"""Reading DVC's cache, which holds the outputs of every run, experiment and pull."""

import json
import re
from functools import cached_property
from pathlib import Path

from shuffletruffle.files import MANIFEST_PATTERN, FileMap
from shuffletruffle.models.model_store import (
    MODEL_FILE,
    RECORD_FILE,
    WEIGHTS_FILE,
    add_model,
    get_reference,
    get_removal_marker,
    get_store_directory,
    read_record,
)
from shuffletruffle.workspace import read_git_output

DIRECTORY_HASH = r"[0-9a-f]{32}\.dir"


def find_pipelines(project: Path) -> list[Path]:
    """Return the DVC projects among `project` and its immediate subdirectories."""
    return [path for path in (project, *sorted(project.iterdir())) if (path / ".dvc/config").is_file()]


class DvcCache:
    """The cache of the DVC project in the directory `pipeline`."""

    def __init__(self, pipeline: Path) -> None:
        from dvc.config import Config  # Not at the top, because loading a model must work without DVC installed.

        self.pipeline = pipeline
        configured_directory = Config(str(pipeline / ".dvc")).get("cache", {}).get("dir")
        self.objects = Path(configured_directory or pipeline / ".dvc/cache", "files/md5")

    def get_path(self, md5: str) -> Path:
        """Return the path of the cached object `md5`, which may not exist."""
        return self.objects / md5[:2] / md5[2:]

    def read_listing(self, md5: str) -> dict[str, str]:
        """Return the MD5 of each file in the cached directory `md5`. Empty if the cache lacks that directory."""
        if not (md5.endswith(".dir") and self.get_path(md5).exists()):
            return {}
        return {entry["relpath"]: entry["md5"] for entry in json.loads(self.get_path(md5).read_bytes())}

    def list_files(self, md5: str) -> FileMap:
        """Return the files of the directory `md5`. After `dvc gc` or a pull without images, some may not exist."""
        listing = self.read_listing(md5).items()
        return {name: self.get_path(file_md5) for name, file_md5 in listing if not Path(name).match(MANIFEST_PATTERN)}

    @cached_property
    def directories(self) -> dict[str, FileMap]:
        """The files of each cached directory, by MD5, newest first. A shared cache includes other projects'."""
        paths = sorted(self.objects.glob("*/*.dir"), key=lambda path: -path.stat().st_mtime)
        return {md5: self.list_files(md5) for md5 in (path.parent.name + path.name for path in paths)}

    @cached_property
    def locked_hashes(self) -> set[str]:
        """The directory hashes in this pipeline's dvc.lock: in the workspace, any commit or any experiment."""
        lock = self.pipeline / "dvc.lock"
        history = read_git_output(
            self.pipeline, "log", "--all", "--full-history", "--format=", "-pU0", "--text", "--", lock.name
        )
        return set(re.findall(DIRECTORY_HASH, history + (lock.read_text(encoding="utf-8") if lock.exists() else "")))

    def find_unstored_models(self) -> dict[str, FileMap]:
        """Return this pipeline's models that the store lacks, by reference: pulled ones, and those of 0.1.0."""
        is_default_cache = self.objects.resolve().is_relative_to(self.pipeline.resolve())
        models = {}
        for md5, files in self.directories.items():
            if files.keys() >= {RECORD_FILE, MODEL_FILE, WEIGHTS_FILE} and all(map(Path.exists, files.values())):
                record = read_record(files[RECORD_FILE])
                reference = get_reference(record)
                if (get_store_directory() / reference).exists() or get_removal_marker(reference).exists():
                    continue
                predates_store = not record["parts"]
                if (predates_store and is_default_cache) or md5 in self.locked_hashes:
                    models[reference] = files
        return models

    def import_models(self) -> None:
        """Add the models that only this cache has to the model store."""
        for files in self.find_unstored_models().values():
            add_model(files)
