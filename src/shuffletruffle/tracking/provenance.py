"""A run's provenance: its DVC experiment, git commit, library versions, user and process."""

import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import mlflow
import psutil

from shuffletruffle.dvc_process import is_alive
from shuffletruffle.workspace import find_project, get_project, is_temporary_copy, read_git_output

WORKSPACE = "workspace"
GENERATED_FILES = ["dvc.lock", "plans/**", "metrics/**"]  # A run changes these itself.
START_TIME_TOLERANCE_SECONDS = 5
Provenance = dict[str, str]  # MLflow tags.


class Origin(NamedTuple):
    """Where a run comes from: a DVC experiment, whose name is unique only per baseline `commit`, or the workspace."""

    experiment: str = WORKSPACE
    commit: str = ""

    @classmethod
    def from_environment(cls) -> "Origin":
        """Return the origin of this process, from the variables that `dvc exp run` sets."""
        name = os.environ.get("DVC_EXP_NAME")
        return cls(name, os.environ.get("DVC_EXP_BASELINE_REV", "")) if name else cls()

    @classmethod
    def from_tags(cls, tags: dict[str, str]) -> "Origin":
        """Return the origin that a run's `tags` record."""
        name = tags.get("dvc_experiment", WORKSPACE)
        return cls() if name == WORKSPACE else cls(name, tags.get("dvc_baseline") or tags.get("git_commit", ""))

    @property
    def tags(self) -> dict[str, str]:
        return {"dvc_experiment": self.experiment} | ({"dvc_baseline": self.commit} if self.commit else {})


def collect_provenance(source_files: list[Path]) -> Provenance:
    """Return the caller, commit and library versions of this process. Untracked `source_files` set `git_dirty`."""
    checkout = find_project(Path.cwd()) or Path.cwd()
    root = checkout if is_temporary_copy() else get_project()  # The demo runs in a copy that git ignores.
    commit = Origin.from_environment().commit or read_git_output(root, "rev-parse", "--verify", "-q", "HEAD")
    excluded = [f":(exclude,glob)**/{pattern}" for pattern in GENERATED_FILES]
    modified = read_git_output(root, "--no-optional-locks", "status", "--porcelain", "-uno", "--", ".", *excluded)
    paths = (os.path.relpath(file, checkout) for file in source_files)
    pathspecs = [f":(literal){path}" for path in paths if not path.startswith("../")]
    untracked = read_git_output(root, "ls-files", "--others", "--exclude-standard", "--", *pathspecs)
    return {
        **describe_caller(),
        "git_commit": commit or "none",
        "git_dirty": str(bool(modified or untracked or not commit)).lower(),
        "version.python": platform.python_version(),
        "version.mlflow": mlflow.__version__,  # The distribution may be mlflow or mlflow-skinny.
        **{f"version.{name}": version(name) for name in ("torch", "torchvision", "timm", "numpy", "dvc")},
    }


def describe_caller() -> Provenance:
    """Return the user of this process, and its script: a path within the project, or else a file name."""
    script = Path(sys.argv[0]).absolute()
    checkout = find_project(script.parent)
    is_project_script = checkout and script.suffix == ".py"
    return {
        "user": psutil.Process().username(),  # Unlike `getpass.getuser`, it accepts a user id that has no name.
        "script": Path(os.path.relpath(script, checkout)).as_posix() if is_project_script else script.name,
    }


def build_source_tags(provenance: Provenance) -> dict[str, str]:
    """Return MLflow's standard tags for what `provenance` records. Of a resumed training's values, the last is used."""
    names = {"user": "mlflow.user", "script": "mlflow.source.name", "git_commit": "mlflow.source.git.commit"}
    values = {tag: provenance.get(key, "none").rpartition(" + ")[2] for key, tag in names.items()}
    return {tag: value for tag, value in values.items() if value != "none"} | {"mlflow.source.type": "LOCAL"}


def merge_provenance(segments: list[Provenance]) -> Provenance:
    """Combine the provenance of the `segments` of a resumed training. Differing values are joined with " + "."""
    merged = {key: " + ".join(dict.fromkeys(segment[key] for segment in segments)) for key in segments[0]}
    return merged | {"git_dirty": str(any(segment["git_dirty"] == "true" for segment in segments)).lower()}


def describe_process(pid: int) -> str:
    """Return the host name, `pid` and start time of a process. The start time distinguishes a reused PID."""
    return f"{platform.node()} {pid} {psutil.Process(pid).create_time():.0f}"


def has_process_exited(description: str) -> bool:
    """Return whether the process with `description`, from `describe_process`, has exited. False on another host."""
    host, pid, start_time = description.rsplit(" ", 2)
    if host != platform.node():
        return False
    try:
        process = psutil.Process(int(pid))
        is_pid_reused = abs(process.create_time() - float(start_time)) > START_TIME_TOLERANCE_SECONDS
    except psutil.NoSuchProcess:
        return True
    return is_pid_reused or not is_alive(process)
