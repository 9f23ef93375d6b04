"""The DVC command that runs this stage: reading its options, and blocking a concurrent `dvc exp run`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import psutil
from dvc.cli import DvcParserError, parse_args
from dvc.repo import Repo
from dvc.repo.experiments.refs import WORKSPACE_STASH
from dvc.repo.experiments.utils import EXEC_TMP_DIR
from dvc.rwlock import _acquire_read, _edit_rwlock

from shuffletruffle.dvc_process import find_dvc_process
from shuffletruffle.signals import defer_signals


@dataclass(frozen=True)
class ReproOptions:
    """Options of `dvc repro` or `dvc exp run`. The defaults mean unknown, as in DVC's queue and Python API."""

    is_forced: bool | None = None  # None if the command line does not determine it for this stage.
    runs_ancestors: bool = False  # Whether DVC updates the upstream stages first.


def read_repro_options() -> ReproOptions:
    """Parse the command line of the DVC process that runs this stage."""
    process = find_dvc_process()
    command = process.cmdline() if process else []
    start_index = next((index + 1 for index, argument in enumerate(command[:3]) if Path(argument).name == "dvc"), None)
    if start_index is not None:
        with suppress(DvcParserError, AttributeError), redirect_stderr(StringIO()), redirect_stdout(StringIO()):
            options = parse_args(command[start_index:])
            is_forced = options.force or (None if options.force_downstream else False)
            return ReproOptions(is_forced, runs_ancestors=not (options.single_item or options.downstream))
    return ReproOptions()


@contextmanager
def block_experiments(repo: Repo) -> Iterator[None]:
    """Make a concurrent `dvc exp run` in `repo` fail before it rewrites params.yaml. `--queue` still works.

    DVC acquires this lock before it applies `-S`. The entry has the PID of DVC's process, so it expires when DVC exits.
    """
    process = find_dvc_process()
    directory = Path(repo.tmp_dir, EXEC_TMP_DIR)
    directory.mkdir(parents=True, exist_ok=True)
    lock_entry = {
        "pid": process.pid if process else os.getpid(),
        "cmd": "a running pipeline. Use `dvc exp run --queue`",
    }
    lock_arguments = str(directory), repo.fs, repo.config["core"].get("hardlink_lock", False)
    with defer_signals(), _edit_rwlock(*lock_arguments) as lock:
        _acquire_read(lock, lock_entry, [WORKSPACE_STASH])
    try:
        yield
    finally:
        with defer_signals(), _edit_rwlock(*lock_arguments) as lock:
            readers = lock["read"][WORKSPACE_STASH]
            readers[:] = [reader for reader in readers if reader != lock_entry and psutil.pid_exists(reader["pid"])]
