"""Running DVC from this Python environment, whether or not it is activated, and locking the pipeline."""

__lazy_modules__ = [
    "shuffletruffle.models.dvc_cache",
    "shuffletruffle.pipeline.experiments",
    "shuffletruffle.pipeline.stage",
]

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil
from filelock import FileLock, Timeout
from zc.lockfile import LockError, LockFile

from shuffletruffle.errors import UserError
from shuffletruffle.models.dvc_cache import DvcCache
from shuffletruffle.pipeline.experiments import Experiment, list_experiments
from shuffletruffle.pipeline.stage import require_full_history
from shuffletruffle.workspace import read_git_output

ALREADY_RUNNING_MESSAGE = "the pipeline is running already, so nothing was changed"

# DVC stores an experiment as a commit, which needs an author.
ANONYMOUS_GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "shuffletruffle"), ("EMAIL", "shuffletruffle@localhost"))
}


def require_git(project: Path) -> None:
    """Raise `UserError` unless `project` is in a git repository."""
    if not read_git_output(project, "rev-parse", "--git-dir"):
        raise UserError("DVC needs a git repository. Run `git init && git add -A && git commit -m Start` here")


def require_ascii_cache_path(project: Path) -> None:
    """Raise `UserError` if the path of the DVC cache of `project` has non-ASCII characters.

    DVC 3.68 writes it to an ASCII file for each `--temp` or `--queue` experiment, and fails with an unclear error.
    """
    cache_path = str(DvcCache(project).objects)
    if not cache_path.isascii():
        raise UserError(
            f"DVC cannot run temporary experiments, because its cache path {cache_path} has non-ASCII characters. "
            "Move the cache with `dvc cache dir --local DIR`"
        )


@contextmanager
def lock_pipeline(pipeline: Path) -> Iterator[None]:
    """Hold an exclusive lock on the directory `pipeline`. Raise `UserError` if shuffletruffle or DVC is running it."""
    lock_directory = pipeline.absolute() / ".dvc/tmp"
    try:
        lock = FileLock(lock_directory / "shuffletruffle.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(ALREADY_RUNNING_MESSAGE) from None
    with lock:
        if is_dvc_locked(lock_directory):
            raise UserError(f"{ALREADY_RUNNING_MESSAGE}. Wait for the DVC command, or stop it")
        rwlock_path = lock_directory / "rwlock"
        if pids := list_dvc_pids(rwlock_path):
            raise UserError(f"{ALREADY_RUNNING_MESSAGE}. Wait for process {pids[0]}, or stop it")
        rwlock_path.unlink(missing_ok=True)  # A killed DVC can leave it truncated, and DVC then refuses to start.
        yield


def is_dvc_locked(lock_directory: Path) -> bool:
    """Try the lock that DVC holds between stages. The PID in its file remains after release, and so proves nothing."""
    try:
        LockFile(lock_directory / "lock").close()
    except LockError:
        return True
    return False


def list_dvc_pids(rwlock_path: Path) -> list[int]:
    """Return the live processes in `rwlock_path`, where DVC records its PID during a stage."""
    if not rwlock_path.exists():
        return []
    live_pids = []
    for pid in map(int, re.findall(r'"pid": (\d+)', rwlock_path.read_text())):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                process.wait(5)  # DVC treats a killed process as running until it is reaped.
            elif process.create_time() < rwlock_path.stat().st_mtime + 1:  # A newer process has only reused the PID.
                live_pids.append(pid)
    return live_pids


def run_temporary_experiment(project: Path, name: str, overrides: list[str]) -> "Experiment":
    """Run the experiment `name` in a temporary copy of `project`, with `overrides` as its `-S` arguments."""
    require_git(project)
    require_full_history(project)
    require_ascii_cache_path(project)
    baseline = read_git_output(project, "rev-parse", "--quiet", "--verify", "HEAD")
    if not baseline:
        raise UserError("a DVC experiment starts from a git commit. Run `git add -A && git commit -m Start` here")
    has_git_identity = all(read_git_output(project, "config", key) for key in ("user.name", "user.email"))
    arguments = [argument for override in overrides for argument in ("-S", override)]
    environment = {} if has_git_identity else ANONYMOUS_GIT_IDENTITY
    run_dvc("exp", "run", "--temp", f"--name={name}", *arguments, environment=environment)
    for experiment in list_experiments(project):
        if (experiment.name, experiment.baseline) == (name, baseline):
            return experiment
    raise UserError(f"DVC did not record the experiment {name}")


def run_dvc(*arguments: str, environment: dict[str, str] | None = None, log_file: IO[bytes] | None = None) -> None:
    """Run DVC with `arguments` and the extra variables in `environment`. Its output goes to `log_file`, if any."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # Stages call `python`.
    variables = os.environ | {"PATH": path} | (environment or {})
    command = [sys.executable, "-m", "dvc", *arguments]
    with subprocess.Popen(command, env=variables, stdout=log_file, stderr=log_file) as process:
        try:
            process.wait()
        except KeyboardInterrupt:
            process.wait()  # DVC and its stage received the SIGINT too, and are closing their files.
            raise
    if process.returncode:
        raise UserError(f"`dvc {' '.join(arguments)}` failed")
