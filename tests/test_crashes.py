"""Interrupted, failing and parallel trainings, under real DVC."""

import os
import re
import signal
import sqlite3
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from shuffletruffle.commands.dvc_runner import lock_pipeline
from shuffletruffle.commands.parallel import create_local_slots, sort_by_cost
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.experiments import list_experiments
from tests.support import (
    TINY_PARAMS,
    Project,
    append_text,
    has_exited,
    load_shipped_params,
    parse_executed_stages,
    parse_trained_models,
    replace_text,
    wait_until,
)

TRAIN_COMMAND = "dvc repro train@n_fc"
MODEL_DIRECTORY = "data/models/demo/n_fc"
CHECKPOINT_PATTERN = ".checkpoints/*/classifier.pt"
DENSE_SOURCE = "src/shuffletruffle/models/kinds/dense.py"
EPOCH_COUNT = 30
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
# Every epoch sleeps and saves a checkpoint, so that a signal arrives during training even on a fast machine.
# While the file `pause` exists, training also blocks after its first checkpoint.
SLOW_CHECKPOINT_PATCH = """
def wait_before_saving(checkpoint):
    time.sleep(0.1)
    while checkpoint.path.exists() and Path("pause").exists():
        time.sleep(0.1)
    return True

assert isinstance(Checkpoint.is_due, property)
Checkpoint.is_due = property(wait_before_saving)
"""
HANGING_TRACKER_PATCH = """
import time

def simulate_hang(*_):
    Path("hanging").touch()
    time.sleep(99)

assert callable(Tracker.log_model)
Tracker.log_model = simulate_hang
"""


@pytest.fixture(scope="module")
def prepared_project(tmp_path_factory):
    """A project with slow checkpoints, whose data stages have run."""
    project = Project.clone(tmp_path_factory.mktemp("clones") / "project")
    append_text(project / "src/shuffletruffle/training/checkpoint.py", SLOW_CHECKPOINT_PATCH)
    project.run("dvc repro make_shuffled_tests")
    project.commit_all()
    return project


@pytest.fixture
def project(prepared_project, tmp_path):
    return prepared_project.copy(tmp_path / "project")


def read_run_statuses(project):
    """Query SQLite directly, since the library marks the runs of dead processes as KILLED before it writes."""
    with closing(sqlite3.connect(project / "mlflow.db")) as database:
        return [row[0] for row in database.execute("SELECT status FROM runs WHERE lifecycle_stage = 'active'")]


def read_checkpoint_times(project):
    return [file.stat().st_mtime_ns for file in project.directory.glob(CHECKPOINT_PATTERN)]


def interrupt_training(project, signal_number):
    """Start training, and send `signal_number` after its next checkpoint. Return its output and the run statuses."""
    previous_times = read_checkpoint_times(project)
    with project.run_in_background(TRAIN_COMMAND) as process:
        wait_until(lambda: read_checkpoint_times(project) != previous_times)
        descendants = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal_number)
        process.wait()
        # The stage exits after DVC, even on SIGKILL: a large process counts as running while its memory is freed.
        wait_until(lambda: all(has_exited(child.pid) for child in descendants))
    return SimpleNamespace(output=project.log_file.read_text(), statuses=read_run_statuses(project))


@contextmanager
def pause_training(project, command, **variables):
    """Start `command`, and yield its process while training is paused. Wait for it to exit after the block."""
    (project / "pause").touch()
    with project.run_in_background(command, **variables) as process:
        wait_until(lambda: list(project.directory.glob(CHECKPOINT_PATTERN)))
        yield process
        (project / "pause").unlink()
        process.wait(120)


@pytest.fixture(scope="module")
def resumption(prepared_project, tmp_path_factory):
    """One training is interrupted by each stop signal in turn, and finished. It is then forced to train again."""
    project = prepared_project.copy(tmp_path_factory.mktemp("resumption") / "project")
    project.set_params({"models.n_fc.epochs": EPOCH_COUNT})
    observed = SimpleNamespace()
    observed.interruptions = {number: interrupt_training(project, number) for number in STOP_SIGNALS}
    (observed.killed_run,) = project.open_run_repository().prepare_for_writing().search_runs()

    observed.resumed_output = project.run(TRAIN_COMMAND)
    observed.resumed_model = project.read_json(f"{MODEL_DIRECTORY}/model.json")
    observed.resumed_statuses = read_run_statuses(project)
    observed.loss_history = project.open_run_repository().client.get_metric_history(
        observed.killed_run.info.run_id, "train_loss"
    )

    observed.forced_output = project.run(f"{TRAIN_COMMAND} --force --single-item")
    observed.forced_model = project.read_json(f"{MODEL_DIRECTORY}/model.json")
    return observed


