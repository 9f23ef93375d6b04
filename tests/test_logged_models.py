"""Logged models, and the details of a run that MLflow's UI shows, against real SQLite stores."""

import getpass
import json
import shutil
import sys

import mlflow.pyfunc
import numpy as np
import pytest

from shuffletruffle.models.model_store import StoredModel
from shuffletruffle.models.storage import load_model
from shuffletruffle.pipeline.restore import restore_runs
from shuffletruffle.tracking.datasets import build_dataset_input, build_split_tags
from shuffletruffle.tracking.provenance import build_source_tags, collect_provenance
from shuffletruffle.tracking.store import TrackingStore, build_sqlite_uri
from shuffletruffle.tracking.tracker import ModelOutputs, Tracker, log_stage_results
from tests.support import create_noise_images
from tests.test_tracking import HISTORY, create_stored_model, log_evaluation, open_repository, use_project

DATA_TAGS = {"data": "photographs", "data_hash": "abc"} | build_split_tags(train=200, validation=50)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    store = TrackingStore.for_project(tmp_path_factory.mktemp("empty"))
    store.connect()
    return store.database


@pytest.fixture
def model(tmp_path, empty_database):
    shutil.copy(empty_database, tmp_path)  # Creating a database takes a second.
    with use_project(tmp_path):
        yield create_stored_model(tmp_path)[0]


def list_logged_models(project_directory):
    repository = open_repository(project_directory)
    return repository.client.search_logged_models(repository.list_experiment_ids())


def read_metrics(logged_model):
    return {metric.key: metric.value for metric in logged_model.metrics}


def count_weights_files(project_directory):
    return len(list(project_directory.glob("mlartifacts/**/*.safetensors")))


def test_restored_model_is_the_output_of_its_run_and_has_its_final_metrics(model, tmp_path, empty_database):
    log_evaluation(model)
    store = TrackingStore(build_sqlite_uri(shutil.copy(empty_database, tmp_path / "other.db")))
    for _ in range(2):
        restore_runs(tmp_path, store)
    (run,) = store.connect().search_runs(["1"])
    (logged_model,) = store.connect().search_logged_models(["1"])
    assert (logged_model.name, logged_model.status, logged_model.source_run_id) == ("n_cnn", "READY", run.info.run_id)
    assert [output.model_id for output in run.outputs.model_outputs] == [logged_model.model_id]
    assert read_metrics(logged_model).items() >= {"acc_val": 30, "acc_clean": 50}.items()


def test_run_of_another_experiment_links_to_the_model_without_changing_or_copying_it(model, tmp_path, monkeypatch):
    log_evaluation(model)
    monkeypatch.setenv("DVC_EXP_NAME", "other")
    log_stage_results("evaluate", tmp_path / "plots", [ModelOutputs(model.directory, [], {"acc_clean": 99})])
    repository = open_repository(tmp_path)
    (run,) = repository.search_runs("tags.dvc_experiment = 'other'")
    (logged_model,) = list_logged_models(tmp_path)
    model_inputs = repository.client.get_run(run.info.run_id).inputs.model_inputs
    assert [entry.model_id for entry in model_inputs] == [logged_model.model_id]
    assert read_metrics(logged_model)["acc_clean"] == 50
    assert count_weights_files(tmp_path) == 1


def test_deleted_logged_model_is_not_logged_again(model, tmp_path):
    (tmp_path / "mlartifacts").write_text("a file, so that the upload stays pending")
    log_evaluation(model)
    (tmp_path / "mlartifacts").unlink()
    repository = open_repository(tmp_path)
    repository.client.delete_logged_model(list_logged_models(tmp_path)[0].model_id)
    restore_runs(tmp_path, repository.store)
    assert not list_logged_models(tmp_path)


def test_interrupted_sync_leaves_no_second_logged_model(model, tmp_path):
    log_evaluation(model)
    repository = open_repository(tmp_path)
    run_id = repository.search_runs()[0].info.run_id
    repository.client.delete_tag(run_id, "logged_model")
    repository.client.set_tag(run_id, "results.model", "saved waiting")
    restore_runs(tmp_path, repository.store)
    assert len(list_logged_models(tmp_path)) == len(repository.search_runs()[0].outputs.model_outputs) == 1


