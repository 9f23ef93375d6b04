"""After a seeded sequence of edits and DVC commands, weights and metrics equal those of a clean build."""

import json
import random
import re
import runpy
import subprocess
from functools import cache

import pytest
from ruamel.yaml import YAML

from shuffletruffle.models.dvc_cache import DvcCache
from shuffletruffle.pipeline.experiments import list_experiments
from tests.support import ROOT, TINY_PARAMS, Project, append_text, replace_text

LINEUP = ["n_fc", "mine"]
NETWORK_SOURCE = """
import json

from torch import nn


def build():
    with open("networks/shape.json") as file:
        return nn.Sequential(nn.Flatten(), nn.Linear(3072, json.load(file)["width"]))
"""
CUSTOM_MODEL = {
    "variant": "plain",
    "network": {"kind": "custom", "target": "networks/mine.py:build"},
    "epochs": 1,
    "batch_size": 64,
    "lr": 0.001,
    "weight_decay": 0,
    "optimizer": "adamw",
}
# Each edit toggles between an original and an edited value, so sequences revisit states that are already cached.
PARAM_EDITS = {
    "models.mine.lr": (0.001, 0.002),
    "profiles.demo.models.n_fc.lr": (0.003, 0.01),
    "profiles.demo.split.seed": (0, 1),
    "seed": (0, 1),
    "shuffle_seed": (0, 1),
}
MAIN_GUARD = 'if __name__ == "__main__":'
SLICE_TRAINING_IMAGES = """
original_function = create_trainer_factories


def create_trainer_factories(config, images, *arguments):
    return original_function(config, images[{}], *arguments)

"""
# Where the original text is empty, the edited text is appended.
FILE_EDITS = {
    "stages/train.py": (MAIN_GUARD, SLICE_TRAINING_IMAGES.format(":200") + MAIN_GUARD),
    "src/shuffletruffle/training/components.py": ("", SLICE_TRAINING_IMAGES.format("1:")),
    "src/shuffletruffle/models/kinds/dense.py": ("nn.GELU()", "nn.ReLU()"),
    "src/shuffletruffle/analysis/metrics.py": ("", 'METRICS["loss"] = lambda arrays: float(arrays.loss.max())\n'),
    "src/shuffletruffle/training/loop.py": ("", '"""A docstring, which changes no result."""\n'),
    "networks/shape.json": ("16", "24"),
}
COMMANDS = [
    "dvc repro",
    "dvc repro -f train@{model}",
    "dvc repro evaluate@{model}",
    "dvc repro -s train@{model}",
    "dvc repro -sf train@{model}",
    "dvc repro --downstream train@{model}",
    "dvc exp run",
    "dvc exp run --temp",
    "dvc exp run --queue",
    "dvc exp run -s train@{model}",
    "dvc exp run --downstream train@{model}",
]
ROUND_COUNT = 3
QUICK_SEEDS = [0]
SOAK_SEEDS = range(2, 52)


def create_project(directory):
    project = Project.clone(directory, TINY_PARAMS | {"lineup": LINEUP, "models.mine": CUSTOM_MODEL, "tests": []})
    (project / "networks/mine.py").write_text(NETWORK_SOURCE)
    (project / "networks/shape.json").write_text('{"width": 16}')
    return project


def get_param(params, key):
    for segment in key.split("."):
        params = params[segment]
    return params


def read_file(project, name, commit=None):
    return project.run(f"git show {commit}:{name}") if commit else (project / name).read_text()


def read_active_edits(project, commit=None):
    """Return the edits that are applied in `commit`, or else in the workspace."""
    params = YAML(typ="safe").load(read_file(project, "params.yaml", commit))
    keys = [key for key, (_, edited) in PARAM_EDITS.items() if get_param(params, key) == edited]
    names = [name for name, (_, edited) in FILE_EDITS.items() if edited in read_file(project, name, commit)]
    return frozenset([*keys, *names])


def get_toggled_value(project, key):
    original, edited = PARAM_EDITS[key]
    return original if key in read_active_edits(project) else edited


def toggle_edit(project, edit):
    if edit in PARAM_EDITS:
        project.set_params({edit: get_toggled_value(project, edit)})
    else:
        toggle_text(project / edit, *FILE_EDITS[edit])


def toggle_text(file, original, edited):
    if edited in file.read_text():
        replace_text(file, edited, original)
    elif original:
        replace_text(file, original, edited)
    else:
        append_text(file, edited)