@pytest.mark.parametrize("signal_number", STOP_SIGNALS, ids=lambda number: number.name)
def test_signal_stops_training_without_a_traceback(resumption, signal_number):
    assert "Traceback" not in resumption.interruptions[signal_number].output


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_catchable_signal_marks_the_run_killed(resumption, signal_number):
    assert resumption.interruptions[signal_number].statuses == ["KILLED"]


def test_next_writer_marks_the_run_killed_after_sigkill(resumption):
    assert resumption.interruptions[signal.SIGKILL].statuses == ["RUNNING"]
    assert resumption.killed_run.info.status == "KILLED"


def test_resumed_training_finishes_the_same_run_and_logs_each_epoch_once(resumption):
    assert "resuming" in resumption.resumed_output
    assert resumption.resumed_statuses == ["FINISHED"]
    assert sorted(point.step for point in resumption.loss_history) == list(range(1, EPOCH_COUNT + 1))


def test_resumed_training_gives_the_same_weights_as_an_uninterrupted_one(resumption):
    assert parse_trained_models(resumption.forced_output) == ["n_fc"]
    assert "resuming" not in resumption.forced_output
    assert resumption.forced_model == resumption.resumed_model


@pytest.mark.soak
def test_checkpoint_is_not_resumed_after_a_code_change(project):
    project.set_params({"models.n_fc.epochs": 20})
    interruption = interrupt_training(project, signal.SIGKILL)
    assert interruption.statuses == ["RUNNING"]
    assert "Traceback" not in interruption.output
    replace_text(project / DENSE_SOURCE, "1e-6", "2e-6")
    assert "resuming" not in project.run(TRAIN_COMMAND)
    assert sorted(read_run_statuses(project)) == ["FINISHED", "KILLED"]


def test_truncated_dvc_rwlock_does_not_block_the_next_command(project):
    (project / ".dvc/tmp/rwlock").write_text("")
    with lock_pipeline(project.directory):
        assert "train@n_fc" in project.run("dvc status")


@pytest.fixture(scope="module")
def concurrent_commands(prepared_project, tmp_path_factory):
    """Two other commands are started, and fail, while the experiment `first` is training."""
    project = prepared_project.copy(tmp_path_factory.mktemp("concurrent") / "project")
    observed = SimpleNamespace(project=project)
    with pause_training(project, "dvc exp run -n first -S seed=1 train@n_fc") as process:
        observed.params_before = (project / "params.yaml").read_text()
        observed.run_output = project.run("shuffletruffle run --profile quick", expect_failure=True)
        observed.experiment_output = project.run("dvc exp run -S seed=2", expect_failure=True)
        observed.params_after = (project / "params.yaml").read_text()
    observed.exit_status = process.returncode
    return observed


def test_second_command_is_rejected_before_it_changes_params(concurrent_commands):
    assert re.search("error: .*running", concurrent_commands.run_output)
    assert "--queue" in concurrent_commands.experiment_output
    assert concurrent_commands.params_after == concurrent_commands.params_before


def test_running_experiment_keeps_its_params_after_a_rejected_command(concurrent_commands):
    project = concurrent_commands.project
    assert concurrent_commands.exit_status == 0
    (experiment,) = list_experiments(project.directory)
    assert experiment.name == "first"
    assert experiment.read_params(experiment.commit)["seed"] == 1
    assert project.read_json(f"{MODEL_DIRECTORY}/training.json")["params"]["seed"] == 1


@pytest.mark.soak
def test_edit_of_another_models_params_lets_the_training_finish(project):
    with pause_training(project, TRAIN_COMMAND) as process:
        project.set_params({"models.n_cnn.lr": 0.5})
    assert process.returncode == 0
    assert project.run("dvc status --json train@n_fc").strip() == "{}"


