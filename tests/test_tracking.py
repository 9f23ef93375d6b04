"""The tracker against real SQLite stores and a real server."""

import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from mlflow import MlflowClient
from mlflow.entities import ViewType
from PIL import Image
from sqlalchemy import Engine, event
from typer.testing import CliRunner

from shuffletruffle.commands.cli import app
from shuffletruffle.commands.ui import is_server_ready
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.errors import UserError
from shuffletruffle.files import list_files, write_json
from shuffletruffle.models.model_store import StoredModel, add_model
from shuffletruffle.models.storage import save_model
from shuffletruffle.pipeline.restore import restore_runs
from shuffletruffle.tracking.export import export_model
from shuffletruffle.tracking.runs import ORIGINAL_NAME_TAG, RunRepository
from shuffletruffle.tracking.store import TrackingStore
from shuffletruffle.tracking.tracker import ModelOutputs, Tracker, log_stage_results
from tests.support import INPUTS, Project, create_noise_images, find_free_port, get_training_config, wait_until

HISTORY = [{"epoch": epoch, "seconds": 1.0, "val_acc": 10.0 * epoch} for epoch in (1, 2, 3)]
PASSWORD = "hunter2"


@contextmanager
def use_project(directory):
    """Make `directory` an empty project and the working directory. Yield the `MonkeyPatch` that undoes this."""
    (directory / ".dvc").mkdir()
    (directory / ".dvc/config").write_text("")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        # The library moves a URI's credentials to these variables. Setting them here restores them afterwards.
        for variable in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
            monkeypatch.setenv(variable, "")
        yield monkeypatch


@pytest.fixture(autouse=True)
def empty_project(tmp_path):
    with use_project(tmp_path):
        yield


def create_stored_model(project_directory):
    """Save an untrained model with a training record, as the output of a stage and in the model store."""
    directory = project_directory / "data/models/demo/n_cnn"
    classifier = get_training_config("n_cnn").build(INPUTS).eval()
    record = {
        "name": "n_cnn",
        "fingerprint": "f1",
        "training_id": "t1",
        "started_at": 1e9,
        "params": {"lr": 1},
        "tags": {},
        "experiment": "shuffletruffle",
        "parts": {"classifier": "c1"},
        "key": "k1",
        "public_data": True,
        "acc_val": 30,
        "weights_sha256": save_model(classifier, directory),
        "parameters": 1,
        "kept_epoch": 3,
        "train_seconds": 3,
        "histories": {"classifier": HISTORY},
    }
    write_json(directory / "training.json", record)
    add_model(list_files(directory))
    return StoredModel(directory, record), classifier


@pytest.fixture
def model(tmp_path):
    stored_model, _ = create_stored_model(tmp_path)
    return stored_model


@contextmanager
def run_server(directory, command, port, **variables):
    """Run the MLflow server `command` on `port` of 127.0.0.1 during the block."""
    with Project(directory).run_in_background(f"{command} --host 127.0.0.1 --port {port}", **variables):
        wait_until(lambda: is_server_ready(f"http://127.0.0.1:{port}"))
        yield


def list_logged_epochs(repository, run):
    return sorted(point.step for point in repository.client.get_metric_history(run.info.run_id, "val_acc"))


def log_evaluation(model):
    """Log one figure and `acc_clean` for `model`, as the stage `evaluate` does."""
    figure = model.directory.parents[3] / "plots/curves.png"
    write_json(figure, "a figure")
    log_stage_results("evaluate", figure.parent, [ModelOutputs(model.directory, [figure], {"acc_clean": 50})])


def open_repository(project_directory):
    return RunRepository(TrackingStore.for_project(project_directory), "shuffletruffle")


def test_restore_fills_an_empty_database_and_is_idempotent(model, tmp_path):
    log_evaluation(model)
    store = TrackingStore(f"sqlite:///{tmp_path}/other.db")
    for _ in range(2):
        restore_runs(tmp_path, store)
        repository = RunRepository(store, "shuffletruffle")
        (run,) = repository.search_runs()
        assert run.info.status == "FINISHED"
        assert list_logged_epochs(repository, run) == [1, 2, 3]
        assert run.data.metrics.items() >= {"acc_clean": 50, "acc_val": 30}.items()
        assert {entry.path for entry in repository.client.list_artifacts(run.info.run_id)} == {"curves.png"}


