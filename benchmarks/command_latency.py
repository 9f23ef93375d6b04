"""The latency of the stages other than training, of the commands, and of inference, in a new project."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import shuffletruffle
from benchmarks.timing import Row, time_command
from shuffletruffle.commands.dvc_runner import ANONYMOUS_GIT_IDENTITY
from shuffletruffle.commands.project import init_project
from shuffletruffle.data.images import Images
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.params.base import read_yaml
from shuffletruffle.workspace import get_workspace, path_from_environment

STAGES = ["plan", "fetch_cifar", "split_and_norm", "make_shuffled_tests", "evaluate@n_cnn", "pca", "report"]
OUTPUT_DIRECTORIES = ["data", "plots", "metrics", "plans", "shelf", ".dvc/cache"]
MODEL = "data/models/quick/n_cnn"
TEST_SET = Path("data/split/test.npz")


def measure_latencies() -> Iterator[Row]:
    """Run the study's `quick` profile in a temporary project, and yield one timing of each command there."""
    workspace = get_workspace()
    os.environ.update(ANONYMOUS_GIT_IDENTITY)
    if cifar_path := path_from_environment("CIFAR10_PATH", workspace):
        os.environ["CIFAR10_PATH"] = str(cifar_path)  # Absolute, because the working directory changes.
    with TemporaryDirectory() as directory, chdir(directory):
        set_up_project(workspace)
        yield from time_pipeline()
        yield from time_prediction_commands()
        yield from time_project_commands()
        yield from time_inference()


def set_up_project(workspace: Path) -> None:
    """Create and commit an up-to-date project here. It trains only the models that `workspace` does not have."""
    init_project(Path())
    for name in OUTPUT_DIRECTORIES:
        if (workspace / name).exists():
            shutil.copytree(workspace / name, name)
    shutil.copyfile(workspace / "dvc.lock", "dvc.lock")
    command = "git init -q && shuffletruffle run --profile quick --lineup study && git add -A && git commit -qm start"
    subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)


def time_pipeline() -> Iterator[Row]:
    yield time_command("`dvc repro`, when up to date", "dvc repro")
    yield time_command("`restore`, nine runs into an empty MLflow store", "shuffletruffle restore")
    locked_stages = read_yaml(Path("dvc.lock"))["stages"]
    for name in STAGES:
        yield time_command(f"stage `{name}`, outside DVC", locked_stages[name]["cmd"])
    yield time_command("`dvc exp run -S pca_images=20`", "dvc exp run -S pca_images=20")


def time_prediction_commands() -> Iterator[Row]:
    Path("all_images").mkdir()
    for index, pixels in enumerate(Images.load(TEST_SET).data):
        Image.fromarray(pixels).save(f"all_images/{index}.png")
    Path("one_image").mkdir()
    shutil.copy("all_images/0.png", "one_image")
    yield time_command("`predict`, 1 file", f"shuffletruffle predict {MODEL} one_image/0.png")
    yield time_command("`predict`, 10,000 files", f"shuffletruffle predict {MODEL} all_images")
    yield time_command("`audit`, 1 file", f"shuffletruffle audit {MODEL} --data one_image")
    yield time_command("`audit`, 10,000 files", f"shuffletruffle audit {MODEL} --data all_images")


def time_project_commands() -> Iterator[Row]:
    yield time_command("`models`", "shuffletruffle models")
    subprocess.run(["dvc", "remote", "add", "--quiet", "--default", "storage", "remote"], check=True)
    yield time_command("`push`, to a local directory", "shuffletruffle push")
    shutil.rmtree("shelf")
    shutil.rmtree(".dvc/cache")
    yield time_command("`pull`, from a local directory", "shuffletruffle pull")
    yield time_command("`upgrade`", "shuffletruffle upgrade")
    yield time_command("`export`", f"shuffletruffle export {MODEL}")
    yield time_command("`experiments`", "shuffletruffle experiments")
    yield time_command("`init`", "shuffletruffle init new_project")


def time_inference() -> Iterator[Row]:
    images, _ = as_tensors(Images.load(TEST_SET))
    for name in ("n_fc", "n_cnn", "plain_attention"):
        model = shuffletruffle.load(f"data/models/quick/{name}")
        model(images[:1])  # Warm-up.
        for batch_size in (1, len(images)):
            start_time = time.perf_counter()
            model(images[:batch_size])
            seconds = time.perf_counter() - start_time
            yield {"command": f"`{name}` from Python, batch of {batch_size:,}", "seconds": round(seconds, 4)}
