"""Stages that run in the fork server, under real DVC."""

import os
import signal
import sys

import psutil
import pytest

from shuffletruffle.commands.dvc_runner import lock_pipeline
from tests.support import Project, has_exited, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server runs only on Linux")

DVC_YAML = """
stages:
  probe: {cmd: python -m stages.probe 'an argument'}
"""
# The stage prints a line about its process, and then executes the code in the variable STAGE_CODE.
STAGE_SCRIPT = """
import os, sys, time
from shuffletruffle.pipeline.stage import open_stage
with open_stage():
    try:
        print("torch" in sys.modules, sys.argv[1:], os.environ["DVC_STAGE"], os.getpid(), os.getppid(), "end")
        exec(os.environ["STAGE_CODE"])
    finally:
        time.sleep(0.3)
        print("cleaned up", file=sys.stderr)
"""


@pytest.fixture
def project(tmp_path):
    project = Project.clone(tmp_path / "project")
    (project / "dvc.yaml").write_text(DVC_YAML)
    (project / "stages/probe.py").write_text(STAGE_SCRIPT)
    return project


def parse_worker_and_server_pids(output):
    (line,) = (line for line in output.splitlines() if line.endswith(" end"))
    assert line.startswith("True ['an argument'] probe ")  # torch is preloaded, and the arguments are the stage's.
    return list(map(int, line.split()[-3:-1]))


def wait_for_server_exit(output, timeout_seconds):
    pids = parse_worker_and_server_pids(output)
    wait_until(lambda: all(map(has_exited, pids)), timeout_seconds)


def test_worker_output_and_exit_code_reach_dvc(project):
    output = project.run("dvc repro", expect_failure=True, STAGE_CODE="sys.exit(7)")
    assert "cleaned up" in output
    assert "exited with 7" in output
    wait_for_server_exit(output, 10)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_reaches_the_worker_once(project, signal_number):
    with project.run_in_background("dvc repro", STAGE_CODE="time.sleep(99)") as process:
        wait_until(lambda: " end\n" in project.log_file.read_text())
        (stage,) = (child for child in psutil.Process(process.pid).children(True) if "stages.probe" in child.cmdline())
        if signal_number == signal.SIGINT:  # A terminal sends Ctrl-C to the whole process group.
            os.killpg(process.pid, signal_number)
        else:
            stage.send_signal(signal_number)
        assert process.wait(30) != 0
    output = project.log_file.read_text()
    wait_for_server_exit(output, 10)
    assert ("cleaned up" in output) == (signal_number != signal.SIGKILL)
    assert "Traceback" not in output


def test_fork_server_exits_while_a_python_caller_of_dvc_idles(project):
    script = (
        "from dvc.repo import Repo; import time; Repo().reproduce(); Repo().status(); print('idle'); time.sleep(99)"
    )
    with project.run_in_background(f'python -uc "{script}"', STAGE_CODE=""):
        wait_until(lambda: "idle" in project.log_file.read_text())
        with lock_pipeline(project.directory):
            wait_for_server_exit(project.log_file.read_text(), 30)
