"""Upgrading projects that an earlier release created and ran. The releases come from this repository's history."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

import shuffletruffle
from tests.support import (
    NEEDS_HISTORY,
    RELEASES,
    ROOT,
    TINY_PARAMS,
    Project,
    create_noise_images,
    parse_trained_models,
    replace_text,
)

pytestmark = NEEDS_HISTORY

# The command of whichever release PYTHONPATH names.
RELEASED_COMMAND = "python -c 'from shuffletruffle.commands.cli import main; main()'"
CUSTOM_STAGE_SOURCE = """
from pathlib import Path

from shuffletruffle.files import write_json
from shuffletruffle.pipeline.stage import run


def main(out: Path, *, seed: int) -> None:
    write_json(out, seed)


run(main)
"""


def init_released_project(version, directory):
    (directory / "release").mkdir()
    Project(ROOT).run(f"git archive {RELEASES[version]} | tar -x -C {directory / 'release'}")
    Project(directory).run(f"{RELEASED_COMMAND} init project", PYTHONPATH=str(directory / "release/src"))
    return Project(directory / "project")


def add_custom_kind(project):
    """Make n_fc use the kind from docs/extending.md, in the 0.2.0 `project`'s copy of the library."""
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    (project / "src/shuffletruffle/models/kinds/linear.py").write_text(source)
    project.set_params({"models.n_fc.network": {"kind": "linear", "width": 8}})
    profile_row = {"epochs": 1, "batch_size": 64, "lr": 0.01, "crop_padding": 0, "flip": False}
    project.set_params({"profiles.demo.models.n_fc": profile_row})


def add_custom_stage(project):
    """Add the stage `mine`, which writes the seed to mine.json, to the 0.2.0 `project`."""
    (project / "stages/mine.py").write_text(CUSTOM_STAGE_SOURCE)
    next_entry = '        "split_and_norm"'
    settings = '        "mine": {"seed": study.seed},\n'
    replace_text(project / "src/shuffletruffle/pipeline/study_plans.py", next_entry, settings + next_entry)
    stage = "  mine: {cmd: python -m stages.mine plans/mine.json mine.json, deps: [plans/mine.json], outs: [mine.json]}"
    replace_text(project / "dvc.yaml", "\nplots:", f"{stage}\n\nplots:")


def list_models(project):
    return json.loads(project.run("shuffletruffle models --json"))


def read_runs(project):
    return [run.to_dictionary() for run in project.open_run_repository().search_runs()]


def compute_logits(model_directory):
    return shuffletruffle.load(model_directory)(create_noise_images(2).data)


@pytest.fixture(scope="module")
def upgrade_from_0_2_0(tmp_path_factory):
    """A project with a custom kind and a custom stage is run, upgraded, and run again."""
    project = init_released_project("0.2.0", tmp_path_factory.mktemp("release"))
    project.set_params(TINY_PARAMS | {"seed": 7})
    add_custom_kind(project)
    add_custom_stage(project)
    project.run("dvc repro evaluate")
    observed = SimpleNamespace(project=project)
    (observed.model_before,) = list_models(project)
    predict_arguments = f"predict {observed.model_before['reference']} {ROOT / 'docs/study.png'} --json"
    observed.prediction_before = project.run(f"{RELEASED_COMMAND} {predict_arguments}", PYTHONPATH="src")
    (observed.run_before,) = read_runs(project)

    project.run("shuffletruffle upgrade && shuffletruffle restore")
    observed.runs_after = read_runs(project)
    observed.models_after = list_models(project)
    observed.prediction_after = project.run(f"shuffletruffle {predict_arguments}")
    observed.repro_output = project.run("dvc repro train mine")
    return observed


def test_upgrade_from_0_2_0_keeps_mlflow_runs(upgrade_from_0_2_0):
    assert upgrade_from_0_2_0.runs_after == [upgrade_from_0_2_0.run_before]


def test_upgrade_from_0_2_0_keeps_models_and_their_predictions(upgrade_from_0_2_0):
    assert upgrade_from_0_2_0.models_after == [upgrade_from_0_2_0.model_before]
    assert upgrade_from_0_2_0.prediction_after == upgrade_from_0_2_0.prediction_before


def test_custom_kind_trains_after_an_upgrade_from_0_2_0(upgrade_from_0_2_0):
    assert parse_trained_models(upgrade_from_0_2_0.repro_output) == ["n_fc"]


def test_custom_stage_gets_its_settings_after_an_upgrade_from_0_2_0(upgrade_from_0_2_0):
    assert upgrade_from_0_2_0.project.read_json("mine.json") == 7


@pytest.fixture(scope="module")
def upgrade_from_0_1_0(tmp_path_factory):
    """A project with a commit and an experiment is upgraded and run again. Its MLflow store is then rebuilt."""
    project = init_released_project("0.1.0", tmp_path_factory.mktemp("release"))
    project.set_params({"profile": "demo", "lineup": ["n_fc"], "profiles.demo.scale.dense.epochs": 0.01})
    project.run("dvc repro")
    project.commit_all()
    project.run("dvc exp run -n earlier -S seed=1")
    observed = SimpleNamespace()
    observed.logits_before = compute_logits(project / "data/models/demo/n_fc")
    observed.runs_before = read_runs(project)

    project.run("shuffletruffle upgrade && shuffletruffle restore")
    observed.runs_after = read_runs(project)
    observed.experiments_table = project.run("shuffletruffle experiments")
    observed.repro_output = project.run("dvc repro evaluate")
    observed.models = list_models(project)

    project.run("rm -r mlflow.db mlartifacts && shuffletruffle restore")
    observed.restored_runs = read_runs(project)
    return observed


def test_upgrade_from_0_1_0_keeps_mlflow_runs(upgrade_from_0_1_0):
    assert len(upgrade_from_0_1_0.runs_before) == 2
    assert upgrade_from_0_1_0.runs_after == upgrade_from_0_1_0.runs_before


def test_upgrade_from_0_1_0_keeps_experiments(upgrade_from_0_1_0):
    assert "earlier" in upgrade_from_0_1_0.experiments_table


def test_params_converted_from_0_1_0_train_with_the_same_settings(upgrade_from_0_1_0):
    assert parse_trained_models(upgrade_from_0_1_0.repro_output) == ["n_fc"]
    settings = [(model["params"]["seed"], model["params"]["epochs"]) for model in upgrade_from_0_1_0.models]
    assert settings == [(0, 2), (1, 2), (1, 2)]


def test_model_of_0_1_0_gives_the_same_logits_from_the_model_store(upgrade_from_0_1_0):
    assert torch.equal(compute_logits(upgrade_from_0_1_0.models[1]["folder"]), upgrade_from_0_1_0.logits_before)


def test_restore_rebuilds_the_runs_of_0_1_0(upgrade_from_0_1_0):
    accuracies = [run["data"]["metrics"]["acc_clean"] for run in upgrade_from_0_1_0.restored_runs]
    assert accuracies[:2] == [run["data"]["metrics"]["acc_clean"] for run in upgrade_from_0_1_0.runs_before]
    assert len(accuracies) == 3
