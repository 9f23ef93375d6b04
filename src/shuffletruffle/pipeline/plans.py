"""A stage's plan: its resolved settings, and a digest of each file that it executes or reads.

dvc.yaml cannot vary a stage's deps by model, so the first stage writes the plans, and every other depends on its own.
A stage gets settings only from its plan, and its code is found by following imports, so no dependency can be omitted.
"""

import inspect
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shuffletruffle.code_hash import hash_file
from shuffletruffle.files import compute_sha256, hash_json, read_json, write_json
from shuffletruffle.plugins import find_used_files
from shuffletruffle.workspace import PACKAGE

PLANS_DIRECTORY = Path("plans")
STAGES_DIRECTORY = Path("stages")
LOCAL_MARKER = PLANS_DIRECTORY / "local"  # Ignored by git. See `freshness.write_local_marker`.
TRACKING_PACKAGE = PACKAGE / "tracking"  # Excluded from every plan, because it only copies results to MLflow.
FileDigests = dict[str, str]  # By the names that `get_portable_name` returns.


@dataclass(frozen=True)
class Plan:
    """The keyword arguments of a stage's `main` in `settings`, and the digests of its files in `code`."""

    settings: dict[str, Any]
    code: FileDigests

    @classmethod
    def read(cls, path: Path) -> "Plan":
        """Read the plan in the JSON file `path`."""
        return cls(**read_json(path))

    @property
    def digest(self) -> str:
        return hash_json(asdict(self))

    def list_files(self) -> list[Path]:
        """Return the paths of the files in `code`."""
        return [PACKAGE.parent / name if name.startswith(f"{PACKAGE.name}/") else Path(name) for name in self.code]

    def list_modified_files(self) -> list[str]:
        """Return the names in `code` whose files have changed or are missing."""
        current_digests = hash_files(filter(Path.is_file, self.list_files()))
        return [name for name, digest in self.code.items() if current_digests.get(name) != digest]


def compute_cache_keys(plan_digests: dict[str, str], data_files: list[Path]) -> dict[str, str]:
    """Return a key for each of `plan_digests`, which identifies a model or a component trained on `data_files`.

    The model store and the checkpoints use these keys. A plan digest covers settings, code, the files that the network
    reads and its pretrained weights.
    """
    data_digest = hash_data(data_files)
    return {name: hash_json([name, plan_digest, data_digest]) for name, plan_digest in plan_digests.items()}


def hash_data(data_files: list[Path]) -> str:
    """Return one digest of the contents of `data_files`, in order."""
    return hash_json([compute_sha256(file) for file in data_files])


def create_plan(stage: str, settings: dict[str, Any], *extra_files: Path, excluded_paths: Iterable[Path] = ()) -> Plan:
    """Return the plan of the script stages/`stage`.py, with `settings`.

    `extra_files` are files that it loads without an import. `excluded_paths` are paths that it never executes.
    """
    entry_files = [
        file.absolute() for file in (STAGES_DIRECTORY / "__init__.py", STAGES_DIRECTORY / f"{stage}.py", *extra_files)
    ]
    files = find_used_files(entry_files, Path.cwd(), list(excluded_paths))
    return Plan(settings, hash_files(file for file in files if not file.is_relative_to(TRACKING_PACKAGE)))


def hash_files(files: Iterable[Path]) -> FileDigests:
    """Return the digests of `files`. Docstrings are ignored in the library and stages, but not in a user's files."""
    digests = {}
    for file in (Path(os.path.abspath(file)) for file in files):  # noqa: PTH100
        is_pipeline_code = file.is_relative_to(PACKAGE) or file.is_relative_to(STAGES_DIRECTORY.absolute())
        digests[get_portable_name(file)] = hash_file(file, ignore_docstrings=is_pipeline_code)
    return dict(sorted(digests.items()))


def get_portable_name(file: Path) -> str:
    """Return a name for the absolute path `file` that does not depend on where the project or package is."""
    if file.is_relative_to(PACKAGE):
        return file.relative_to(PACKAGE.parent).as_posix()
    return (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file).as_posix()


def get_source_file(value: Any) -> Path:
    """Return the file that defines the class of `value`."""
    path = Path(inspect.getfile(type(value)))
    return path.resolve() if path.resolve().is_relative_to(PACKAGE) else path


def write_plans(plans: dict[str, Plan], directory: Path) -> None:
    """Write `plans` to `directory`, and delete the obsolete ones. Files that are not plans are not deleted."""
    paths = {directory / f"{name}.json": plan for name, plan in plans.items()}
    for path in set(directory.rglob("*.json")) - paths.keys():
        if is_plan_file(path):
            path.unlink()
    for path, plan in paths.items():
        write_json(path, asdict(plan))


def is_plan_file(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes()).keys() == {"settings", "code"})
    except (ValueError, AttributeError):
        return False
