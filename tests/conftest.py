"""Isolation from the user's environment, and fixtures that several test modules use."""

import os
import sys

import pytest
from hypothesis import settings

# No test may use the user's MLflow store, data or GPU. Each of the two pytest workers gets one thread.
for variable in list(os.environ):
    if variable.startswith(("MLFLOW_", "CIFAR10", "FOODVISION_", "DVC_", "SHUFFLETRUFFLE_")):
        del os.environ[variable]
os.environ |= {"OMP_NUM_THREADS": "1", "SHUFFLETRUFFLE_DEVICE": "cpu", "MLFLOW_DISABLE_TELEMETRY": "true"}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def temporary_data_home(tmp_path_factory):
    """Point XDG_DATA_HOME at a temporary directory, so that no test writes to the user's."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture
def outside_project(tmp_path, monkeypatch):
    """Run the test in `tmp_path`. In the repository, an audit would log to the repository's MLflow store."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def empty_download_cache(tmp_path, monkeypatch):
    """Give the test an empty download cache and an empty home directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def restored_import_path(monkeypatch):
    """Importing a plugin appends its project to `sys.path`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
