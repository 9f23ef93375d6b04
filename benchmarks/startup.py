"""The time that the fork server saves on the first `shuffletruffle demo` of a new project."""

from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Row, time_command
from shuffletruffle.commands.project import init_project
from shuffletruffle.fork_server import PRELOAD_VARIABLE
from shuffletruffle.models.model_store import RECORD_FILE, read_record


def measure_fork_server() -> Iterator[Row]:
    """Yield the demo's times with and without the fork server, and the ratio of the two."""
    # The fork server runs first, so that a cold page cache cannot count in its favor.
    with_server = time_demo(uses_fork_server=True)
    yield {"fork server": "on"} | with_server
    without_server = time_demo(uses_fork_server=False)
    yield {"fork server": "off"} | without_server
    ratios = {column: round(seconds / without_server[column], 2) for column, seconds in with_server.items()}
    yield {"fork server": "ratio, on / off"} | ratios


def time_demo(*, uses_fork_server: bool) -> Row:
    with TemporaryDirectory() as directory, chdir(directory):
        init_project(Path())
        command = f"{PRELOAD_VARIABLE}={int(uses_fork_server)} shuffletruffle demo"
        total_seconds = time_command("demo", command)["seconds"]
        record_paths = Path("demo/data/models/demo").glob(f"*/{RECORD_FILE}")
        train_seconds = sum(read_record(path)["train_seconds"] for path in record_paths)
    return {
        "total, s": total_seconds,
        "training, s": round(train_seconds, 1),
        "overhead, s": round(total_seconds - train_seconds, 1),
    }
