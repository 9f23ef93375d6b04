"""Locating the project and the running pipeline. A queued experiment runs in a temporary copy of both."""

import os
import shutil
import subprocess
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
LIBRARY_PATH = Path("src/shuffletruffle")  # In a clone of this repository, or a project of release 0.2.0 or earlier.
PIN_FILE = Path("shuffletruffle.lock")  # In a project that uses the installed package.
PROJECT_VARIABLE = "SHUFFLETRUFFLE_PROJECT"
LAUNCHER_VARIABLE = "SHUFFLETRUFFLE_LAUNCHER"
LAUNCHED_VARIABLE = "SHUFFLETRUFFLE_LAUNCHED"


def get_workspace() -> Path:
    """Return the directory of the running pipeline, or the original one if it runs in a temporary copy."""
    return Path(os.environ.get("DVC_ROOT", ".")).resolve()


def is_temporary_copy() -> bool:
    """Return whether this process runs in the copy that DVC makes for a temporary or queued experiment."""
    return get_workspace() != Path.cwd().resolve()


def find_project(directory: Path) -> Path | None:
    """Return the root of the project that contains `directory`, or None if there is none."""
    pipelines = (path for path in (directory, *directory.parents) if (path / "dvc.yaml").is_file())
    return next((path for path in pipelines if (path / PIN_FILE).is_file() or (path / LIBRARY_PATH).is_dir()), None)


def get_project() -> Path:
    """Return the root of the project, whose pipelines share one model store and one MLflow store."""
    return Path(os.environ.get(PROJECT_VARIABLE) or find_project(get_workspace()) or get_workspace())


def path_from_environment(variable: str, relative_to: Path) -> Path | None:
    """Return the path in the environment variable `variable`, resolved against `relative_to`. None if it is unset."""
    value = os.environ.get(variable)
    return relative_to / Path(value).expanduser() if value else None


def read_git_output(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory`, and return its stripped output. It is empty if git fails."""
    return os.fsdecode(run_git(directory, *arguments)).strip()


def run_git(directory: Path, *arguments: str) -> bytes:
    """Run git with `arguments` in `directory`. The output is empty without git, which `audit` and the demo allow."""
    if not shutil.which("git"):
        return b""
    return subprocess.run(["git", *arguments], cwd=directory, capture_output=True).stdout