def test_logging_keeps_the_users_notes_renames_and_deletions(model, tmp_path):
    log_evaluation(model)
    repository = open_repository(tmp_path)
    client = repository.client
    run_id = repository.search_runs()[0].info.run_id
    experiment_id = repository.experiment_id

    def read_state():
        return client.get_run(run_id).to_dictionary(), list(map(dict, client.search_experiments(ViewType.ALL)))

    client.set_tag(run_id, "mlflow.note.content", "my note")
    client.update_run(run_id, name="my name")
    for user_action in (
        lambda: client.delete_run(run_id),
        lambda: client.restore_run(run_id),
        lambda: client.rename_experiment(experiment_id, "mine"),
        lambda: client.delete_experiment(experiment_id),
    ):
        user_action()
        expected_state = read_state()
        restore_runs(tmp_path, repository.store)
        log_evaluation(model)
        assert read_state() == expected_state
        assert len(open_repository(tmp_path).search_runs(with_deleted=True)) == 1


def test_new_run_goes_to_a_numbered_successor_of_a_deleted_experiment(model, tmp_path):
    log_evaluation(model)
    repository = open_repository(tmp_path)
    repository.client.delete_experiment(repository.experiment_id)
    new_record = model.record | {"training_id": "t2", "weights_sha256": "other"}
    Tracker([new_record]).log_model(StoredModel(model.directory, new_record))
    (run,) = open_repository(tmp_path).search_runs()
    assert repository.client.get_experiment(run.info.experiment_id).name == "shuffletruffle 2"
    assert repository.client.get_experiment(repository.experiment_id).lifecycle_stage == "deleted"


