"""The `own` profile and unusual git setups, under real DVC."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from dvc.repo import Repo

import shuffletruffle
from shuffletruffle.files import write_text
from shuffletruffle.pipeline.freshness import hash_sources
from shuffletruffle.pipeline.user_images import exclude_images_from_git, hash_unwatched_images
from tests.support import TINY_PARAMS, Project, parse_trained_models, write_two_class_dataset

OWN_PARAMS = {"profile": "own", "lineup": ["n_cnn"], "models.n_cnn.epochs": 8, "tests": []}


@pytest.fixture
def project(tmp_path):
    return Project.clone(tmp_path / "project", OWN_PARAMS)


@pytest.fixture(scope="module")
def own_experiment(tmp_path_factory):
    """An experiment trains on images/, and a second one names a directory whose name has glob characters."""
    project = Project.clone(tmp_path_factory.mktemp("own") / "project", OWN_PARAMS)
    write_two_class_dataset(project / "images")
    write_two_class_dataset(project / "my [own] photos", start=20)
    observed = SimpleNamespace()
    observed.output = project.run("dvc exp run", MPLBACKEND="module://not_installed")
    observed.metrics = project.read_json("metrics/own/n_cnn.json")
    observed.image_counts = project.read_json("data/raw/summary.json")["counts"]
    observed.audit = shuffletruffle.audit(project / "data/models/own/n_cnn", project / "images", [])
    observed.status = project.run("dvc status --json")
    project.run("dvc exp run -S 'folder.path=\"my [own] photos\"' check_folder")
    project.commit_all()
    observed.git_objects = project.run("git rev-list --all --objects")
    return observed


def test_own_profile_learns_the_users_classes(own_experiment):
    assert "all 2 classes" in own_experiment.output
    assert own_experiment.metrics["acc_p16"] == 100


def test_audit_of_the_training_directory_scores_only_held_out_images(own_experiment):
    assert own_experiment.audit.images[0] == sum(own_experiment.image_counts["test"].values())


def test_pipeline_is_up_to_date_after_an_experiment_on_own_images(own_experiment):
    assert own_experiment.status.strip() == "{}"


def test_no_commit_or_experiment_contains_own_images(own_experiment):
    assert "personal" not in own_experiment.git_objects


@pytest.mark.soak
def test_images_added_to_a_nested_dvc_repository_are_fetched(project):
    write_two_class_dataset(project / "images")
    project.run("dvc repro fetch_cifar")
    (project / "images/dark/.dvc").mkdir()  # DVC does not hash the files of a nested repository.
    project.run("dvc repro fetch_cifar")
    write_two_class_dataset(project / "new", start=10)
    for file in project.directory.glob("new/dark/*"):
        file.rename(project / "images/dark" / file.name)
    project.run("dvc repro fetch_cifar")
    assert project.read_json("data/raw/summary.json")["counts"]["train"] == {"dark": 16, "light": 8}


@pytest.mark.parametrize("path", ["sets/photos", "../sets/photos"])
@pytest.mark.parametrize("hidden_by", ["link", ".dvcignore", "dark/.dvc", ".dvc", "../.dvc", "dark/.git", "none"])
def test_added_image_changes_the_dvc_hash_or_the_plan(tmp_path, monkeypatch, path, hidden_by):
    (tmp_path / "project/.dvc").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    Project(Path()).run("git init -q")
    images = Path(path)
    write_two_class_dataset(images, count=1)
    if hidden_by == "link":
        (images / "dark").symlink_to((images / "dark").rename(tmp_path / "target"))
    elif hidden_by == ".dvcignore":
        Path(hidden_by).write_text("dark\n")
    else:
        (images / hidden_by).mkdir()

    def hash_images():
        with Repo() as repo:
            return hash_sources(repo, [path]), hash_unwatched_images(repo, path)

    dvc_hashes, directory_hash = hash_images()
    shutil.copy(images / "light/personal0.png", images / "dark/new.png")
    assert hash_images() != (dvc_hashes, directory_hash)
    if hidden_by == "none":
        assert directory_hash is None


def test_images_beside_the_project_in_a_larger_repository_stay_out_of_git(tmp_path, monkeypatch):
    write_two_class_dataset(tmp_path / "photos")
    (tmp_path / "study").mkdir()
    Project(tmp_path).run("git init -q")
    monkeypatch.chdir(tmp_path / "study")
    exclude_images_from_git("../photos")
    assert Project(tmp_path).run("git add -A && git ls-files") == ""


def test_unmanaged_files_in_outputs_are_never_deleted(project):
    write_two_class_dataset(project / "images")
    write_two_class_dataset(project / "data/raw")
    write_text(project / "plans/notes.json", "{}")
    assert "data/raw/dark/personal0.png" in project.run("dvc repro", expect_failure=True)
    (project / "data/raw").rename(project / "data/mine")
    project.run("dvc repro plan")
    assert len(list(project.directory.glob("data/mine/*/*.png"))) == 20
    assert (project / "plans/notes.json").read_text() == "{}"


def test_missing_image_directory_fails_before_any_output_is_deleted(project, tmp_path):
    write_two_class_dataset(tmp_path / "photos")
    project.set_params({"folder.path": str(tmp_path / "photos")})
    project.run("dvc repro check_folder fetch_cifar")
    assert not json.loads(project.run("dvc status --json")).keys() & {"plan", "fetch_cifar"}
    shutil.rmtree(tmp_path / "photos")
    for is_new_clone in (False, True):
        if is_new_clone:
            (project / "plans/local").unlink()  # Git ignores this marker, so a new clone lacks it.
        output = project.run("dvc repro", expect_failure=True)
        assert "does not exist" in output
        assert "Errno" not in output
        assert (project / "data/raw/train.npz").exists()


@pytest.fixture(scope="module")
def demo_without_git(tmp_path_factory):
    """`shuffletruffle run`, which expect_failure, and then `make demo`, in a project that is not a git repository."""
    root = tmp_path_factory.mktemp("no-git")
    project = Project.clone(root / "project", {"lineups.study": ["plain_fc", "n_fc"]})
    shutil.rmtree(project / ".git")
    observed = SimpleNamespace(project=project)
    observed.run_output = project.run("shuffletruffle run", expect_failure=True)
    observed.params_before = (project / "params.yaml").read_text()
    # With this stub, make installs nothing, and its commands use the environment of the tests.
    (root / "venv/bin").mkdir(parents=True)
    (root / "venv/bin/activate").touch()
    (root / "venv/installed").touch()
    observed.demo_output = project.run(f"make demo VENV={root / 'venv'}")
    return observed


def test_run_without_git_suggests_git_init(demo_without_git):
    assert "git init" in demo_without_git.run_output


def test_demo_prints_the_metrics_table_and_no_warning(demo_without_git):
    assert "metrics/demo/n_fc.json" in demo_without_git.demo_output
    assert not re.search("(?i)warning|nanobind", demo_without_git.demo_output)


def test_demo_shuffle_lowers_only_the_accuracy_of_the_plain_model(demo_without_git):
    plain = demo_without_git.project.read_json("demo/metrics/demo/plain_fc.json")
    invariant = demo_without_git.project.read_json("demo/metrics/demo/n_fc.json")
    assert plain["acc_clean"] > 95
    assert plain["acc_p8"] < 30
    assert invariant["acc_clean"] == invariant["acc_p8"] > 90


def test_demo_leaves_the_projects_params_unchanged(demo_without_git):
    assert (demo_without_git.project / "params.yaml").read_text() == demo_without_git.params_before


def test_demo_logs_to_the_projects_mlflow_store(demo_without_git):
    assert len(demo_without_git.project.open_run_repository().search_runs("tags.data = 'digits'")) == 2


def test_temporary_experiment_in_a_shallow_clone_fails_before_training(tmp_path):
    Project.clone(tmp_path / "source").commit_all()
    Project(tmp_path).run(f"git clone -q --depth 1 {(tmp_path / 'source').as_uri()} shallow")
    for command in ("dvc exp run --temp -S seed=1", "shuffletruffle seeds 0 1"):
        output = Project(tmp_path / "shallow").run(command, expect_failure=True)
        assert "git fetch --unshallow" in output
        assert parse_trained_models(output) == []


@pytest.mark.soak
def test_experiments_work_in_a_git_subdirectory_with_a_lock_file_but_no_cache(tmp_path):
    project = Project.clone(tmp_path / "large/study", TINY_PARAMS)
    project.run("mv .git .. && dvc repro make_shuffled_tests && rm -r .dvc/cache data")
    project.commit_all()
    project.run("dvc exp run -S profiles.demo.split.seed=1 make_shuffled_tests && git checkout .")
    project.run("dvc exp run --temp -n inside -S seed=1 evaluate")
    project.run("rm -r mlflow.db && shuffletruffle restore")
    (run,) = project.open_run_repository().search_runs()
    assert run.data.tags["dvc_experiment"] == "inside"
    assert "acc_clean" in run.data.metrics
    assert "seed=1" in project.run("shuffletruffle experiments")