def read_weights_checksum(project, model, commit=None):
    if not commit:
        return project.read_json(f"data/models/demo/{model}/model.json")["weights_sha256"]
    lock = YAML(typ="safe").load(read_file(project, "dvc.lock", commit))
    (output,) = lock["stages"][f"train@{model}"]["outs"]
    cached_files = DvcCache(project.directory).list_files(output["md5"])
    return json.loads(cached_files["model.json"].read_text())["weights_sha256"]


def read_metrics(project, model, commit=None):
    return json.loads(read_file(project, f"metrics/demo/{model}.json", commit))


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    project = create_project(tmp_path_factory.mktemp("baseline") / "project")
    project.run("dvc repro")
    project.commit_all()
    return project


@pytest.fixture(scope="module")
def build_clean(baseline, tmp_path_factory):
    """A function that returns a project with a set of edits, built without any cache."""

    @cache
    def build_project(edits):
        if not edits:
            return baseline
        project = create_project(tmp_path_factory.mktemp("clean") / "project")
        for edit in edits:
            toggle_edit(project, edit)
        project.run("dvc repro evaluate")
        return project

    return build_project


def change_workspace(project, rng):
    """Toggle a random edit, apply a random experiment, or check out the previous commit."""
    action = rng.choice(["edit", "edit", "edit", "apply", "checkout"])
    experiments = sorted(experiment.name for experiment in list_experiments(project.directory))
    if action == "apply" and experiments:
        change = f"dvc exp apply {rng.choice(experiments)}"
        project.run(change)
    elif action == "checkout" and read_active_edits(project):
        project.commit_all()
        change = "git checkout -q HEAD~" + rng.choice(["", " && dvc checkout -f --allow-missing"])
        project.run(change)
    else:
        change = rng.choice([*PARAM_EDITS, *FILE_EDITS])
        toggle_edit(project, change)
    print(f"changed: {change}")


def run_random_command(project, rng, experiment_name):
    """Return the command and the commit of its experiment, if any. Both are None if a stage rejected stale inputs."""
    command = rng.choice(COMMANDS).format(model=rng.choice(LINEUP))
    if " exp " in command:
        key = rng.choice(list(PARAM_EDITS))
        command += f" -n {experiment_name} -S {key}={get_toggled_value(project, key)}"
    if "--queue" in command:
        command += " && dvc exp run --run-all"
    result = subprocess.run(command, stdout=subprocess.PIPE, timeout=600, **project.get_subprocess_options({}))
    print(f"ran: {command}, with status {result.returncode}")
    assert "Traceback" not in result.stdout, result.stdout
    if result.returncode:
        assert re.search(r" -sf? |--downstream", command), result.stdout
        assert "out of date" in result.stdout, result.stdout
        return None, None
    commits = [
        experiment.commit for experiment in list_experiments(project.directory) if experiment.name == experiment_name
    ]
    assert commits or not re.search("--temp|--queue", command), result.stdout
    return command, next(iter(commits), None)


def assert_matches_clean_build(project, command, commit, build_clean):
    """Compare the target of `command`. Without a target, or with `--downstream`, compare every model."""
    clean = build_clean(read_active_edits(project, commit))
    target = re.search(r"(\w+)@(\w+)", command)
    if target and "--downstream" not in command:
        stage, models = target[1], [target[2]]
    else:
        stage, models = "evaluate", LINEUP
    for model in models:
        assert read_weights_checksum(project, model, commit) == read_weights_checksum(clean, model), command
        if stage == "evaluate":
            assert read_metrics(project, model, commit) == read_metrics(clean, model), command


@pytest.mark.parametrize("name", [name for name in FILE_EDITS if name.endswith(".py")])
def test_file_edit_applies_to_the_current_source_and_is_reversible(name, tmp_path):
    """The quick seeds draw only some of the edits, and would not reveal that another one is outdated."""
    source = (ROOT / name).read_text()
    file = tmp_path / "edited.py"
    file.write_text(source)
    toggle_text(file, *FILE_EDITS[name])
    assert FILE_EDITS[name][1] in file.read_text()
    runpy.run_path(str(file))
    toggle_text(file, *FILE_EDITS[name])
    assert file.read_text() == source


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.soak) for seed in SOAK_SEEDS)])
def test_incremental_build_equals_clean_build(baseline, build_clean, seed, tmp_path):
    project = baseline.copy(tmp_path / "project")
    rng = random.Random(seed)
    for round_index in range(1 if seed in QUICK_SEEDS else ROUND_COUNT):
        change_workspace(project, rng)
        command, commit = run_random_command(project, rng, f"round-{round_index}")
        if command:
            assert_matches_clean_build(project, command, commit, build_clean)
    project.run("dvc repro evaluate")
    assert_matches_clean_build(project, "dvc repro", None, build_clean)
