"""Shared test utilities: small configs, synthetic data, and real projects in temporary directories."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from ruamel.yaml import YAML

from shuffletruffle.analysis.predictions import PredictionArrays, Predictions
from shuffletruffle.commands.dvc_runner import ANONYMOUS_GIT_IDENTITY
from shuffletruffle.data.images import Images
from shuffletruffle.params.base import read_yaml
from shuffletruffle.params.inputs import Framing, Inputs
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.workspace import read_git_output

ROOT = Path(__file__).parents[1]
RELEASES = {"0.1.0": "439da44", "0.2.0": "7b51513"}  # The commit of each version.
NEEDS_HISTORY = pytest.mark.skipif(
    not read_git_output(ROOT, "rev-parse", "-q", "--verify", "439da44^{commit}"), reason="needs git's history"
)
LINEUPS = read_yaml(ROOT / "params.yaml")["lineups"]
ALL_MODELS = [*LINEUPS["study"], *LINEUPS["tuned"], "tuned_p4_cnn"]
INPUTS = Inputs(
    framing=Framing(size=32, resize=32), mean=[0.5, 0.4, 0.3], std=[0.2, 0.25, 0.3], classes=list("0123456789")
)
# Changes to params.yaml that reduce the demo profile to one model, which trains in about a second.
TINY_PARAMS = {
    "profile": "demo",
    "lineup": ["n_fc"],
    "profiles.demo.split.train": 257,
    "profiles.demo.split.validation": 60,
    "profiles.demo.models.n_fc.epochs": 3,
    "tests": ["p4"],
}


def apply_changes(values, changes):
    """Set each dotted key of `changes` in the nested dictionary `values`, in place, and return `values`."""
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        node = values
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return values


def load_shipped_params(changes=None):
    """Return the repository's params.yaml with the default profile and lineup, and then `changes`, applied."""
    defaults = {"profile": "quick", "lineup": LINEUPS["study"]}
    return apply_changes(read_yaml(ROOT / "params.yaml"), defaults | (changes or {}))


@cache
def load_pipeline_config(profile):
    """Return the validated params.yaml with `profile` selected. Only one model is in the lineup, for speed."""
    return PipelineConfig.model_validate(load_shipped_params({"profile": profile, "lineup": ["n_cnn"]}))


def get_training_config(name, profile="demo", **changes):
    """Return the config of the model `name` under `profile`. `changes` replace its fields without validation."""
    config = load_pipeline_config(profile).get_training_config(name)
    return config.model_copy(update={"model": config.model.model_copy(update=changes)})


def create_noise_images(count, seed=0, size=32):
    """Return `count` random uint8 images of shape (`size`, `size`, 3), with random labels from 0 to 9."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(count, size, size, 3), dtype=np.uint8)
    return Images(pixels, rng.integers(10, size=count))


def write_two_class_dataset(directory, count=10, start=0):
    """Write `count` images to each of dark/ and light/ in `directory`, as personalN.png with N from `start`."""
    for class_name, brightness in {"dark": 0, "light": 200}.items():
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        for index in range(start, start + count):
            pixels = create_noise_images(1, index).data[0] // 8 + np.uint8(brightness)
            Image.fromarray(pixels).save(directory / class_name / f"personal{index}.png")


def read_tree(directory):
    """Return the bytes of each file in `directory` by relative path, except those in .git and __pycache__."""
    contents = {}
    for path in sorted(directory.rglob("*")):
        relative_path = path.relative_to(directory)
        if path.is_file() and not {".git", "__pycache__"} & set(relative_path.parts):
            contents[relative_path.as_posix()] = path.read_bytes()
    return contents


def create_synthetic_predictions(seed, accuracy, images=300, tests=("p16", "p8"), classes=INPUTS.classes, repeats=1):
    """Return random predictions whose expected clean accuracy is the fraction `accuracy`.

    `images` is the image count. Accuracy falls with each further perturbation in `tests`, which has `repeats` draws.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(images) % len(classes)

    def create_draw(index):
        is_correct = rng.random(images) < accuracy / (1 + index / 2)
        wrong_labels = (labels + rng.integers(1, len(classes), images)) % len(classes)
        values = rng.random(images)
        is_perturbed = np.full(images, index > 0)
        return PredictionArrays(
            predicted=np.where(is_correct, labels, wrong_labels),
            confidence=values,
            expected=labels,
            loss=values,
            rank=~is_correct * 1,
            changed=is_perturbed,
            moved=is_perturbed,
            shift=values * index,
            cosine=values,
            restored=~is_perturbed,
            flips=np.flatnonzero(~is_correct)[:2],
            flip_images=create_noise_images(4).data.reshape(2, 2, 32, 32, 3),
        )

    draws = {"clean": [create_draw(0)]}
    draws |= {test: [create_draw(index) for _ in range(repeats)] for index, test in enumerate(tests, start=1)}
    return Predictions(classes, 32, True, draws)


