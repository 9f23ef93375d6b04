"""Which components an edit retrains, under real DVC. docs/experiments.md shows the same table."""

import json
import re
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from shuffletruffle.code_hash import find_imported_files, hash_file
from shuffletruffle.models.model_store import get_reference
from tests.support import ROOT, TINY_PARAMS, Project, apply_changes, parse_trained_models

LINEUP = ["n_fc", "plain_fc", "tuned_plain_cnn", "tuned_d_cnn", "tuned_d_fc"]
PARAMS = TINY_PARAMS | {f"profiles.demo.models.{name}.epochs": 1 for name in LINEUP} | {"lineup": LINEUP}
STATEMENT = "\nEDITED = True\n"
# A sitecustomize.py. It logs the project files that each training stage executes, or opens while `main` runs.
TRACER_SOURCE = """
import os, sys

def log_access(event, arguments):
    if event not in ("exec", "open") or not os.environ.get("DVC_STAGE", "").startswith("train@"):
        return
    path = getattr(arguments[0], "co_filename", arguments[0])
    if not isinstance(path, str | os.PathLike) or str(path).startswith("<"):
        return
    path = os.path.relpath(path)
    if path.startswith("..") or not os.path.isfile(path) or "__pycache__" in path:
        return
    callers = set()
    frame = sys._getframe()
    while frame := frame.f_back:
        callers.add(frame.f_code.co_name)
    if "upload_logged_model" in callers:  # It copies the whole library, after the training.
        return
    if event == "exec" or ("call_main" in callers and "require_unmodified" not in callers):
        with open(f"../{os.environ['DVC_STAGE']}.trace", "a") as trace:
            print(path, file=trace)

sys.addaudithook(log_access)
"""
# Applies each edit in turn, and prints the components whose plan digest it changes.
PLANNER_SOURCE = """
import json, sys
from pathlib import Path

import stages
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.stage_plans import create_training_plan

def hash_components():
    config = PipelineConfig.read()
    plans = {name: create_training_plan(config, name).settings["components"] for name in config.lineup}
    return {f"{name} {key}": digest for name, components in plans.items() for key, digest in components.items()}

before = hash_components()
changed = {}
for label, (name, text) in json.loads(Path("../edits.json").read_text()).items():
    original = Path(name).read_text() if Path(name).exists() else ""
    Path(name).write_text(text)
    changed[label] = [key for key, digest in hash_components().items() if digest != before[key]]
    Path(name).write_text(original)
print(json.dumps(changed))
"""
CLASSIFIERS = [f"{name} classifier" for name in LINEUP]
SOLVERS = ["tuned_d_cnn solver", "tuned_d_fc solver"]
DATA_FILES = ["train.npz", "validation.npz", "inputs.json"]
LIBRARY = "src/shuffletruffle"
# An edit is a pair: a params key and its value, or a file and the text that is appended to it.
EXPECTED_RETRAINING = {
    ("models.n_fc.weight_decay", 0.5): ["n_fc classifier"],
    ("profiles.demo.models.tuned_d_cnn.epochs", 2): ["tuned_d_cnn classifier"],
    ("seed", 1): CLASSIFIERS + SOLVERS,
    (f"{LIBRARY}/models/kinds/dense.py", STATEMENT): ["n_fc classifier", "plain_fc classifier"],
    (f"{LIBRARY}/models/jigsaw/solver.py", STATEMENT): SOLVERS,
    (f"{LIBRARY}/training/solver.py", STATEMENT): SOLVERS,
    (f"{LIBRARY}/training/loop.py", STATEMENT): CLASSIFIERS + SOLVERS,
    (f"{LIBRARY}/training/components.py", STATEMENT): CLASSIFIERS + SOLVERS,
    (f"{LIBRARY}/data/randaugment.py", STATEMENT): CLASSIFIERS + SOLVERS,
    ("stages/train.py", STATEMENT): CLASSIFIERS + SOLVERS,
    ("stages/__init__.py", STATEMENT): CLASSIFIERS + SOLVERS,
    ("shuffle_seed", 1): [],
    ("pca_images", 3): [],
    ("profiles.quick.models.n_fc.epochs", 9): [],
    (f"{LIBRARY}/training/loop.py", '# A comment.\n"""A docstring."""\n'): [],
    (f"{LIBRARY}/models/kinds/other.py", STATEMENT): [],
    (f"{LIBRARY}/data/sources/other.py", STATEMENT): [],
    ("plugins/metrics.py", STATEMENT): [],
    ("plugins/perturbations.py", STATEMENT): [],
} | {
    (path.relative_to(ROOT).as_posix(), STATEMENT): []
    for package in ("analysis", "report", "tracking")
    for path in sorted(ROOT.glob(f"{LIBRARY}/{package}/*.py"))
}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A project whose lineup was trained under the tracer. `output` has what DVC printed."""
    project = Project.clone(tmp_path_factory.mktemp("clones") / "project", PARAMS)
    (project.directory.parent / "sitecustomize.py").write_text(TRACER_SOURCE)
    project.commit_all()
    project.output = project.run("dvc repro train", PYTHONPATH=str(project.directory.parent))
    return project


@pytest.fixture
def project(trained_project, tmp_path):
    return trained_project.copy(tmp_path / "project")


def test_shared_component_is_trained_once(trained_project):
    # DVC's stage order decides which model trains a shared component, so the prefix of its name is removed.
    components = [re.sub(r"tuned_\w+_|.* ", "", name) for name in parse_trained_models(trained_project.output)]
    assert sorted(components) == ["cnn", "fc", "n_fc", "plain_fc", "solver"]


@pytest.mark.parametrize("name", LINEUP)
def test_training_executes_and_opens_no_project_file_outside_its_cache_key(trained_project, name):
    trace = (trained_project.directory.parent / f"train@{name}.trace").read_text()
    accessed = {path.removeprefix("src/") for path in trace.splitlines()}
    plan = trained_project.read_json(f"plans/train/{name}.json")
    hashed_files = {*plan["code"], *(f"data/split/{file}" for file in DATA_FILES)}
    assert accessed >= {"stages/train.py", "data/split/train.npz"}
    exempt_prefixes = ("shuffletruffle/tracking/", ".checkpoints", "shelf", "data/models", "mlflow.db", "mlartifacts")
    assert {path for path in accessed - hashed_files if not path.startswith(exempt_prefixes)} == set()


def test_forced_stage_trains_a_shared_component_to_the_same_weights(trained_project, project):
    output = project.run("dvc repro --force --single-item train@tuned_d_fc")
    assert parse_trained_models(output) == ["tuned_d_fc solver", "tuned_d_fc"]
    model_file = "data/models/demo/tuned_d_fc/model.json"
    assert project.read_json(model_file) == trained_project.read_json(model_file)


def test_stage_forced_through_the_dvc_api_retrains(project):
    script = "from dvc.repo import Repo; Repo().reproduce('train@tuned_d_cnn', force=True, single_item=True)"
    assert parse_trained_models(project.run(f'python -c "{script}"')) == ["tuned_d_cnn solver", "tuned_d_cnn"]


def read_record(project, name):
    return project.read_json(f"data/models/demo/{name}/training.json")


@pytest.fixture(scope="module")
def rerun(trained_project, tmp_path_factory):
    """A second run, on two threads, after uncommitted edits: `mirror` for n_fc, and `weight_decay` for plain_fc."""
    project = trained_project.copy(tmp_path_factory.mktemp("rerun") / "project")
    project.commit_all()
    project.set_params({"models.n_fc.mirror": True, "models.plain_fc.weight_decay": 0.5})
    return SimpleNamespace(project=project, output=project.run("dvc repro train", OMP_NUM_THREADS="2"))


def test_only_a_change_that_affects_weights_retrains(rerun):
    assert parse_trained_models(rerun.output) == ["plain_fc"]


def test_unchanged_model_keeps_its_record(trained_project, rerun):
    assert read_record(rerun.project, "tuned_d_fc") == read_record(trained_project, "tuned_d_fc")


def test_reused_weights_keep_their_provenance(trained_project, rerun):
    original = read_record(trained_project, "n_fc")
    tags = read_record(rerun.project, "n_fc")["tags"]
    assert tags == original["tags"] | {"donor": get_reference(original)}
    assert tags["git_dirty"] == "false"
    assert tags["git_commit"] == trained_project.run("git rev-parse HEAD").strip()
    assert "1 thread" in tags["device"]


def test_mlflow_run_of_reused_weights_has_their_provenance(rerun):
    run = rerun.project.open_run_repository().search_runs("params.mirror = 'True'")[0]
    assert run.data.tags.items() >= read_record(rerun.project, "n_fc")["tags"].items()


def test_retrained_weights_record_the_dirty_tree_and_current_device(rerun):
    tags = read_record(rerun.project, "plain_fc")["tags"]
    assert tags["git_dirty"] == "true"
    assert tags["git_commit"] == rerun.project.run("git rev-parse HEAD").strip()
    assert "2 threads" in tags["device"]


@pytest.fixture(scope="module")
def changed_components(tmp_path_factory):
    """For each edit in `EXPECTED_RETRAINING`, the components whose plan digest it changes."""
    project = Project.clone(tmp_path_factory.mktemp("table") / "project", PARAMS)
    params_text = (project / "params.yaml").read_text()
    edits = {}
    for target, value in EXPECTED_RETRAINING:
        if target.endswith(".py"):
            text = (project / target).read_text() if (project / target).exists() else ""
            edits[f"{target} {value}"] = target, text + value
        else:
            params = apply_changes(YAML(typ="safe").load(params_text), {target: value})
            edits[f"{target} {value}"] = "params.yaml", json.dumps(params)
    (project / "../edits.json").write_text(json.dumps(edits))
    (project / "planner.py").write_text(PLANNER_SOURCE)
    return json.loads(project.run("python planner.py"))


@pytest.mark.parametrize(("target", "value"), EXPECTED_RETRAINING)
def test_edit_changes_the_cache_keys_of_the_documented_components(changed_components, target, value):
    assert sorted(changed_components[f"{target} {value}"]) == sorted(EXPECTED_RETRAINING[target, value])


@pytest.mark.parametrize(
    "statement",
    [
        "import package.inner.leaf",
        "from package.inner import leaf",
        "from package.inner.leaf import name as other",
        "from .inner import leaf",
        "from .inner.leaf import *",
        "from ..package.inner import leaf",
        "def function():\n    from .inner.leaf import name",
    ],
)
def test_import_graph_follows_every_form_of_import(tmp_path, statement):
    (tmp_path / "package/inner").mkdir(parents=True)
    sources = {
        "entry": statement,
        "inner/__init__": "",
        "inner/leaf": "from .. import indirect",
        "indirect": "",
        "unused": "",
    }
    for name, text in sources.items():
        (tmp_path / f"package/{name}.py").write_text(text)
    imported_files = find_imported_files([tmp_path / "package/entry.py"], [tmp_path])
    assert [file.stem for file in imported_files] == ["entry", "indirect", "__init__", "leaf"]


@pytest.mark.parametrize(
    ("first", "second", "is_equivalent"),
    [
        ("x = f(1, 2)", '"""Doc."""\nx = f(\n    1,  # why\n    2,\n)', True),
        ("raise Error('a')", "raise Error(f())", False),
        ("x = 1", "x = 1\nprint(net.load_state_dict(weights))", False),
        ("assert a, f()", "assert a, g()", False),
        ("import a", "lazy import a", True),
        ("x = 'relu'", "x = 'gelu'", False),
        ("x = 1", "x = 1.0", False),
        ("x = None", "x = 0", False),
        ("x = a[1:]", "x = a[:1]", False),
        ("x = {**a, b: c}", "x = {b: a, **c}", False),
        ("require(a < 1, 'm')", "require(a < 2, 'm')", False),
    ],
)
def test_code_digests_are_equal_only_for_equivalent_code(tmp_path, first, second, is_equivalent):
    (tmp_path / "first.py").write_text(first)
    (tmp_path / "second.py").write_text(second)
    first_digest = hash_file(tmp_path / "first.py", ignore_docstrings=True)
    second_digest = hash_file(tmp_path / "second.py", ignore_docstrings=True)
    assert (first_digest == second_digest) == is_equivalent
