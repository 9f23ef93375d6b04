"""The DVC process that runs this stage. A stage exits with it, so that an orphan cannot overwrite newer outputs."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from shuffletruffle.workspace import LAUNCHED_VARIABLE

STAGE_VARIABLE = "DVC_STAGE"
PID_VARIABLE = "SHUFFLETRUFFLE_DVC_PID"  # Identifies DVC to the stage's subprocesses, whose parent is not DVC.
POLL_INTERVAL_SECONDS = 0.1
SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


def find_dvc_process() -> psutil.Process | None:
    """Return the DVC process that runs this stage, or exit if it has ended.

    The result is None outside a stage, and in a training that a launcher started, possibly on another host.
    """
    if STAGE_VARIABLE not in os.environ or LAUNCHED_VARIABLE in os.environ:
        return None
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        if PID_VARIABLE in os.environ:
            return psutil.Process(int(os.environ[PID_VARIABLE]))
        shell = Path(os.environ.get("SHELL") or "sh").name
        parent = next(parent for parent in psutil.Process().parents() if parent.name() != shell)
        if os.getpgid(parent.pid) == os.getpgrp():  # An orphan is reparented to another process group.
            os.environ[PID_VARIABLE] = str(parent.pid)
            return parent
    raise SystemExit(SIGTERM_EXIT_CODE)


def is_alive(process: psutil.Process) -> bool:
    """Whether `process` is running and is not a zombie."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def require_dvc_alive() -> None:
    """Exit if this is a stage whose DVC process has ended."""
    dvc = find_dvc_process()
    if dvc and not is_alive(dvc):
        raise SystemExit(SIGTERM_EXIT_CODE)


@cache
def terminate_with_dvc() -> None:
    """Start a thread that sends this process SIGTERM as soon as DVC has ended."""

    def poll_process(dvc: psutil.Process) -> None:
        while is_alive(dvc):
            time.sleep(POLL_INTERVAL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    if dvc := find_dvc_process():
        threading.Thread(target=poll_process, args=[dvc], daemon=True).start()