def read_documented_example(page, keyword):
    """Return the first code block of docs/`page`.md that contains `keyword`."""
    blocks = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / f"docs/{page}.md").read_text())
    return next(block.strip() for block in blocks if keyword in block)


def find_free_port():
    """Return a TCP port on 127.0.0.1 that no process listens on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=120):
    """Poll the function `condition` until it returns a true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} seconds"
        time.sleep(0.1)


def has_exited(pid):
    """Return whether the process `pid` does not exist or is a zombie."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_process_tree(process):
    """Send SIGKILL to the `Popen` object `process` and its descendants, and wait for `process`."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def enable_sigint():
    """A process that descends from a background shell job ignores SIGINT, unless its handler is reset."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Project:
    """A directory in which a test runs shell commands. `project / name` is a path in it."""

    def __init__(self, directory):
        self.directory = directory

    @classmethod
    def clone(cls, directory, changes=TINY_PARAMS):
        """Commit the working tree to a new git repository in `directory`, with `changes` applied to params.yaml.

        Pipeline results are omitted. The library is included, and the stages import that copy, so a test can edit it.
        """
        listing = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
        for name in filter(None, listing.split("\0")):
            is_result = "metrics/" in name or "plans/" in name or name.endswith("dvc.lock")
            if (ROOT / name).is_file() and not is_result:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, directory / name)
        project = cls(directory)
        project.set_params(changes)
        project.run("git init -q")
        project.commit_all()
        return project

    def copy(self, directory):
        """Return a copy of this project, with its results and caches, in the new `directory`."""
        return Project(Path(shutil.copytree(self.directory, directory)))

    def __truediv__(self, name):
        return self.directory / name

    def set_params(self, changes, file="params.yaml"):
        """Set each dotted key of `changes` in the YAML `file`."""
        YAML().dump(apply_changes(read_yaml(self / file), changes), self / file)

    def commit_all(self):
        """Commit every file that git does not ignore, even if none has changed."""
        self.run("git add -A && git commit -q --allow-empty -m commit")

    def get_subprocess_options(self, variables):
        """Return the `subprocess` keyword arguments for a shell command with the extra environment `variables`."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | ANONYMOUS_GIT_IDENTITY | {"PATH": path} | variables
        return {"shell": True, "cwd": self.directory, "env": environment, "text": True, "stderr": subprocess.STDOUT}

    def run(self, command, expect_failure=False, timeout=400, **variables):
        """Run the shell `command`, assert that it prints no traceback, and return its stdout and stderr, merged.

        Args:
            command: A command line, which runs in the project's directory.
            expect_failure: Whether a nonzero exit status is expected. The other outcome fails the test.
            timeout: In seconds.
            **variables: Extra environment variables.
        """
        result = subprocess.run(
            command, stdout=subprocess.PIPE, timeout=timeout, **self.get_subprocess_options(variables)
        )
        assert bool(result.returncode) == expect_failure, result.stdout
        assert "Traceback" not in result.stdout, result.stdout
        return result.stdout

    @contextmanager
    def run_in_background(self, command, **variables):
        """Start `command` with the extra environment `variables`, yield its process, and kill it after the block.

        It has its own process group, as in a terminal. Its output goes to the file `self.log_file`.
        """
        self.log_file = self.directory.parent / f"{self.directory.name}.log"
        self.log_file.unlink(missing_ok=True)  # A stage of the previous command may still be writing to the old file.
        with self.log_file.open("w") as log:
            options = self.get_subprocess_options(variables) | {"start_new_session": True, "preexec_fn": enable_sigint}
            process = subprocess.Popen(f"exec {command}", stdout=log, **options)
            try:
                yield process
            finally:
                kill_process_tree(process)

    def read_json(self, name):
        """Return the parsed content of the JSON file at the relative path `name`."""
        return json.loads((self / name).read_text())

    def open_run_repository(self, experiment="shuffletruffle"):
        """Return the `RunRepository` of the MLflow `experiment` in this project's tracking store."""
        # Imported here, so that the CUDA tests run on machines without MLflow.
        from shuffletruffle.tracking.runs import RunRepository
        from shuffletruffle.tracking.store import TrackingStore

        return RunRepository(TrackingStore.for_project(self.directory), experiment)


def append_text(file, text):
    """Append `text` to `file`, which must exist."""
    file.write_text(file.read_text() + text)


def replace_text(file, old, new):
    """Replace every occurrence of `old` in `file` with `new`. Fail if there is none."""
    text = file.read_text()
    assert old in text, f"{file} does not contain {old!r}"
    file.write_text(text.replace(old, new))


def parse_trained_models(output):
    """Return the names of the progress bars in `output`: "NAME" for a classifier, "NAME solver" for a solver."""
    return list(dict.fromkeys(re.findall(r"(?m)^([\w-]+(?: solver)?) +\d+%\|", output)))


def parse_executed_stages(output):
    """Return the stages that DVC ran, in order, according to its `output`."""
    return [line.split("'")[1] for line in output.splitlines() if line.startswith("Running stage")]