def test_mlflow_experiment_name_variable_selects_the_experiment(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/it's mine")
    log_evaluation(model)
    repository = open_repository(tmp_path)
    (run,) = repository.search_runs()
    assert repository.client.get_experiment(run.info.experiment_id).name == "/Users/me/it's mine"


def test_failing_artifact_store_delays_only_the_artifacts(model, tmp_path, caplog):
    (tmp_path / "mlartifacts").write_text("a file, where a directory is needed")
    log_evaluation(model)
    assert "cannot use MLflow" in caplog.text
    (run,) = open_repository(tmp_path).search_runs()
    assert run.info.status == "FINISHED"
    assert run.data.metrics["acc_clean"] == 50
    with pytest.raises(UserError, match="cannot use MLflow"):
        restore_runs(tmp_path, TrackingStore.for_project(tmp_path))
    (tmp_path / "mlartifacts").unlink()
    restore_runs(tmp_path, TrackingStore.for_project(tmp_path))
    client = open_repository(tmp_path).client
    assert len(client.list_artifacts(run.info.run_id)) == 1
    assert client.get_logged_model(run.data.tags["logged_model"]).status == "READY"


def test_sigint_is_deferred_until_the_database_write_completes(model, tmp_path):
    log_evaluation(model)
    repository = open_repository(tmp_path)
    run_id = repository.search_runs()[0].info.run_id

    def send_sigint(*_):
        os.kill(os.getpid(), signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    event.listen(Engine, "before_cursor_execute", send_sigint)
    try:
        with pytest.raises(KeyboardInterrupt):
            repository.client.set_tag(run_id, "write", "complete")
    finally:
        event.remove(Engine, "before_cursor_execute", send_sigint)
        signal.signal(signal.SIGINT, previous_handler)
    assert repository.search_runs()[0].data.tags["write"] == "complete"


@pytest.fixture(scope="module")
def ui_command(tmp_path_factory):
    """`shuffletruffle ui` runs until it has printed a link, and a second one fails on the same port."""
    project = Project.clone(tmp_path_factory.mktemp("ui") / "project")
    port = find_free_port()
    with project.run_in_background(f"shuffletruffle ui --port {port}"):
        wait_until(lambda: "http://" in project.log_file.read_text())
        return SimpleNamespace(
            is_ready=is_server_ready(f"http://127.0.0.1:{port}"),
            output=project.log_file.read_text(),
            second_output=project.run(f"shuffletruffle ui --port {port}", expect_failure=True),
        )


def test_ui_prints_its_link_only_when_the_server_is_ready(ui_command):
    assert ui_command.is_ready


def test_ui_link_filters_by_the_current_profile(ui_command):
    assert "tags.profile%20%3D%20%27demo%27" in ui_command.output


def test_ui_fails_without_a_link_if_the_port_is_in_use(ui_command):
    assert "http://" not in ui_command.second_output


def test_concurrent_processes_create_one_store_and_one_experiment():
    script = """
from pathlib import Path

from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore

print(RunRepository(TrackingStore.for_project(Path.cwd()), "any").experiment_id)
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert [process.communicate()[0].strip() for process in processes] == [b"1"] * 3


@contextmanager
def capture_warnings():
    """Yield a list that receives the library's warning records. `caplog` is not available at module scope."""
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("shuffletruffle")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


@pytest.fixture(scope="module")
def server_outage(tmp_path_factory):
    """The server is killed after the first epoch. The stage and one more finish, and `restore` runs once it is back."""
    directory = tmp_path_factory.mktemp("outage")
    port = find_free_port()
    command = "mlflow server --workers 1 --backend-store-uri sqlite:///server.db"
    observed = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    with use_project(directory) as monkeypatch, capture_warnings() as log_records:
        model, _ = create_stored_model(directory)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://someone:{PASSWORD}@127.0.0.1:{port}")
        monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        unfinished_record = {key: value for key, value in model.record.items() if key != "weights_sha256"}
        tracker = Tracker([unfinished_record])
        with ExitStack() as training:
            with run_server(directory, command, port):
                log_history = training.enter_context(tracker.open_run(unfinished_record))
                log_history(HISTORY[:1])
                repository = open_repository(directory)
                observed.live_epochs = list_logged_epochs(repository, repository.search_runs()[0])
            log_history(HISTORY[:2])
            tracker.log_model(model)
        Tracker([model.record]).log_model(model)  # The next stage.
        observed.warnings = [record.getMessage() for record in log_records]

        with run_server(directory, command, port):
            restore_runs(directory, TrackingStore.for_project(directory))
            repository = open_repository(directory)
            (observed.run,) = repository.search_runs()
            observed.restored_epochs = list_logged_epochs(repository, observed.run)
            observed.model_files = repository.client.list_logged_model_artifacts(observed.run.data.tags["logged_model"])
    return observed


def test_epochs_are_logged_during_training(server_outage):
    assert server_outage.live_epochs == [1]


def test_server_outage_causes_one_warning_per_stage(server_outage):
    training_warning, next_stage_warning = server_outage.warnings
    assert f"cannot use MLflow at {server_outage.url}" in training_warning
    assert "unreachable" in next_stage_warning


def test_restore_completes_the_run_after_a_server_outage(server_outage):
    assert server_outage.run.info.status == "FINISHED"
    assert server_outage.restored_epochs == [1, 2, 3]
    assert {entry.path for entry in server_outage.model_files} >= {"MLmodel", "code", "data"}


def test_server_password_is_in_no_warning_or_run(server_outage):
    assert PASSWORD not in "".join(server_outage.warnings) + str(server_outage.run)


def test_database_password_is_not_in_the_warning(model, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"nosuchdb://someone:{PASSWORD}@127.0.0.1/runs")
    Tracker([model.record]).log_model(model)
    assert "nosuchdb://127.0.0.1/runs" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model that is exported to MLflow, three images as a tensor and as files, and their class probabilities."""
    directory = tmp_path_factory.mktemp("export")
    images = create_noise_images(3)
    (directory / "images").mkdir()
    for index, image in enumerate(images.data):
        Image.fromarray(image).save(directory / f"images/{index}.png")
    pixels, _ = as_tensors(images)
    with use_project(directory):
        model, classifier = create_stored_model(directory)
        return SimpleNamespace(
            project_directory=directory,
            model_directory=model.directory,
            uri=export_model(model.directory),
            variables={"MLFLOW_TRACKING_URI": TrackingStore.for_project(directory).uri},
            pixels=pixels,
            probabilities=classifier(pixels).softmax(1).detach().numpy(),
        )


def test_predict_json_has_the_models_probabilities(exported, monkeypatch):
    monkeypatch.chdir(exported.project_directory)
    output = CliRunner().invoke(app, ["predict", str(exported.model_directory), "images", "--json"]).stdout
    probabilities = [[entry["probabilities"][name] for name in INPUTS.classes] for entry in json.loads(output)]
    assert np.allclose(probabilities, exported.probabilities, atol=1e-5)


def test_predict_table_has_the_top_class_and_its_probability(exported, monkeypatch):
    monkeypatch.chdir(exported.project_directory)
    output = CliRunner().invoke(app, ["predict", str(exported.model_directory), "images/0.png"]).stdout
    expected = exported.probabilities[0]
    assert output.splitlines()[-1].split()[:3] == ["images/0.png", str(expected.argmax()), f"{expected.max():.1%}"]


def test_pyfunc_model_returns_the_models_probabilities(exported):
    project = Project(exported.project_directory)
    np.save(project / "pixels.npy", exported.pixels)
    prediction = f"mlflow.pyfunc.load_model('{exported.uri}').predict(np.load('pixels.npy'))"
    script = f"import mlflow, numpy as np; np.save('probabilities', {prediction})"
    project.run(f'python -c "{script}"', **exported.variables)
    assert np.allclose(np.load(project / "probabilities.npy"), exported.probabilities, atol=1e-6)


@pytest.fixture(scope="module")
def served_responses(exported):
    """The responses of `mlflow models serve` to the same images at three pixel scales."""
    port = find_free_port()
    inputs = {"uint8": exported.pixels, "unit": exported.pixels / 255, "normalized": exported.pixels / 64 - 2}
    command = f"mlflow models serve -m {exported.uri} --env-manager local"
    with run_server(exported.project_directory, command, port, **exported.variables):
        return {
            scale: requests.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": values.tolist()}, timeout=60)
            for scale, values in inputs.items()
        }


@pytest.mark.parametrize(("scale", "tolerance"), [("uint8", 1e-6), ("unit", 1e-5)])
def test_served_model_returns_the_models_probabilities(exported, served_responses, scale, tolerance):
    assert np.allclose(served_responses[scale].json()["predictions"], exported.probabilities, atol=tolerance)


def test_served_model_rejects_normalized_pixels(served_responses):
    assert served_responses["normalized"].status_code == 400


def test_sqlite_uri_with_options_opens_the_same_database(model, tmp_path, monkeypatch):
    log_evaluation(model)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db?timeout=60")
    assert len(open_repository(tmp_path).search_runs()) == 1
    assert {path.name for path in tmp_path.glob("mlflow.db*")} <= {"mlflow.db", "mlflow.db.lock"}


def test_live_run_of_another_host_is_not_marked_killed(model, tmp_path, monkeypatch):
    with Tracker([model.record]).open_run(model.record):
        repository = open_repository(tmp_path)
        (run,) = repository.search_runs()
        host, pid, _ = run.data.tags["process"].rsplit(" ", 2)
        # No local process has this id and start time, so only the host name keeps the run alive.
        repository.client.set_tag(run.info.run_id, "process", f"{host} {pid} 0")
        monkeypatch.setattr("platform.node", lambda: "another-host")
        assert repository.prepare_for_writing().search_runs()[0].info.status == "RUNNING"


def test_experiment_beyond_the_first_page_is_found(model, tmp_path, monkeypatch):
    log_evaluation(model)
    repository = open_repository(tmp_path)
    repository.client.rename_experiment(repository.experiment_id, "renamed")
    repository.client.create_experiment("later", (tmp_path / "later").as_uri(), {ORIGINAL_NAME_TAG: "later"})
    monkeypatch.setattr(
        MlflowClient, "search_experiments", partialmethod(MlflowClient.search_experiments, max_results=1)
    )
    assert len(open_repository(tmp_path).search_runs()) == 1


def test_experiment_whose_artifacts_go_to_a_temporary_copy_gets_no_new_run(model, tmp_path):
    location = (tmp_path / ".dvc/tmp/exps/standalone/deleted/mlruns/1").as_uri()
    TrackingStore.for_project(tmp_path).connect().create_experiment("shuffletruffle", location)
    log_evaluation(model)
    (run,) = open_repository(tmp_path).search_runs()
    assert run.info.artifact_uri.startswith((tmp_path / "mlartifacts").as_uri())
