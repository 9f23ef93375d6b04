"""`make test-soak`: kill the demo once in each of its stages, and expect the same metrics and nine finished runs."""

import os
import random
import signal
import subprocess
import time

import pytest

from tests.support import LINEUPS, Project, parse_executed_stages, wait_until

LINEUP = LINEUPS["study"]
DEMO_COMMAND = "shuffletruffle demo"
PARAMS = {f"models.{name}.epochs": 3 for name in LINEUP}


def read_metrics(project):
    return [project.read_json(f"demo/metrics/demo/{name}.json") for name in LINEUP]


def measure_stage_durations(project):
    """Run the demo without interruption, and return the seconds that each stage takes."""
    start_times = {}
    with project.run_in_background(DEMO_COMMAND) as process:
        while process.poll() is None:
            for stage in parse_executed_stages(project.log_file.read_text()):
                start_times.setdefault(stage, time.monotonic())
            time.sleep(0.05)
    assert process.returncode == 0
    end_times = [*list(start_times.values())[1:], time.monotonic()]
    return {stage: end - start for (stage, start), end in zip(start_times.items(), end_times, strict=True)}


def interrupt_demo(project, stage, duration, rng):
    """Run the demo, and send a random signal after a random fraction of the `duration` of `stage`.

    Returns the stage that was running, as a list that is empty if the demo finished first.
    """
    with project.run_in_background(DEMO_COMMAND) as process:
        wait_until(lambda: process.poll() is not None or f"'{stage}'" in project.log_file.read_text())
        try:  # Most of a stage's writes come late, after its imports.
            assert process.wait(rng.uniform(0.3, 0.75) * duration) == 0
        except subprocess.TimeoutExpired:
            signal_number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            os.killpg(process.pid, signal_number)
            process.wait()
            interrupted_stages = parse_executed_stages(project.log_file.read_text())[-1:]
            print(f"{signal_number.name} in {interrupted_stages}")
            return interrupted_stages
    return []


@pytest.mark.soak
def test_demo_killed_in_every_stage_matches_an_uninterrupted_demo(tmp_path):
    reference = Project.clone(tmp_path / "reference", PARAMS)
    durations = measure_stage_durations(reference)
    assert reference.run("git status --porcelain") == ""

    project = Project.clone(tmp_path / "killed", PARAMS)
    rng = random.Random(0)
    interrupted_stages = set()
    for stage, duration in durations.items():
        interrupted_stages.update(name.partition("@")[0] for name in interrupt_demo(project, stage, duration, rng))
    project.run(DEMO_COMMAND)

    assert interrupted_stages >= {"plan", "fetch_cifar", "train", "evaluate", "pca", "report"}
    assert read_metrics(project) == read_metrics(reference)
    runs = project.open_run_repository().search_runs()
    assert sorted(run.info.run_name for run in runs) == sorted(LINEUP)
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert all({"acc_val", "acc_clean", "pca_explained_1"} <= run.data.metrics.keys() for run in runs)
