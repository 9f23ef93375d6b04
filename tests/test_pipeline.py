"""The pipeline under real DVC and MLflow, in a clone whose path has a space and a non-ASCII character."""

import csv
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, log_loss

import shuffletruffle
from shuffletruffle.data.images import Images
from shuffletruffle.pipeline.experiments import list_experiments
from tests.support import (
    TINY_PARAMS,
    Project,
    load_shipped_params,
    parse_executed_stages,
    parse_trained_models,
    replace_text,
)

LINEUP = ["n_fc", "my-model"]  # Not in alphabetical order.
DATA_FILES = {
    "val": "data/split/validation.npz",
    "clean": "data/split/test.npz",
    "p16": "data/shuffled/test_patch_16.npz",
    "p8": "data/shuffled/test_patch_8.npz",
}
WORKSPACE_FILTER = "tags.dvc_experiment = 'workspace'"


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory):
    """A project with a model of the user's, after `dvc repro`. `output` has what the first run printed.

    For that run, params.yaml has a byte order mark and CRLF line endings, as if it had been saved on Windows.
    """
    changes = {"lineup": LINEUP, "models.my-model": load_shipped_params()["models"]["tuned_d_cnn"]}
    project = Project.clone(tmp_path_factory.mktemp("clones") / "mon café", TINY_PARAMS | changes)
    params_file = project / "params.yaml"
    params_file.write_bytes(params_file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    project.output = project.run("dvc repro")
    project.set_params({})  # Rewrites params.yaml as plain UTF-8.
    project.run("dvc repro")
    project.commit_all()
    return project


@pytest.fixture
def project(finished_project, tmp_path):
    """A copy at another path, so every test that uses it also tests a moved project."""
    return finished_project.copy(tmp_path / "moved é")


def list_artifact_paths(repository, run):
    """Return the top-level artifacts of `run` and of its logged model."""
    model_artifacts = repository.client.list_logged_model_artifacts(run.data.tags["logged_model"])
    return {entry.path for entry in repository.client.list_artifacts(run.info.run_id) + model_artifacts}


def read_run_contents(project, condition=""):
    """Return the logged data and the artifact bytes of each run that matches the MLflow filter `condition`."""
    contents = []
    for run in project.open_run_repository().search_runs(condition):
        files = project.directory.glob(f"mlartifacts/*/{run.info.run_id}/*/*.*")
        artifacts = {file.name: file.read_bytes() for file in files}
        assert artifacts
        contents.append(run.data.to_dictionary() | {"artifacts": artifacts})
    return contents


def find_run(project, name):
    (run,) = project.open_run_repository().search_runs(f"run_name = '{name}'")
    return run


def list_models(project):
    return json.loads(project.run("shuffletruffle models --json"))


def move_dvc_cache(project, directory):
    """DVC cannot run a temporary or queued experiment if the path of its cache has a non-ASCII character."""
    project.run(f"mv .dvc/cache {directory} && dvc cache dir --local {directory}/cache")


def test_metrics_table_has_one_row_per_model_in_lineup_order(finished_project):
    header, *rows = filter(None, finished_project.run("dvc metrics show").splitlines())
    assert header.split() == ["Path", "acc_clean", "acc_p16", "acc_p8", "acc_val", "loss_clean", "loss_p16", "loss_p8"]
    assert len(header) <= 120
    assert [row.split()[0] for row in rows] == [f"metrics/demo/{name}.json" for name in LINEUP]


def test_n_variant_is_invariant_at_both_patch_sizes(finished_project):
    metrics = finished_project.read_json("metrics/demo/n_fc.json")
    assert metrics["acc_clean"] == metrics["acc_p16"] == metrics["acc_p8"]


def test_d_variant_is_invariant_only_at_the_larger_patch_size(finished_project):
    metrics = finished_project.read_json("metrics/demo/my-model.json")
    assert metrics["loss_clean"] == metrics["loss_p16"] != metrics["loss_p8"]


def test_repro_prints_no_warning_or_carriage_return(finished_project):
    assert "warning" not in finished_project.output.lower()
    assert "\r" not in finished_project.output


def test_second_repro_runs_no_stage_and_changes_no_file(finished_project):
    assert parse_executed_stages(finished_project.run("dvc repro")) == []
    assert finished_project.run("dvc status --json").strip() == "{}"
    assert finished_project.run("git status --porcelain") == ""


def test_dvc_plots_overlay_the_models(project):
    plots = json.loads(project.run("dvc plots show --json"))
    points = plots["data"]["Validation accuracy"][0]["content"]["data"]["values"]
    assert {point["model"] for point in points} == set(LINEUP)


def test_each_model_has_one_finished_run(finished_project):
    runs = finished_project.open_run_repository().search_runs()
    assert sorted(run.info.run_name for run in runs) == sorted(LINEUP)
    assert {run.info.status for run in runs} == {"FINISHED"}


def test_run_has_the_test_metrics_and_the_validation_history(finished_project):
    run = find_run(finished_project, "n_fc")
    expected = finished_project.read_json("metrics/demo/n_fc.json") | {"gap_p16": 0, "gap_p8": 0}
    assert run.data.metrics.items() >= expected.items()
    history = finished_project.open_run_repository().client.get_metric_history(run.info.run_id, "val_acc")
    assert [point.step for point in history] == [1, 2, 3]


def test_run_has_the_resolved_params_and_the_tags(finished_project):
    run = find_run(finished_project, "n_fc")
    assert run.data.params.items() >= {"epochs": "3", "lr": "0.003"}.items()
    assert run.data.tags.items() >= {"family": "fc", "variant": "n", "profile": "demo"}.items()
    assert run.data.tags["git_commit"] == finished_project.run("git rev-parse HEAD~").strip()


@pytest.mark.parametrize(
    ("name", "expected_paths"),
    [("n_fc", {"curves.png", "pca.png", "report.html", "MLmodel"}), ("my-model", {"restored.png"})],
)
def test_run_has_the_model_and_its_figures_as_artifacts(finished_project, name, expected_paths):
    assert (
        list_artifact_paths(finished_project.open_run_repository(), find_run(finished_project, name)) >= expected_paths
    )


@pytest.mark.parametrize("name", LINEUP)
def test_metrics_match_scikit_learn_on_the_saved_model(finished_project, name):
    model = shuffletruffle.load(finished_project / f"data/models/demo/{name}")
    expected = {}
    for suffix, file in DATA_FILES.items():
        with np.load(finished_project / file) as arrays:
            logits = model(arrays["data"])
            labels = arrays["labels"]
        expected[f"acc_{suffix}"] = 100 * accuracy_score(labels, logits.argmax(1))
        expected[f"loss_{suffix}"] = log_loss(labels, logits.double().softmax(1), labels=range(10))
    del expected["loss_val"]
    assert finished_project.read_json(f"metrics/demo/{name}.json") == pytest.approx(expected, abs=0.006)
    expected_gap = expected["acc_clean"] - expected["acc_p8"]
    assert find_run(finished_project, name).data.metrics["gap_p8"] == pytest.approx(expected_gap, abs=0.011)


@pytest.mark.soak
def test_experiment_that_changes_only_figures_gets_its_own_runs(project, tmp_path):
    move_dvc_cache(project, tmp_path)
    workspace_runs = read_run_contents(project)
    project.run("dvc exp run --temp -n fewer -S pca_images=5")
    project.run("dvc exp run --temp -n cached -S pca_images=5 && shuffletruffle restore && shuffletruffle restore")
    assert read_run_contents(project, WORKSPACE_FILTER) == workspace_runs
    workspace_metrics = workspace_runs[0]["metrics"]
    for name in ("fewer", "cached"):
        (run,) = project.open_run_repository().search_runs(f"tags.dvc_experiment = '{name}' AND run_name = 'n_fc'")
        assert run.data.metrics["acc_clean"] == workspace_metrics["acc_clean"]
        assert run.data.metrics["pca_explained_1"] != workspace_metrics["pca_explained_1"]
    assert len(project.open_run_repository().search_runs()) == 6
    assert project.open_run_repository("foodvision").search_runs() == []


@pytest.fixture(scope="module")
def lr_experiment(finished_project, tmp_path_factory):
    """The experiment `low-lr`, which changes the learning rate of n_fc."""
    project = finished_project.copy(tmp_path_factory.mktemp("experiment") / "moved é")
    previous_runs = read_run_contents(project)
    output = project.run("dvc exp run -n low-lr -S models.n_fc.lr=0.00001")
    return SimpleNamespace(project=project, output=output, previous_runs=previous_runs)


def test_experiment_retrains_and_evaluates_only_the_changed_model(lr_experiment):
    assert parse_trained_models(lr_experiment.output) == ["n_fc"]
    assert "evaluate@my-model" not in parse_executed_stages(lr_experiment.output)


def test_experiment_logs_a_new_run_and_leaves_the_workspace_runs_unchanged(lr_experiment):
    project = lr_experiment.project
    assert project.open_run_repository().search_runs("tags.dvc_experiment = 'low-lr'")[0].data.params["lr"] == "1e-05"
    assert read_run_contents(project, WORKSPACE_FILTER) == lr_experiment.previous_runs


def test_experiments_command_lists_only_the_changed_param_and_model(lr_experiment):
    table = lr_experiment.project.run("shuffletruffle experiments")
    assert table.split()[:4] == ["experiment", "changed", "model", "acc_val"]
    assert re.search(r"low-lr +n_fc.lr=1e-05 +n_fc ", table)
    assert "my-model" not in table


def test_experiments_csv_has_the_validation_metrics_of_the_saved_model(lr_experiment):
    project = lr_experiment.project
    (row,) = csv.DictReader(project.run("shuffletruffle experiments --csv --sort loss_val").splitlines())
    validation = Images.load(project / DATA_FILES["val"])
    model = shuffletruffle.load(project / "data/models/demo/n_fc")
    probabilities = model(torch.from_numpy(validation.data).permute(0, 3, 1, 2)).softmax(1).numpy()
    accuracy = 100 * accuracy_score(validation.labels, probabilities.argmax(1))
    assert float(row["acc_val_p8"]) == pytest.approx(accuracy, abs=0.01)
    assert float(row["loss_val"]) == pytest.approx(
        log_loss(validation.labels, probabilities, labels=range(10)), abs=0.02
    )


def test_experiment_reads_its_outputs_from_the_dvc_cache(lr_experiment):
    (experiment,) = list_experiments(lr_experiment.project.directory)
    path = "plots/demo/models/n_fc/curves.png"
    assert experiment.read_file(path) == (lr_experiment.project / path).read_bytes()


def test_dvc_params_diff_shows_the_changed_param(lr_experiment):
    assert "1e-05" in lr_experiment.project.run("dvc params diff")


@pytest.fixture(scope="module")
def single_stage_experiment(finished_project, tmp_path_factory):
    """An experiment that changes the profile's learning rate for n_fc, and runs only `train@n_fc`."""
    project = finished_project.copy(tmp_path_factory.mktemp("single") / "moved é")
    output = project.run("dvc exp run -n partial -s -S profiles.demo.models.n_fc.lr=1e-7 train@n_fc")
    return SimpleNamespace(project=project, output=output)


def test_single_stage_experiment_trains_with_the_new_params(single_stage_experiment):
    assert parse_trained_models(single_stage_experiment.output) == ["n_fc"]
    assert single_stage_experiment.project.read_json("data/models/demo/n_fc/training.json")["params"]["lr"] == 1e-7


def test_experiments_command_marks_a_model_that_was_trained_but_not_evaluated(single_stage_experiment):
    table = single_stage_experiment.project.run("shuffletruffle experiments")
    assert "n_fc (not evaluated)" in table
    assert table.count("(") == 1  # No other annotation, such as the one for unchanged results.
    assert "my-model" not in table


@pytest.mark.soak
def test_downstream_run_fails_if_an_upstream_stage_is_stale(project):
    output = project.run("dvc exp run --downstream -S profiles.demo.split.seed=1 train@n_fc", expect_failure=True)
    assert "split_and_norm is out of date" in output
    assert parse_trained_models(output) == []


def test_curves_title_says_that_the_solver_is_excluded(finished_project):
    files = [finished_project / f"plots/demo/models/{name}/curves.png" for name in LINEUP]
    title_without_solver, title_with_solver = (Image.open(file).info["Title"] for file in files)
    assert title_without_solver == "n_fc"
    assert re.fullmatch("my-model: .*classifier.*solver", title_with_solver)


def test_models_are_listed_and_resolved_without_the_model_store(project):
    shutil.rmtree(project / "shelf")
    models = list_models(project)
    assert [model["folder"] for model in models] == [str(project / f"data/models/demo/{name}") for name in LINEUP]
    assert not (project / "shelf").exists()
    assert "class" in project.run(f"shuffletruffle predict {models[0]['reference']} docs/study.png")


@pytest.fixture(scope="module")
def removal(finished_project, tmp_path_factory):
    """The first model is passed to `remove` with an unknown reference, and then alone. `restore` runs afterwards."""
    project = finished_project.copy(tmp_path_factory.mktemp("removal") / "moved é")
    observed = SimpleNamespace(project=project)
    observed.references = [model["reference"] for model in list_models(project)]
    observed.error_output = project.run(f"shuffletruffle remove {observed.references[0]} ../data", expect_failure=True)
    observed.references_after_error = [path.name for path in project.directory.glob("shelf/*@*")]
    project.run(f"shuffletruffle remove {observed.references[0]} && shuffletruffle restore")
    return observed


def test_remove_deletes_nothing_if_one_reference_is_unknown(removal):
    assert "../data" in removal.error_output
    assert sorted(removal.references_after_error) == sorted(removal.references)


def test_removed_model_is_not_restored_from_the_dvc_cache(removal):
    _, remaining = removal.references
    assert [path.name for path in removal.project.directory.glob("shelf/*@*")] == [remaining]
    assert [model["reference"] for model in list_models(removal.project)] == [remaining]


def test_project_that_shares_a_dvc_cache_lists_only_its_own_models(finished_project, tmp_path):
    other_project = Project.clone(tmp_path / "other")
    shutil.copytree(finished_project / ".dvc/cache", tmp_path / "shared")
    other_project.run(f"dvc cache dir --local {tmp_path / 'shared'}")
    assert list_models(other_project) == []


def open_store_copy(project, directory):
    """Return the runs of a copy of `project` in `directory`, which later changes to `project` do not affect."""
    return project.copy(directory).open_run_repository().prepare_for_writing()


@pytest.fixture(scope="module")
def queued_stores(finished_project, tmp_path_factory):
    """The MLflow store after two queued experiments, as logged and as rebuilt by `restore` after its deletion.

    They were queued with an edit of the library that adds the tag `code`. The edit was reverted before they ran.
    """
    root = tmp_path_factory.mktemp("queued")
    project = finished_project.copy(root / "moved é")
    move_dvc_cache(project, root)
    source_file = project / "src/shuffletruffle/tracking/provenance.py"
    original_source = source_file.read_text()
    replace_text(source_file, '"version.python"', '"code": "queued", "version.python"')
    project.run("dvc exp run --queue -S 'models.n_fc.lr=1e-3,1e-2' evaluate@n_fc")
    source_file.write_text(original_source)
    project.run("dvc exp run --run-all -j 2")
    stores = {"logged": open_store_copy(project, root / "logged")}

    (project / "mlflow.db").unlink()
    shutil.rmtree(project / "mlartifacts")
    project.run("shuffletruffle restore")
    return stores | {"restored": open_store_copy(project, root / "restored")}


@pytest.mark.parametrize("store_name", ["logged", "restored"])
def test_queued_experiments_run_the_code_as_it_was_when_queued(queued_stores, store_name):
    repository = queued_stores[store_name]
    assert sorted(run.data.params["lr"] for run in repository.search_runs("tags.code = 'queued'")) == ["0.001", "0.01"]
    assert len(repository.search_runs()) == 4


@pytest.mark.parametrize("store_name", ["logged", "restored"])
def test_artifacts_of_queued_experiments_outlive_their_temporary_directories(queued_stores, store_name):
    repository = queued_stores[store_name]
    runs = repository.search_runs("tags.code = 'queued'")
    assert runs
    for run in runs:
        assert list_artifact_paths(repository, run) >= {"curves.png", "MLmodel"}


def test_restore_in_a_moved_project_relocates_its_runs_and_adds_none(finished_project, project):
    project.run("shuffletruffle restore")
    repository = project.open_run_repository()
    runs = repository.search_runs()
    assert [run.info.run_id for run in runs] == [
        run.info.run_id for run in finished_project.open_run_repository().search_runs()
    ]
    for run in runs:
        assert run.info.artifact_uri.startswith(project.directory.as_uri())
        assert "report.html" in list_artifact_paths(repository, run)


@pytest.mark.parametrize("entry", ["n_fcc", "\"x'; touch injected; echo '\""])
def test_invalid_lineup_fails_in_the_plan_stage(project, entry):
    replace_text(project / "params.yaml", "- n_fc\n", f"- {entry}\n")
    output = project.run("dvc repro", expect_failure=True)
    assert "error: params.yaml: lineup" in output
    assert parse_executed_stages(output) == ["plan"]
    assert not (project / "injected").exists()


@pytest.fixture(scope="module")
def second_clone(finished_project, tmp_path_factory):
    """A project commits n_fc alone with seed 1, runs an experiment with seed 2, and pushes. A new clone pulls."""
    root = tmp_path_factory.mktemp("sharing")
    project = finished_project.copy(root / "moved é")
    project.run("dvc remote add -d shared ../remote")
    project.set_params({"seed": 1, "lineup": ["n_fc"]})
    project.run("dvc repro")
    project.commit_all()
    project.run("dvc exp run -n other -S seed=2 evaluate@n_fc && git reset -q --hard && dvc checkout")
    project.run(f"git clone -q --bare . {root / 'origin'} && git remote add origin {root / 'origin'}")
    project.run("shuffletruffle push")
    project.run(f"git clone -q {root / 'origin'} {root / 'second'}")

    clone = Project(root / "second")
    clone.run("shuffletruffle pull")
    observed = SimpleNamespace()
    observed.repro_output = clone.run("dvc repro evaluate")
    observed.has_report = (clone / "plots/demo/report/report.html").exists()
    observed.experiments_table = clone.run("shuffletruffle experiments")
    clone.run("dvc exp apply other && dvc checkout evaluate@n_fc && git reset -q --hard")
    observed.models = list_models(clone)
    reference = next(model["reference"] for model in observed.models if model["name"] == "my-model")
    observed.predict_output = clone.run(f"cd docs && shuffletruffle predict {reference} study.png")
    clone.set_params({"seed": 0, "lineup": LINEUP})
    observed.original_params_output = clone.run("dvc repro train")
    return observed


def test_pull_brings_the_outputs_of_a_new_clone_up_to_date(second_clone):
    assert parse_executed_stages(second_clone.repro_output) == []
    assert second_clone.has_report


def test_pull_fetches_experiments(second_clone):
    assert "seed=2" in second_clone.experiments_table


def test_pull_fetches_current_replaced_and_experimental_models(second_clone):
    models = sorted((model["name"], model["params"]["seed"]) for model in second_clone.models)
    assert models == [("my-model", 0), ("n_fc", 0), ("n_fc", 1), ("n_fc", 2)]


def test_reference_of_a_pulled_model_resolves_in_a_subdirectory(second_clone):
    assert "class" in second_clone.predict_output


def test_returning_to_earlier_params_reuses_the_pulled_models(second_clone):
    assert parse_trained_models(second_clone.original_params_output) == []


@pytest.mark.soak
def test_seeds_reports_mean_and_standard_deviation(finished_project, tmp_path):
    project = finished_project.copy(tmp_path / "with a space")
    project.set_params({"lineup": ["n_fc"]})
    output = project.run("shuffletruffle seeds 0 1")
    runs = project.open_run_repository().search_runs("tags.dvc_experiment LIKE 'seed-%'")
    first, second = (run.data.metrics["acc_clean"] for run in runs)
    assert first != second
    mean = (first + second) / 2
    standard_deviation = abs(first - second) / 2**0.5
    assert f"{mean:.2f} ± {standard_deviation:.2f}" in output
    row_prefix = f"n_fc,clean,2,{mean:.2f}"[:-1]  # The file may round the last digit differently.
    assert row_prefix in (project / "plots/demo/seeds/audit.csv").read_text()
    assert "n_fc,p4,2," in (project / "plots/demo/seeds/audit.csv").read_text()
    assert {"table.tex", "comparison.pdf", "patch_size.pdf"} <= {
        file.name for file in project.directory.glob("plots/demo/seeds/*")
    }


@pytest.mark.soak
def test_train_runs_the_reports_command_line_as_an_experiment(tmp_path):
    project = Project.clone(tmp_path / "with a space")
    flags = "--epochs 2 --batch_size 128 --learning_rate 3e-4 --l2_regularization 0.02"
    output = project.run(f"shuffletruffle train --model_class 'Plain-Old-CIFAR10-FC' {flags} --profile demo")
    (run,) = project.open_run_repository().search_runs()
    expected_params = {"epochs": "2", "batch_size": "128", "lr": "0.0003", "weight_decay": "0.02"}
    assert expected_params.items() <= run.data.params.items()
    assert re.search(rf"(?m)^plain_fc +{run.data.metrics['acc_val']:.2f} ", output)
    assert Image.open(re.search("Curves: (.+)", output)[1]).format == "PNG"
    assert run.data.tags["dvc_experiment"] in project.run("dvc exp list")
    assert project.run("git status --porcelain") == ""