@pytest.mark.parametrize("preload", ["1", pytest.param("0", marks=pytest.mark.soak)])
def test_stage_exits_without_output_when_dvc_is_killed(project, preload):
    with pause_training(project, TRAIN_COMMAND, SHUFFLETRUFFLE_PRELOAD=preload) as process:
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        try:
            wait_until(lambda: all(has_exited(child.pid) for child in descendants), 20)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert read_run_statuses(project) == ["KILLED"]
    assert not (project / MODEL_DIRECTORY).exists()


@pytest.mark.parametrize(
    ("file", "original", "edited"),
    [
        pytest.param(DENSE_SOURCE, "1e-6", "2e-6", marks=pytest.mark.soak, id="code"),
        pytest.param("params.yaml", "\nseed: 0", "\nseed: 2", id="params"),
    ],
)
@pytest.mark.soak
def test_edit_during_training_fails_the_stage_but_keeps_the_model(project, file, original, edited):
    with pause_training(project, TRAIN_COMMAND) as process:
        replace_text(project / file, original, edited)
    assert process.returncode
    assert f"{Path(file).name} has changed" in project.log_file.read_text()
    assert "train@n_fc" not in (project / "dvc.lock").read_text()
    replace_text(project / file, edited, original)
    assert parse_trained_models(project.run(TRAIN_COMMAND)) == []


@pytest.mark.soak
def test_training_is_not_repeated_after_logging_its_model_hangs(project):
    tracker_file = project / "src/shuffletruffle/tracking/tracker.py"
    append_text(tracker_file, HANGING_TRACKER_PATCH)
    with project.run_in_background(TRAIN_COMMAND):
        wait_until((project / "hanging").exists)
    replace_text(tracker_file, HANGING_TRACKER_PATCH, "")
    assert parse_trained_models(project.run(TRAIN_COMMAND)) == []
    assert read_run_statuses(project) == ["FINISHED"]


@pytest.fixture(scope="module")
def parallel_failure(prepared_project, tmp_path_factory):
    """Two models train in parallel, and plain_attention diverges."""
    project = prepared_project.copy(tmp_path_factory.mktemp("parallel") / "project")
    project.set_params({"lineup": ["plain_attention", "n_fc"], "models.plain_attention.lr": 1e30})
    output = project.run("shuffletruffle run --jobs 2", expect_failure=True)
    return SimpleNamespace(project=project, output=output, statuses=read_run_statuses(project))


def test_failed_parallel_training_is_named_and_its_log_has_the_cause(parallel_failure):
    assert "failed for plain_attention" in parallel_failure.output
    assert "diverged in epoch 1" in (parallel_failure.project / "logs/plain_attention.log").read_text()


def test_other_parallel_training_finishes_and_is_evaluated(parallel_failure):
    project = parallel_failure.project
    assert sorted(parallel_failure.statuses) == ["FAILED", "FINISHED"]
    assert [file.name for file in project.directory.glob("metrics/demo/*")] == ["n_fc.json"]
    assert parse_executed_stages(project.run("dvc repro evaluate@n_fc")) == []


@pytest.mark.soak
def test_launched_training_is_logged_to_sqlite_only_by_the_submitting_host(project):
    launcher = "sh -c '\"$@\" && find . -name mlflow.db > databases.txt' launcher"
    project.run(TRAIN_COMMAND, SHUFFLETRUFFLE_LAUNCHER=launcher)
    assert (project / "databases.txt").read_text() == ""
    assert project.read_json(f"{MODEL_DIRECTORY}/training.json")["name"] == "n_fc"
    assert read_run_statuses(project) == ["FINISHED"]


def test_each_parallel_job_gets_its_own_gpu():
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in create_local_slots(4, ["2", "5"])] == ["2", "5"]


def test_parallel_jobs_start_in_order_of_decreasing_cost():
    params = load_shipped_params(TINY_PARAMS | {"profile": "full", "lineup": ["d_cnn", "n_attention", "n_fc"]})
    assert sort_by_cost(PipelineConfig.model_validate(params)) == ["n_attention", "n_fc", "d_cnn"]