def test_finished_run_of_an_earlier_release_is_not_changed(model, tmp_path):
    repository = open_repository(tmp_path)
    tags = {"fingerprint": "f1", "weights_sha256": model.record["weights_sha256"], "results.model": "saved"}
    run_id = repository.client.create_run(repository.experiment_id, tags=tags).info.run_id
    repository.client.set_terminated(run_id)
    expected = repository.client.get_run(run_id).to_dictionary()
    restore_runs(tmp_path, repository.store)
    assert repository.client.get_run(run_id).to_dictionary() == expected
    assert not list_logged_models(tmp_path)


def test_logged_models_metrics_name_the_data_set(model, tmp_path):
    Tracker([model.record]).log_model(StoredModel(model.directory, model.record | {"tags": DATA_TAGS}))
    assert {metric.dataset_name for metric in list_logged_models(tmp_path)[0].metrics} == {"photographs"}


def test_name_with_a_dot_gets_a_logged_model(model, tmp_path):
    Tracker([model.record]).log_model(StoredModel(model.directory, model.record | {"name": "vit_0.5"}))
    assert [logged_model.name for logged_model in list_logged_models(tmp_path)] == ["vit_0_5"]


def test_registered_version_loads_after_the_project_has_moved(model, tmp_path, tmp_path_factory, monkeypatch):
    images = create_noise_images(2).data
    expected = load_model(model.directory)(images).softmax(1).numpy()
    log_evaluation(model)
    store = TrackingStore.for_project(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)  # The registry looks up the logged model there.
    store.connect().create_registered_model("mine")
    store.connect().create_model_version("mine", list_logged_models(tmp_path)[0].model_uri)

    moved_directory = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "mlartifacts")
    monkeypatch.chdir(moved_directory)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_uri(moved_directory / "mlflow.db"))
    restore_runs(moved_directory, TrackingStore.for_project(moved_directory))
    monkeypatch.setattr("sys.path", list(sys.path))  # Loading adds the model's code to it.
    assert np.allclose(mlflow.pyfunc.load_model("models:/mine/1").predict(images), expected, atol=1e-6)
    assert count_weights_files(moved_directory) == 1


def test_training_run_has_system_metrics_its_user_and_a_description(model, tmp_path):
    record = model.record | {"tags": collect_provenance([])}
    with Tracker([record]).open_run(record) as log_history:
        log_history(HISTORY)
    (run,) = open_repository(tmp_path).search_runs()
    assert 0 < run.data.metrics["system/system_memory_usage_percentage"] < 100
    assert run.info.user_id == getpass.getuser()
    assert "`val_acc` is not `acc_val`" in run.data.tags["mlflow.note.content"]


def test_resumed_training_keeps_the_users_description(model, tmp_path):
    with Tracker([model.record]).open_run(model.record):
        repository = open_repository(tmp_path)
        repository.client.set_tag(repository.search_runs()[0].info.run_id, "mlflow.note.content", "mine")
    Tracker([model.record]).log_model(model)
    assert repository.search_runs()[0].data.tags["mlflow.note.content"] == "mine"


def test_source_tags_have_the_last_commit_and_omit_what_was_not_recorded():
    assert build_source_tags({"git_commit": "aaa + bbb"}) == {
        "mlflow.source.git.commit": "bbb",
        "mlflow.source.type": "LOCAL",
    }


def test_public_data_set_has_its_url_and_split_sizes():
    dataset = build_dataset_input({"tags": DATA_TAGS, "public_data": True}).dataset
    assert json.loads(dataset.source)["url"].endswith("pizza_steak_sushi.zip")
    assert json.loads(dataset.profile) == {"train_images": 200, "validation_images": 50}


def test_private_data_set_names_only_its_type_of_source():
    dataset = build_dataset_input({"tags": DATA_TAGS, "public_data": False}).dataset
    assert json.loads(dataset.source) == {"tags": {"source": "photographs"}}
