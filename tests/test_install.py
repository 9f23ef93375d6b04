"""Building the wheel, installing it, and creating a project with `init`."""

import os
import sys
import zipfile

import pytest

from shuffletruffle.commands.project import TEMPLATE_PATHS, init_project
from shuffletruffle.errors import UserError
from tests.support import ROOT, TINY_PARAMS, Project, read_tree


def test_init_creates_the_same_project_from_a_wheel_as_from_the_repository(tmp_path):
    Project(ROOT).run(f"python -m hatchling build -t wheel -d {tmp_path}")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    Project(tmp_path).run("shuffletruffle init from-wheel", PYTHONPATH=str(tmp_path / "site"))
    init_project(tmp_path / "from-checkout")
    assert all((tmp_path / "from-wheel" / name).exists() for name in TEMPLATE_PATHS)
    assert read_tree(tmp_path / "from-wheel") == read_tree(tmp_path / "from-checkout")


def test_init_inside_a_git_repository_creates_no_nested_repository(tmp_path):
    Project(tmp_path).run("git init -q")
    init_project(tmp_path / "study")
    assert (tmp_path / "study/dvc.yaml").exists()
    assert not (tmp_path / "study/.git").exists()


def test_init_rejects_an_existing_file_and_changes_nothing(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"params\.yaml"):
        init_project(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("params.yaml", "mine")]


@pytest.mark.install
def test_pipeline_runs_after_installing_from_a_wheel_or_from_git(tmp_path):
    source = Project.clone(tmp_path / "source", {})
    shell = Project(tmp_path)
    source.run(f"python -m hatchling build -t wheel -d {tmp_path}")
    shell.run(f"{sys.executable} -m venv clean")
    path = os.pathsep.join([str(tmp_path / "clean/bin"), os.defpath])
    requirements = {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{source.directory.as_uri()}"}
    for name, requirement in requirements.items():
        shell.run(
            f"pip uninstall -qy shuffletruffle; pip install -q -c {ROOT}/constraints.txt {requirement}",
            timeout=1800,
            PATH=path,
        )
        shell.run(f"shuffletruffle init {name}", PATH=path)
        project = Project(tmp_path / name)
        project.set_params(TINY_PARAMS)
        project.run("dvc repro", PATH=path)
        assert "metrics/demo/n_fc.json" in project.run("dvc metrics show", PATH=path)
