"""The wall-clock time and peak memory of a shell command or a function, each in a process of its own."""

import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]  # One row of a benchmark's table, by column heading.
# A child process inherits its parent's `ru_maxrss`, so a minimal interpreter launches the command.
# Its last line of output is the command's peak resident memory, in KiB.
LAUNCHER_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1], shell=True).pid, 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""


class Measurement(NamedTuple):
    result: Any
    seconds: float
    peak_gigabytes: float


def time_command(label: str, command: str) -> Row:
    """Run the shell `command`, and return a row with `label`, its seconds and its peak memory. Exits if it fails."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-Sc", LAUNCHER_SCRIPT, command], capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise SystemExit(f"`{command}` failed:\n{process.stdout}{process.stderr}")
    peak_gigabytes = convert_to_gigabytes(int(process.stdout.split()[-1]))
    return {"command": label, "seconds": round(seconds, 1), "GB": peak_gigabytes}


def read_peak_gigabytes() -> float:
    """Return this process's peak resident memory. Unlike `ru_maxrss`, VmHWM is not inherited across `exec`."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return convert_to_gigabytes(int(kibibytes))


def convert_to_gigabytes(kibibytes: int) -> float:
    return round(kibibytes * 1024 / 1e9, 2)


def measure_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Measurement:
    """Call `function` with `arguments` in a new interpreter, so that the peak memory is that of this call alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function, *arguments).result()


def measure_call(function: Callable[..., Any], *arguments: Any) -> Measurement:
    start_time = time.perf_counter()
    result = function(*arguments)
    return Measurement(result, time.perf_counter() - start_time, read_peak_gigabytes())
