"""A user's images reach git, a DVC remote or MLflow only with `--share-images`."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from torch import nn

import shuffletruffle
from shuffletruffle.commands.sharing import LockedOutput, list_withheld_files
from shuffletruffle.privacy import may_show_images
from tests.support import TINY_PARAMS, Project, read_tree, write_two_class_dataset

PARAMS = TINY_PARAMS | {
    "lineups.own": ["tuned_d_cnn"],
    "tests": [],
    "profiles.own.models.tuned_d_cnn.epochs": 1,
    "profiles.own.models.tuned_d_cnn.solver.epochs": 1,
}
PRIVATE_EXPERIMENT = "dvc exp run --temp -n own -S profile=own -S folder.path=photos -S 'lineup=[tuned_d_cnn]'"
FILES_WITH_IMAGES = {
    "train.npz",
    "test.npz",
    "test_patch_32.npz",
    "predictions.npz",
    "restored.png",
    "shuffles.png",
    "report.html",
}
FIGURE_ALT_TEXTS = [b"two shuffles", b"Images restored"]  # Of the report's figures that show the user's images.


@pytest.fixture(scope="module")
def original_project(tmp_path_factory):
    """The workspace uses public data, and one temporary experiment, which printed `output`, used private images."""
    project = Project.clone(tmp_path_factory.mktemp("privacy") / "project", PARAMS)
    project.run("dvc remote add -d shared ../remote && dvc repro make_shuffled_tests")
    project.commit_all()
    write_two_class_dataset(project / "photos")
    project.output = project.run(PRIVATE_EXPERIMENT)
    project.run("git clone -q --bare . ../origin && git remote add origin ../origin")
    return project


def copy_with_remotes(project, directory):
    """Copy `project` and the remotes beside it to the new `directory`."""
    shutil.copytree(project.directory.parent, directory)
    return Project(directory / project.directory.name)


@pytest.fixture
def project(original_project, tmp_path):
    return copy_with_remotes(original_project, tmp_path / "root")


def find_private_hashes(project):
    """Return the MD5 of each output file of the private experiment that contains images."""
    lock = project.run("git show $(git for-each-ref --format='%(refname)' 'refs/exps/*/*/own'):dvc.lock")
    listings = (project / f".dvc/cache/files/md5/{md5[:2]}/{md5[2:]}" for md5 in re.findall(r"\w{32}\.dir", lock))
    entries = [entry for path in listings if path.exists() for entry in json.loads(path.read_text())]
    names_by_hash = {entry["md5"]: entry["relpath"] for entry in entries if entry["relpath"] in FILES_WITH_IMAGES}
    assert set(names_by_hash.values()) == FILES_WITH_IMAGES
    return set(names_by_hash)


def list_remote_hashes(project):
    return {path.parent.name + path.name for path in project.directory.parent.glob("remote/files/md5/*/*")}


def read_artifacts(project):
    """Return the bytes of the project's MLflow artifacts, by file name."""
    artifacts = read_tree(project / "mlartifacts")  # A logged model's code has a template named report.html.
    return {path.rpartition("/")[2]: content for path, content in artifacts.items() if "/code/" not in path}


def test_git_add_stages_no_image_after_a_temporary_experiment(project):
    project.commit_all()
    assert "photos/" not in project.run("git rev-list --all --objects")


def test_plain_dvc_push_sends_public_data_but_no_private_image(project):
    project.run("dvc push")
    assert len(list_remote_hashes(project)) > 10
    project.run("dvc exp apply own && dvc push")
    assert not list_remote_hashes(project) & find_private_hashes(project)


def test_label_table_of_a_tracked_image_directory_is_withheld():
    listing = {"a.png": "1", "labels.csv": "2", "model.json": "3"}
    output = LockedOutput("photos", None, None, is_private=True, is_source=True, can_push=True, in_workspace=True)
    assert list_withheld_files(output, listing) == list(listing)


