"""`shuffletruffle tune` as a user runs it, under real DVC and MLflow."""

import json
import os
import re
import signal

import psutil
import pytest
from PIL import Image

from shuffletruffle.data.images import Images
from tests.support import TINY_PARAMS, Project, find_free_port, has_exited, read_documented_example, wait_until
from tests.test_tracking import run_server

pytestmark = pytest.mark.soak
TUNE = "python -m shuffletruffle tune"


def assert_command_reproduces_best_trial(project, output, model, **variables):
    """Run the last line of `output`, and compare every epoch and the final accuracy with the best trial's run."""
    project.run(f"{output.splitlines()[-1]} train@{model}", **variables)
    record = project.read_json(f"data/models/demo/{model}/training.json")
    number, accuracy = re.search(r"The best is trial (\d+) .*: acc_val (\S+)", output).groups()
    repository = project.open_run_repository("tuning")
    (run,) = repository.search_runs(f"tags.trial = '{number}'")
    assert record["acc_val"] == float(accuracy)
    for name in ("train_loss", "val_loss"):
        points = sorted(repository.client.get_metric_history(run.info.run_id, name), key=lambda point: point.step)
        assert [point.value for point in points] == [epoch[name] for epoch in record["histories"]["classifier"]]


def test_killed_parallel_search_resumes_and_dvc_reproduces_its_best_trial(tmp_path):
    project = Project.clone(tmp_path / "project")
    command = (
        f"{TUNE} plain_cnn --param lr=1e-3:1e-1:log --param weight_decay=0:1 --param epochs=2:4 --trials 6 --jobs 2"
    )
    with project.run_in_background(command, OMP_NUM_THREADS="2") as process:
        wait_until(lambda: "): acc_val" in project.log_file.read_text(), timeout=400)
        jobs = psutil.Process(process.pid).children()
        os.kill(process.pid, signal.SIGKILL)
        wait_until(lambda: all(has_exited(job.pid) for job in jobs))
    output = project.run(command, OMP_NUM_THREADS="2")
    assert re.search(r"has [1-5] finished trials", output)
    assert_command_reproduces_best_trial(project, output, "plain_cnn", OMP_NUM_THREADS="2")
    project.run("python -m shuffletruffle restore")
    assert [run.info.run_name for run in project.open_run_repository().search_runs()] == ["plain_cnn"]
    assert len(project.open_run_repository("tuning").search_runs()) == 7


def test_dvc_reproduces_a_trial_that_shares_its_solver(tmp_path):
    project = Project.clone(tmp_path / "project", TINY_PARAMS | {"profiles.demo.defaults.solver.epochs": 1})
    output = project.run(f"{TUNE} tuned_d_cnn --param lr=0.01:0.3 --param epochs=2 --trials 3")
    assert len(list((project / ".tuning").glob("*/solver-*.pt"))) == 1
    assert_command_reproduces_best_trial(project, output, "tuned_d_cnn")


def test_documented_steps_lead_from_a_search_to_a_served_prediction(tmp_path):
    project = Project.clone(tmp_path / "project", {})
    output = project.run(read_documented_example("tuning", "pip install").splitlines()[-1])
    project.run(output.splitlines()[-1])
    best_accuracy = float(re.search(r"The best is trial .*: acc_val (\S+)", output)[1])
    assert project.read_json("metrics/demo/n_fc.json")["acc_val"] == best_accuracy

    registration = read_documented_example("mlflow", "register_model")
    (project / "register.py").write_text(registration.replace("n_cnn", "n_fc").replace("quick", "demo"))
    project.run("python register.py")
    test_set = Images.load(project / "data/split/test.npz")
    Image.fromarray(test_set.data[0]).resize((120, 100)).save(project / "cat.jpg", quality=95)
    (expected,) = json.loads(project.run("shuffletruffle predict data/models/demo/n_fc cat.jpg --json"))

    port = find_free_port()
    command = read_documented_example("mlflow", "models serve").splitlines()[-1].removesuffix(" --port 5001")
    with run_server(project.directory, command, port, MLFLOW_TRACKING_URI="sqlite:///mlflow.db"):
        response = project.run(read_documented_example("serving", "curl").replace("5001", str(port)))
    (prediction,) = json.loads(response)["predictions"]
    assert prediction["class"] == expected["class"]
    assert prediction["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-6)
