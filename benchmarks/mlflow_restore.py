"""The time of `restore`, `models` and `experiments` in a synthetic project of 60 experiments and 1,500 runs."""

import hashlib
import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Row, time_command
from shuffletruffle.commands.dvc_runner import ANONYMOUS_GIT_IDENTITY
from shuffletruffle.commands.project import init_project
from shuffletruffle.files import write_json, write_text
from shuffletruffle.migrations.params import STUDY_MODELS
from shuffletruffle.params.base import PARAMS_FILE
from shuffletruffle.workspace import read_git_output

EXPERIMENT_COUNT = 60
RUNS_PER_EXPERIMENT = 25


def measure_large_project() -> Iterator[Row]:
    """Create the project in a temporary directory, and yield a row for each command."""
    with TemporaryDirectory() as directory, chdir(directory):
        init_project(Path())
        create_experiments()
        yield time_command("`restore`, into an empty MLflow store", "shuffletruffle restore")
        yield time_command("`restore`, with nothing to add", "shuffletruffle restore")
        yield time_command("`models`", "shuffletruffle models")
        yield time_command("`experiments`", "shuffletruffle experiments")


def create_experiments() -> None:
    baseline_commit = commit_results(seed=0)
    for experiment_index in range(EXPERIMENT_COUNT):
        experiment = f"try-{experiment_index}"
        git_ref = f"refs/exps/{baseline_commit[:2]}/{baseline_commit[2:]}/{experiment}"  # DVC's layout.
        read_git_output(Path(), "update-ref", git_ref, commit_results(seed=experiment_index + 1))
        for run_index in range(RUNS_PER_EXPERIMENT):
            cache_run_outputs(f"{experiment_index}-{run_index}", experiment, baseline_commit)


def commit_results(seed: int) -> str:
    """Commit params, a lock file and metrics that are unique to `seed`, and return the commit's hash."""
    write_text(PARAMS_FILE, re.sub(r"(?m)^seed: \d+", f"seed: {seed}", PARAMS_FILE.read_text()))
    write_text(Path("dvc.lock"), f"schema: '2.0'  # {seed}\nstages: {{}}")
    for name in STUDY_MODELS:
        write_json(Path(f"metrics/quick/{name}.json"), {"acc_val": seed, "acc_clean": seed})
    environment = os.environ | ANONYMOUS_GIT_IDENTITY
    subprocess.run("git add -A && git commit -qm results", shell=True, check=True, env=environment)
    return read_git_output(Path(), "rev-parse", "HEAD")


def cache_run_outputs(run_key: str, experiment: str, commit: str) -> None:
    """Add outputs of `train` and `evaluate` to DVC's cache, with as many params, tags and metrics as real ones."""
    identity = {"fingerprint": run_key, "weights_sha256": run_key}
    epoch_metrics = {f"metric_{index}": 0.5 for index in range(8)}
    tags = {"dvc_experiment": experiment, "git_commit": commit, "profile": "quick", "data_hash": "value"}
    training_record = {
        **identity,
        "name": "model",
        "experiment": "shuffletruffle",
        "training_id": run_key,
        "started_at": 1e9,
        "parts": {},
        "acc_val": 50,
        "train_seconds": 5,
        "histories": {"classifier": [{"epoch": epoch, "seconds": 1, **epoch_metrics} for epoch in range(1, 6)]},
        "params": {f"param_{index}": index for index in range(35)},
        "tags": tags | {f"tag_{index}": "value" for index in range(9)},
    }
    evaluation = {
        **identity,
        "stage": "evaluate",
        "origin": [experiment, commit],
        "files": ["curves.png"],
        "metrics": {f"metric_{index}": index for index in range(17)},
    }
    training_json = json.dumps(training_record)
    cache_directory({"training.json": training_json, "model.json": run_key, "weights.safetensors": run_key})
    cache_directory({"tracked.json": json.dumps([evaluation]), "curves.png": run_key, "predictions.npz": run_key})


def cache_directory(contents: dict[str, str]) -> None:
    """Add a directory output to DVC's cache. `contents` holds each file's text by name."""
    listing = [{"relpath": name, "md5": cache_file(text)} for name, text in contents.items()]
    cache_file(json.dumps(listing), ".dir")


def cache_file(text: str, suffix: str = "") -> str:
    """Add a file that contains `text` to DVC's cache, and return its MD5."""
    md5 = hashlib.md5(text.encode()).hexdigest()
    write_text(Path(".dvc/cache/files/md5", md5[:2], md5[2:] + suffix), text)
    return md5
