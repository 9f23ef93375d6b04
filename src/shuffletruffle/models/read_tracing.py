"""Recording the user's files that a block of code executes or reads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from shuffletruffle.workspace import PACKAGE

SYSTEM_DIRECTORIES = ["/dev", "/etc", "/proc", "/run", "/sys", "/usr", "/System", "/Library"]
MONITORING_TOOL_ID = 4  # Python reserves 0, 1, 2 and 5.


class ReadTrace:
    """Paths exactly as the traced code passed them. They are filtered afterwards, so that tracing reads no file."""

    def __init__(self) -> None:
        self.accessed: set[str] = set()
        self.written: set[str] = set()

    def list_user_paths(self) -> list[str]:
        """Return the paths of the user's files that the block read and did not write."""
        written = set(map(os.path.realpath, self.written))
        paths = (path for path in sorted(self.accessed) if os.path.isfile(path))  # noqa: PTH113
        return [path for path in paths if os.path.realpath(path) not in written and is_user_file(Path(path))]


active_traces: list[ReadTrace] = []


@contextmanager
def trace_reads() -> Iterator[ReadTrace]:
    """Trace the block's file access: Python's by audit events, and that of native readers by monitoring calls."""
    install_audit_hook()
    if not active_traces:
        sys.monitoring.use_tool_id(MONITORING_TOOL_ID, "shuffletruffle")
        sys.monitoring.register_callback(MONITORING_TOOL_ID, sys.monitoring.events.CALL, on_call)
        sys.monitoring.set_events(MONITORING_TOOL_ID, sys.monitoring.events.CALL)
    trace = ReadTrace()
    active_traces.append(trace)
    try:
        yield trace
    finally:
        active_traces.remove(trace)
        if not active_traces:
            sys.monitoring.set_events(MONITORING_TOOL_ID, 0)
            sys.monitoring.free_tool_id(MONITORING_TOOL_ID)


@cache
def install_audit_hook() -> None:
    sys.addaudithook(on_audit_event)


def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    # Libraries open their callers' source for tracebacks. A Python file counts only if it is executed.
    if active_traces and event == "open" and not str(arguments[0]).endswith(".py"):
        path, _, flags = arguments
        record_path(path, is_write=bool(flags & (os.O_WRONLY | os.O_RDWR)))
    elif active_traces and event == "exec":
        record_path(getattr(arguments[0], "co_filename", None))


def on_call(code: CodeType, _offset: int, function: object, first_argument: object) -> object:
    """Record as read any path that the user's code passes as a first argument, or that safetensors opens."""
    is_safetensors = isinstance(function, type) and function.__name__ == "safe_open"
    if not (is_safetensors or is_user_source(code.co_filename)):
        return sys.monitoring.DISABLE
    record_path(first_argument)
    return None


def record_path(path: object, *, is_write: bool = False) -> None:
    if isinstance(path, str | Path):
        for trace in active_traces:
            (trace.written if is_write else trace.accessed).add(os.path.normpath(path))


@cache
def is_user_source(filename: str) -> bool:
    return not filename.startswith("<") and is_user_file(Path(filename))


def is_user_file(path: Path) -> bool:
    """Return whether `path` is the user's: not a package, library source, system file, download cache or hidden file.

    Hidden files such as .env and .netrc contain credentials, and must never be copied into a model.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100
    project = Path.cwd()
    is_inside = path.is_relative_to(project)
    segments = path.relative_to(project).parts if is_inside else path.parts
    if any(segment.startswith(".") or segment == "__pycache__" for segment in segments):
        return False
    if path.is_relative_to(PACKAGE) and path.suffix == ".py":
        return False
    return not any(
        path.is_relative_to(directory) and not (is_inside and project.is_relative_to(directory))
        for directory in list_installation_directories()
    )


def list_installation_directories() -> list[Path]:
    caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")]
    names = [sys.prefix, sys.base_prefix, *SYSTEM_DIRECTORIES, *filter(None, caches), *filter(has_packages, sys.path)]
    return [Path(name).absolute() for name in names]


@cache
def has_packages(directory: str) -> bool:
    return any(Path(directory).glob("*.dist-info"))
