"""The plugins of docs/extending.md, in a project that `init` created and that uses the installed package."""

import csv
import json
import re

import numpy as np
import pytest
from ruamel.yaml import YAML

import shuffletruffle
from shuffletruffle.analysis.metrics import load_metrics
from shuffletruffle.commands.project import init_project
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_json, write_text
from shuffletruffle.params.base import read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.package_pin import require_pinned_package
from shuffletruffle.pipeline.stage_plans import create_stage_plans
from shuffletruffle.tracking.model_format import find_loading_error, list_plugin_files
from shuffletruffle.tracking.store import TrackingStore
from tests.support import (
    ROOT,
    TINY_PARAMS,
    Project,
    append_text,
    create_noise_images,
    parse_executed_stages,
    parse_trained_models,
    replace_text,
)

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLE_PATHS = [
    "plugins/kinds/linear.py",
    "plugins/sources/noise.py",
    "plugins/perturbations.py",
    "plugins/metrics.py",
    "plugins/stage_settings.py",
    "stages/count_images.py",
]
PARAMS = TINY_PARAMS | {
    "tests": ["darken30"],
    "repeats": 2,
    "save_logits": True,
    "profiles.demo.data.source": "noise",
    "profiles.demo.models.n_fc": {},
    "models.n_fc.network": {"kind": "linear", "width": 64},
    "models.n_fc.augment": {},
    "models.n_fc.epochs": 1,
    "models.n_fc.batch_size": 64,
    "models.n_fc.lr": 0.01,
}
MODEL = "data/models/demo/n_fc"


def create_project(directory):
    init_project(directory)
    for path, source in zip(EXAMPLE_PATHS, re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), strict=True):
        write_text(directory / path, source)
    project = Project(directory)
    project.set_params(PARAMS)
    stage = YAML(typ="safe").load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])["stages"]["count_images"]
    project.set_params({"stages.count_images": stage}, "dvc.yaml")
    return project


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = create_project(tmp_path_factory.mktemp("plugins") / "project")
    project.commit_all()
    project.run("dvc repro")
    project.commit_all()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy(tmp_path / "project")


