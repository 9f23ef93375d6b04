"""The `restore` and `ui` commands, which log missing runs to MLflow and serve its UI."""

import os
import socket
import subprocess
import sys
import time
from urllib.parse import quote, urlencode

import requests

from shuffletruffle.commands.project import require_project_root
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import PARAMS_FILE, read_yaml
from shuffletruffle.pipeline.restore import restore_runs
from shuffletruffle.signals import raise_on_stop_signals
from shuffletruffle.tracking.runs import RunRepository
from shuffletruffle.tracking.store import TrackingStore

# With these features enabled, MLflow starts 16 processes.
MINIMAL_SERVER_ENVIRONMENT = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}


def restore_project_runs(*, share_images: bool = False) -> TrackingStore:
    """Log the project's missing runs to its tracking store, and return it. See `sync_runs` for `share_images`."""
    project = require_project_root()
    store = TrackingStore.for_project(project)
    restore_runs(project, store, share_images=share_images)
    return store


def serve_ui(port: int) -> None:
    """Restore missing runs, and serve the MLflow UI on `port`. If the store is a server, only print its URL."""
    store = restore_project_runs()
    fragment = build_runs_fragment(store)
    if store.is_server:
        print(f"The runs are on your server: {str(store).rstrip('/')}/{fragment}")
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(f"cannot serve on port {port}: {os.strerror(error.errno or 0)}. Set --port") from error
    print("Starting the MLflow UI. Ctrl-C stops it.", flush=True)
    base_url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "ui", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # Other users can read a command line, so the URI is passed in the environment.
    environment = os.environ | MINIMAL_SERVER_ENVIRONMENT
    environment |= {"MLFLOW_BACKEND_STORE_URI": store.uri, "PYTHONWARNINGS": "ignore"}
    raise_on_stop_signals()
    with subprocess.Popen([*command, "--uvicorn-opts", "--log-level warning"], env=environment) as server:
        try:
            while not is_server_ready(base_url):
                if server.poll() is not None:
                    raise UserError("the MLflow UI did not start")
                time.sleep(0.2)
            print(f"Open {base_url}/{fragment}", flush=True)
            server.wait()
        finally:
            server.terminate()


def is_server_ready(base_url: str) -> bool:
    """Return whether the MLflow server at the loopback URL `base_url` responds. No proxy is used."""
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"{base_url}/health", timeout=1).ok
        except requests.RequestException:
            return False


def build_runs_fragment(store: TrackingStore) -> str:
    """Return the URL fragment that lists the current profile's runs, in descending order of validation accuracy.

    If that profile has no runs in `store`, the profile of the latest run is used.
    """
    with store.report_errors():
        repository = RunRepository(store, "shuffletruffle")
        experiment_id = repository.experiment_id
        run_profiles = [run.data.tags.get("profile", "") for run in repository.search_runs()]
    profile = read_yaml(require_project_root() / PARAMS_FILE).get("profile")
    if run_profiles and profile not in run_profiles:
        profile = run_profiles[-1]
    query = {
        "workflowType": "machine_learning",  # The default view is for language models.
        "compareRunsMode": "CHART",
        "searchFilter": f"tags.profile = '{profile}'",
        "orderByKey": "metrics.`acc_val`",
        "orderByAsc": "false",
    }
    return f"#/experiments/{experiment_id}/runs?{urlencode(query, quote_via=quote)}"
