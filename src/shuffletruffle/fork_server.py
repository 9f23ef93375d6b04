"""Importing the large libraries once for a whole pipeline, instead of once for each stage.

The first stage starts a fork server, which imports them and exits with the pipeline. Each stage sends its command line
and standard streams to the server, which forks a worker to run it. A worker imports the project's own code again, and
shares no state with other stages. A stage that the server does not accept runs in its own process.
"""

import gc
import json
import multiprocessing
import os
import runpy
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from multiprocessing.connection import wait
from typing import cast

import psutil

from shuffletruffle.dvc_process import STAGE_VARIABLE, find_dvc_process, is_alive, terminate_with_dvc
from shuffletruffle.errors import exit_with_message
from shuffletruffle.files import hash_json
from shuffletruffle.signals import defer_signals, set_stop_handler

FIRST_LIBRARIES = [
    "torch._dynamo",  # Every optimizer imports it.
    "dvc.cli.parser",
    "dvc.repo.experiments",
    "dvc_render",
    "networkx",
    "ruamel.yaml",
]
# Imported once the first stage has ended, since `plan` needs none of them.
LATER_LIBRARIES = [
    "shuffletruffle.tracking",  # Sets the environment variables that MLflow reads on import.
    "torchvision.transforms.v2",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "matplotlib.figure",
    "matplotlib.backends.backend_pdf",
    "scipy.optimize",
    "scipy.stats",
]
PRELOAD_VARIABLE = "SHUFFLETRUFFLE_PRELOAD"
STANDARD_DESCRIPTORS = [0, 1, 2]
MAX_MESSAGE_BYTES = 2**16
UCRED_STRUCT = struct.Struct("iII")  # pid, uid, gid
IDLE_TIMEOUT_SECONDS = 5  # A process that calls DVC's Python API outlives its pipeline.


def run_in_fork_server() -> None:
    """Run this stage in the fork server and exit with its exit code, or return if it must run in this process."""
    terminate_with_dvc()
    dvc = find_dvc_process()
    is_stage = " ".join(sys.orig_argv[1:3]).startswith("-m stages.")
    # Only on Linux is it safe to fork after importing these libraries.
    if sys.platform != "linux" or not (dvc and is_stage) or os.environ.get(PRELOAD_VARIABLE) == "0":
        return
    address = compute_server_address(dvc.pid)
    start_server(address, dvc.pid)
    with exit_with_message(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if not (worker_pid := request_worker(server, address)):
            return

        def forward_signal(signal_number: int, _: object) -> None:
            with suppress(ProcessLookupError):
                os.kill(worker_pid, signal_number)

        set_stop_handler(forward_signal)
        exit_code = int(server.recv(MAX_MESSAGE_BYTES) or 1)
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)  # A negative code is a signal number.


def compute_server_address(dvc_pid: int) -> str:
    """Return an abstract socket address. Libraries read the environment on import, so each has its own server."""
    environment = os.environ | {STAGE_VARIABLE: ""}
    return f"\0shuffletruffle-{hash_json([dvc_pid, sys.executable, sys.path, environment])}"


def request_worker(server: socket.socket, address: str) -> int | None:
    """Ask the server at `address` to run this stage, and return the worker's pid. Blocks during the server's imports.

    The result is None or 0 if the server exits first or belongs to another user.
    """
    with suppress(ConnectionError):
        server.connect(address)
        if is_same_user(server):
            request = json.dumps([os.environ[STAGE_VARIABLE], sys.orig_argv, sys.argv])
            socket.send_fds(server, [request.encode()], STANDARD_DESCRIPTORS)
            return int(server.recv(MAX_MESSAGE_BYTES) or 0)
    return None


def is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, UCRED_STRUCT.size)
    _, peer_uid, _ = UCRED_STRUCT.unpack(peer)
    return peer_uid == os.getuid()


def start_server(address: str, dvc_pid: int) -> None:
    """Start a server in the background, unless one is already bound to `address`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(address)
        except OSError:
            return
        listener.listen()
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            f"from {__name__} import serve_stages; serve_stages({listener.fileno()}, {dvc_pid})"
        )
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | {PRELOAD_VARIABLE: "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )


def serve_stages(listener_descriptor: int, dvc_pid: int) -> None:
    """Run stages one at a time, until the process `dvc_pid` ends or the idle timeout expires."""
    dvc = psutil.Process(dvc_pid)
    listener = socket.socket(fileno=listener_descriptor)
    listener.set_inheritable(False)
    gc.disable()
    libraries = FIRST_LIBRARIES
    while wait_for_stage(listener, dvc):
        for library in libraries:
            import_module(library)
        gc.freeze()
        with listener.accept()[0] as connection:
            if is_same_user(connection) and not is_closed(connection):
                run_worker(connection)
        libraries = LATER_LIBRARIES


def wait_for_stage(listener: socket.socket, dvc: psutil.Process) -> bool:
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while is_alive(dvc) and time.monotonic() < deadline:
        if wait([listener], timeout=0.2):
            return True
    return False


def is_closed(connection: socket.socket) -> bool:
    """Whether the stage at the other end of `connection` was killed."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


def run_worker(connection: socket.socket) -> None:
    """Fork a worker for the stage at `connection`, and send that stage the worker's pid and then its exit code."""
    request, descriptors, *_ = socket.recv_fds(connection, MAX_MESSAGE_BYTES, len(STANDARD_DESCRIPTORS))
    if not request:
        return
    worker = multiprocessing.get_context("fork").Process(target=run_stage, args=(descriptors, *json.loads(request)))
    worker.start()
    for descriptor in descriptors:
        os.close(descriptor)
    # A signal to the process group reaches the worker too, and the server must survive to send its exit code.
    with defer_signals(), suppress(ConnectionError):
        try:
            connection.send(str(worker.pid).encode())
            wait([connection, worker.sentinel])
        finally:
            if is_closed(connection):
                worker.kill()
            worker.join()
        connection.send(str(worker.exitcode).encode())


def run_stage(descriptors: list[int], stage_name: str, orig_argv: list[str], argv: list[str]) -> None:
    """In a worker, take over a stage's standard streams and arguments, and run its `python -m` module."""
    for descriptor, standard_descriptor in zip(descriptors, STANDARD_DESCRIPTORS, strict=True):
        os.dup2(descriptor, standard_descriptor)
    sys.stdin = os.fdopen(0)  # For a debugger.
    cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    os.environ[STAGE_VARIABLE] = stage_name
    sys.orig_argv = orig_argv
    sys.argv = argv
    gc.enable()
    runpy.run_module(orig_argv[2], run_name="__main__", alter_sys=True)
