"""`make test-postgres`: MLflow on a real PostgreSQL server, which listens on loopback."""

import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from mlflow import MlflowClient

from tests.support import Project, find_free_port

pytestmark = pytest.mark.postgres


@pytest.fixture
def tracking_uri():
    """Start a server in a temporary directory, and yield its URI."""
    search_path = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
    pg_ctl = shutil.which("pg_ctl", path=search_path)
    assert pg_ctl, "pg_ctl was not found. Install PostgreSQL from Debian or conda-forge"
    port = find_free_port()
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with TemporaryDirectory() as directory:
        shutil.chown(directory, user or os.geteuid())

        def run_pg_ctl(*arguments):
            subprocess.run([pg_ctl, "-s", "-D", "data", *arguments], cwd=directory, user=user, check=True)

        run_pg_ctl("init", "-o", "--username=mlflow --auth=trust")
        run_pg_ctl("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}")
        try:
            yield f"postgresql+psycopg://mlflow@127.0.0.1:{port}/postgres"
        finally:
            run_pg_ctl("stop", "-m", "immediate")


def test_artifacts_go_to_the_project_when_the_first_run_is_a_temporary_experiment(tracking_uri, tmp_path):
    project = Project.clone(tmp_path / "project")
    for command in ("dvc exp run --temp -S seed=1 evaluate", "dvc repro evaluate"):
        assert "warning" not in project.run(command, MLFLOW_TRACKING_URI=tracking_uri)
    client = MlflowClient(tracking_uri)
    runs = client.search_runs([client.get_experiment_by_name("shuffletruffle").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    for run in runs:
        assert run.info.artifact_uri.startswith((project / "mlartifacts").as_uri())
        assert {entry.path for entry in client.list_artifacts(run.info.run_id)} == {"curves.png"}
        assert client.get_logged_model(run.data.tags["logged_model"]).status == "READY"
