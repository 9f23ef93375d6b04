"""`benchmarks.alone` on a machine that has torch, but not DVC, MLflow or the other large dependencies."""

import pytest

from tests.support import TINY_PARAMS, Project

BLOCKED_MODULES = ["dvc", "mlflow", "matplotlib", "pandas", "pyarrow", "timm", "imagecodecs", "sqlalchemy", "typer"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project in which importing any of `BLOCKED_MODULES` raises ImportError."""
    project = Project.clone(tmp_path_factory.mktemp("alone") / "project", TINY_PARAMS | {"models.n_fc.mirror": True})
    (project / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({BLOCKED_MODULES}))\n")
    return project


def run_python(project, arguments):
    return project.run(f"python {arguments}", PYTHONPATH=".:src")


def test_model_is_trained_and_recorded_without_dvc_or_mlflow(project):
    run_python(project, "-m benchmarks.alone demo n_fc")
    entry = project.read_json("results/demo/cpu/n_fc.json")
    clean, shuffled_16, shuffled_8 = entry["accuracies"]
    assert clean == shuffled_16 == shuffled_8
    assert entry["without_mirror"] > 20
    assert not (project / "mlflow.db").exists()


def test_training_benchmarks_import_without_dvc_or_mlflow(project):
    run_python(project, "-c 'import benchmarks.__main__, benchmarks.epochs, benchmarks.airbench'")


def test_shared_classifier_is_trained_once(project):
    output = run_python(project, "-m benchmarks.alone demo tuned_plain_fc tuned_d_fc")
    assert "tuned_d_fc: resuming after epoch 5" in output
    assert project.read_json("results/demo/cpu/tuned_d_fc.json")["restored"] is not None
    assert not list((project / ".checkpoints").rglob("*.pt"))