@pytest.fixture(scope="module")
def sharing(original_project, tmp_path_factory):
    """`push`, then `pull` in a new clone, and then `push --share-images`."""
    project = copy_with_remotes(original_project, tmp_path_factory.mktemp("sharing") / "root")
    observed = SimpleNamespace()
    observed.default_output = project.run("shuffletruffle push")
    observed.default_hashes = list_remote_hashes(project)
    observed.private_hashes = find_private_hashes(project)

    project.run("git clone -q ../origin ../second")
    clone = observed.clone = Project(project.directory.with_name("second"))
    clone.run("shuffletruffle pull && shuffletruffle restore")
    observed.has_public_data = (clone / "data/shuffled/test_patch_8.npz").exists()
    observed.restored_runs = clone.open_run_repository().search_runs("tags.dvc_experiment = 'own'")
    observed.restored_artifacts = set(read_artifacts(clone))
    clone.run("dvc exp apply own; shuffletruffle pull")

    observed.shared_output = project.run("shuffletruffle push --share-images")
    observed.shared_hashes = list_remote_hashes(project)
    return observed


def test_push_withholds_private_images_and_names_the_option(sharing):
    assert not sharing.default_hashes & sharing.private_hashes
    assert "data/raw" in sharing.default_output
    assert "--share-images" in sharing.default_output


def test_clone_pulls_public_data(sharing):
    assert sharing.has_public_data


def test_clone_restores_the_run_of_a_private_experiment(sharing):
    (run,) = sharing.restored_runs
    assert {"acc_clean", "pca_explained_1"} <= run.data.metrics.keys()
    assert sharing.restored_artifacts >= {"curves.png", "report.html", "weights.safetensors"}


def test_clone_pulls_only_the_report_without_images(sharing):
    assert (sharing.clone / "plots/own/report/report_without_images.html").exists()
    assert not (sharing.clone / "plots/own/report/report.html").exists()


def test_push_with_share_images_sends_every_private_file(sharing):
    assert sharing.shared_hashes >= sharing.private_hashes
    assert "--share-images" not in sharing.shared_output


def test_pipeline_names_the_option_that_logs_images_to_mlflow(original_project):
    assert "restore --share-images" in original_project.output


def test_restore_logs_images_to_mlflow_only_with_share_images(project):
    project.run("shuffletruffle restore")
    artifacts = read_artifacts(project)
    assert "restored.png" not in artifacts
    for marker in [b"image/webp", *FIGURE_ALT_TEXTS]:
        assert marker not in artifacts["report.html"]

    project.run("shuffletruffle restore --share-images")
    artifacts = read_artifacts(project)
    assert "restored.png" in artifacts
    for marker in FIGURE_ALT_TEXTS:
        assert marker in artifacts["report.html"]


class CornerPixelModel(nn.Module):
    """Its two logits are the first two red values of the image, so a shuffle changes its predictions."""

    classes = ["dark", "light"]
    size, mean, std = 32, 0, 1

    def forward(self, images):
        return images[:, 0, 0, :2]


@pytest.mark.parametrize("share_images", [False, True])
def test_audit_shares_thumbnails_only_with_share_images(tmp_path, monkeypatch, capsys, share_images):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    write_two_class_dataset(tmp_path / "photos")
    project = Project(tmp_path)
    project.run("git init -q")
    shuffletruffle.audit(CornerPixelModel(), "photos", ["g4"], out="results", share_images=share_images)
    (run,) = project.open_run_repository("audit").search_runs()
    (uploaded_report,) = tmp_path.glob("mlartifacts/**/report.html")
    assert "image/webp" in (tmp_path / "results/report.html").read_text()
    assert ("image/webp" in uploaded_report.read_text()) == share_images
    assert ("report.html" in project.run("git status --porcelain -uall results")) == share_images
    output = capsys.readouterr().out
    assert run.info.run_id in output
    assert ("--share-images" in output) != share_images


@pytest.mark.parametrize("model_name", ["vit", "patch_size_4", "training_long", "pca"])
def test_attention_maps_count_as_images_whatever_the_model_is_called(model_name):
    assert may_show_images(f"attention/{model_name}.pdf")