@pytest.fixture
def new_project(tmp_path, monkeypatch):
    project = create_project(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return project


def test_kind_trains_on_the_source(finished):
    blueprint = finished.read_json(f"{MODEL}/model.json")["blueprint"]
    assert (blueprint["network"]["kind"], blueprint["inputs"]["classes"]) == ("linear", ["even", "odd"])


def test_report_has_the_metric_for_the_perturbation(finished):
    with (finished / "plots/demo/report/audit.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["test"] == "darken30")
    assert 0.5 <= float(row["mean_confidence"]) <= 1
    assert row["images_moved"] == "50"


def test_pipeline_averages_repeated_draws_and_saves_their_logits(finished):
    labels = np.load(finished / "data/split/test.npz")["labels"]
    with np.load(finished / "plots/demo/models/n_fc/logits.npz") as logits:
        accuracies = [100 * np.mean(logits[key].argmax(1) == labels) for key in ("p16", "p16/1")]
    metrics = finished.read_json("metrics/demo/n_fc.json")
    assert (metrics["acc_p16"], metrics["std_p16"]) == pytest.approx((np.mean(accuracies), np.std(accuracies, ddof=1)))


def test_curves_csv_has_the_gap_of_each_epoch(finished):
    with (finished / "plots/demo/report/curves.csv").open() as file:
        (row,) = csv.DictReader(file)
    (epoch,) = finished.read_json(f"{MODEL}/training.json")["histories"]["classifier"]
    assert [float(row[key]) for key in ("val_gap_p16", "val_gap_p8")] == [epoch["val_gap_p16"], epoch["val_gap_p8"]]


def test_stage_gets_its_settings(finished):
    assert finished.read_json("data/counts.json") == {"demo": 50}


def test_finished_project_is_up_to_date(finished):
    assert json.loads(finished.run("dvc status --json")) == {}


def test_plans_name_no_path_outside_the_project(finished):
    names = finished.read_json("plans/train/n_fc.json")["code"]
    assert {name.partition("/")[0] for name in names} == {"plugins", "shuffletruffle", "stages"}


def test_model_loads_from_a_subdirectory_of_its_project(finished, monkeypatch):
    monkeypatch.chdir(finished / "plots")
    assert shuffletruffle.load(finished / MODEL)(create_noise_images(3).data).shape == (3, 2)


def test_model_without_its_plugin_is_not_reported_as_servable(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(finished.directory)
    assert find_loading_error(finished / MODEL) is None
    monkeypatch.chdir(tmp_path)
    assert "linear" in find_loading_error(finished / MODEL)


def test_model_is_refused_outside_its_project(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"plugins/kinds/linear\.py"):
        shuffletruffle.load(finished / MODEL)


def test_exported_model_loads_outside_its_project(project, tmp_path, monkeypatch):
    uri = project.run(f"shuffletruffle export {MODEL}").split()[-1]
    monkeypatch.chdir(project / ".")
    images = create_noise_images(2).data
    expected = shuffletruffle.load(MODEL)(images).softmax(1).numpy()
    np.save(tmp_path / "images.npy", images)
    script = (
        f"import mlflow, numpy; numpy.save('out', mlflow.pyfunc.load_model('{uri}').predict(numpy.load('images.npy')))"
    )
    Project(tmp_path).run(f'python -c "{script}"', MLFLOW_TRACKING_URI=TrackingStore.for_project(project / ".").uri)
    assert np.allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-6)


@pytest.mark.soak
def test_temporary_experiment_reuses_the_model_of_the_workspace(project):
    append_text(project / "plugins/metrics.py", "METRICS['one'] = lambda _: 1\n")
    output = project.run("dvc exp run --temp train")
    assert "train@n_fc" in parse_executed_stages(output)
    assert parse_trained_models(output) == []


def test_other_installed_package_stops_the_pipeline_until_upgrade(project):
    write_json(project / "shuffletruffle.lock", {"version": "0.2.9", "source_digest": "other"})
    output = project.run("dvc repro", expect_failure=True)
    assert "pins shuffletruffle 0.2.9" in output
    assert parse_executed_stages(output) == ["plan"]
    project.run("shuffletruffle upgrade")
    assert parse_trained_models(project.run("dvc repro")) == []


@pytest.mark.parametrize(
    ("path", "expected_stages"),
    [
        ("plugins/kinds/linear.py", {"train/n_fc"}),
        ("plugins/layers.py", {"train/n_fc"}),
        ("plugins/sources/noise.py", {"fetch_cifar"}),
        ("plugins/perturbations.py", {"evaluate", "report", "count_images"}),
        ("plugins/metrics.py", {"evaluate", "report", "count_images"}),
        ("plugins/table.csv", {"fetch_cifar", "train/n_fc", "evaluate", "report", "count_images"}),
        ("plugins/sources/table.csv", {"fetch_cifar"}),
        ("plugins/README.md", set()),
        ("stages/count_images.py", {"count_images"}),
    ],
)
def test_edit_changes_the_plans_of_the_stages_that_use_the_file(new_project, path, expected_stages):
    write_text(new_project / "plugins/layers.py", "")
    write_text(new_project / "plugins/table.csv", "")
    write_text(new_project / "plugins/sources/table.csv", "")
    append_text(new_project / "plugins/kinds/linear.py", "from .. import layers\n")
    before = create_stage_plans(PipelineConfig.read(), None)
    append_text(new_project / path, "EDITED = True\n")
    after = create_stage_plans(PipelineConfig.read(), None)
    assert {stage for stage in before if before[stage] != after[stage]} == expected_stages


def test_command_runs_a_plugin_that_imports_modules_of_the_project(new_project):
    modules = {"plugins/__init__.py": "plugins", "networks/blocks.py": "networks.blocks", "src/mine.py": "mine"}
    for path, module in modules.items():
        write_text(new_project / path, "WIDTH = 1\n")
        append_text(new_project / "plugins/kinds/linear.py", f"from {module} import WIDTH\n")
    assert json.loads(new_project.run("shuffletruffle params n_fc --json"))["network"]["kind"] == "linear"


def test_logged_model_omits_images_and_the_data_of_sources(new_project):
    write_text(new_project / "plugins/sources/private.npz", "")
    write_text(new_project / "plugins/samples/private.png", "")
    write_text(new_project / "plugins/kinds/linear.json", "")
    write_text(new_project / "src/shared_layers.py", "")
    append_text(new_project / "plugins/kinds/linear.py", "import shared_layers\nimport plugins.sources.noise\n")
    assert set(list_plugin_files("linear")) == {
        "plugins/sources/noise.py",
        "plugins/kinds/linear.py",
        "plugins/kinds/linear.json",
        "shared_layers.py",
    }


def test_plugin_takes_precedence_over_a_built_in_kind(new_project):
    (new_project / "plugins/kinds/linear.py").rename(new_project / "plugins/kinds/dense.py")
    new_project.set_params({"models.n_fc.network.kind": "dense"})
    assert type(PipelineConfig.read().get_training_config("n_fc").model.network).__name__ == "Linear"


def test_error_in_a_plugin_names_its_file_and_line(new_project):
    write_text(new_project / "plugins/kinds/linear.py", "\nundefined_name\n")
    with pytest.raises(UserError, match=r"plugins/kinds/linear\.py, line 2: NameError"):
        PipelineConfig.read()


def test_metric_with_the_name_of_a_column_is_refused(new_project):
    replace_text(new_project / "plugins/metrics.py", "mean_confidence", "accuracy")
    with pytest.raises(UserError, match="already has the column 'accuracy'"):
        load_metrics()


def test_perturbation_takes_precedence_over_a_built_in_one(new_project):
    replace_text(new_project / "plugins/perturbations.py", '"darken{percent}"', '"noise{percent}"')
    assert not shuffletruffle.shuffle(create_noise_images(1).data, "noise100").any()


def test_perturbation_with_the_pattern_of_a_shuffle_is_refused(new_project):
    replace_text(new_project / "plugins/perturbations.py", '"darken{percent}"', '"p{percent}"')
    with pytest.raises(ValueError, match="matches two patterns"):
        shuffletruffle.shuffle(create_noise_images(1).data, "p8")


@pytest.mark.parametrize("content", ["", "<<<<<<< HEAD", "1"])
def test_corrupt_pin_is_named_with_its_remedy(new_project, content):
    write_text(new_project / "shuffletruffle.lock", content)
    with pytest.raises(UserError, match=r"shuffletruffle\.lock is corrupt.*upgrade"):
        require_pinned_package()


def test_stages_depend_on_the_pin_instead_of_a_library_copy(tmp_path):
    init_project(tmp_path)
    assert "shuffletruffle.lock" in read_yaml(tmp_path / "dvc.yaml")["stages"]["plan"]["deps"]
    assert "src" not in (tmp_path / "dvc.yaml").read_text()
    assert not (tmp_path / "src").exists()


@pytest.mark.parametrize("command", ["--verbose params none", "params none --verbose"])
def test_verbose_shows_the_traceback_of_an_error(new_project, command):
    assert "Traceback" not in new_project.run("shuffletruffle params none", expect_failure=True)
    assert new_project.run(f"shuffletruffle {command} 2>&1 | grep -c Traceback").strip() != "0"
