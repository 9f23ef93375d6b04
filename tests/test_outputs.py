"""Output directories are complete or absent, and no command replaces a file that it did not write."""

import json
import resource
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import shuffletruffle
from shuffletruffle.commands.cli import app
from shuffletruffle.commands.project import init_project
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_text
from shuffletruffle.models.jigsaw.solver import JigsawSolver
from shuffletruffle.models.jigsaw.storage import save_solver
from shuffletruffle.models.storage import save_model
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.params.solver import SolverSettings
from tests.support import INPUTS, Project, create_noise_images, get_training_config, read_tree


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    return get_training_config("n_fc").build(INPUTS).eval()


@pytest.fixture
def solver_directory(tmp_path):
    save_solver(JigsawSolver(SolverSettings(width=8, repairs=0), 8), tmp_path / "solver")
    return "solver"


def write_files(directory, files):
    with OutputDirectory(directory, "test").write() as staging:
        for name, text in files.items():
            write_text(staging / name, text)


def read_visible_files(directory):
    return {name: content.decode() for name, content in read_tree(directory).items() if not name.startswith(".")}


def read_png_files(directory):
    return {name: content for name, content in read_tree(directory).items() if name.endswith(".png")}


def write_images(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_noise_images(1, seed).data[0]).save(root / name)


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout


@pytest.mark.parametrize("other_files", [{}, {"notes.txt": "user data", "sub/notes.txt": "user data"}])
def test_rerun_replaces_the_whole_previous_run_and_nothing_else(tmp_path, other_files):
    write_files(tmp_path / "out", {"both": "1", "sub/first": "1"})
    for name, text in other_files.items():
        write_text(tmp_path / "out" / name, text)
    write_files(tmp_path / "out", {"both": "2", "second": "2"})
    assert read_visible_files(tmp_path / "out") == {"both": "2", "second": "2"} | other_files
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("name", ["other", "written", "other/nested"])
def test_unlisted_or_modified_file_is_never_replaced(tmp_path, name):
    write_files(tmp_path, {"written": "1", "unmodified": "1"})
    write_text(tmp_path / "other", "user data")
    write_text(tmp_path / "written", "edited")
    original_tree = read_tree(tmp_path)
    with pytest.raises(UserError, match=f"{name.partition('/')[0]} exists"):
        write_files(tmp_path, {name: "2", "unmodified": "2"})
    assert read_tree(tmp_path) == original_tree


def test_identical_unlisted_file_is_not_adopted(tmp_path):
    write_text(tmp_path / "file", "same")
    write_files(tmp_path, {"file": "same"})
    write_files(tmp_path, {"another": "2"})
    assert read_visible_files(tmp_path) == {"file": "same", "another": "2"}


def test_manifest_cannot_claim_files_outside_the_directory(tmp_path):
    write_files(tmp_path / "out", {"file": "user data"})
    write_text(tmp_path / "outside", "user data")
    manifest = tmp_path / "out/.shuffletruffle-test.json"
    manifest.write_text(manifest.read_text().replace('"file"', '"../outside"'))
    write_files(tmp_path / "out", {"another": "2"})
    assert (tmp_path / "outside").read_text() == "user data"


@pytest.mark.parametrize("previous_run", [{}, {"small": "1", "large": "1"}])
def test_full_disk_preserves_the_previous_run(tmp_path, previous_run):
    if previous_run:
        write_files(tmp_path / "out", previous_run)
    original_tree = read_tree(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            write_files(tmp_path / "out", {"small": "2", "large": "2" * 10_000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path) == original_tree
    assert (tmp_path / "out").exists() == bool(previous_run)


def test_save_works_outside_the_main_thread(model, tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(shuffletruffle.save, model, "saved").result()
    assert shuffletruffle.load("saved").classes == model.classes


def test_save_rejects_a_model_directory_of_another_tool(model, tmp_path):
    write_text(tmp_path / "web/model.json", '{"format": "layers-model"}')
    write_text(tmp_path / "web/code/app.js", "user data")
    original_tree = read_tree(tmp_path)
    with pytest.raises(UserError, match=r"model\.json exists"):
        shuffletruffle.save(model, "web")
    assert read_tree(tmp_path) == original_tree


@pytest.mark.parametrize("has_manifest", [True, False])
def test_save_replaces_its_own_model_with_or_without_a_manifest(model, tmp_path, has_manifest):
    shuffletruffle.save(nn.Flatten(), "saved", size=2, mean=0, std=1)
    if not has_manifest:
        (tmp_path / "saved/.shuffletruffle-model.json").unlink()
    write_text(tmp_path / "saved/README", "user data")
    shuffletruffle.save(model, "saved")
    assert {path.name for path in tmp_path.glob("saved/[!.]*")} == {"README", "model.json", "weights.safetensors"}
    assert shuffletruffle.load("saved").classes == model.classes


def test_train_solver_rejects_a_checkpoint_directory_before_training(tmp_path):
    write_text(tmp_path / "ckpt/weights.safetensors", "user data")
    with pytest.raises(UserError, match=r"weights\.safetensors exists"):
        run_command("train-solver missing --out ckpt")
    assert read_visible_files(tmp_path / "ckpt") == {"weights.safetensors": "user data"}


def test_audit_does_not_overwrite_a_class_map_in_its_output_directory(model, tmp_path):
    save_model(model, tmp_path / "model")
    write_images(tmp_path / "images", "a/1.png", "b/1.png")
    write_text(tmp_path / "classes.csv", "a,0\nb,1\n")
    with pytest.raises(UserError, match=r"classes\.csv exists"):
        run_command("audit model --data images --classes classes.csv --out .")
    assert (tmp_path / "classes.csv").read_text() == "a,0\nb,1\n"


@pytest.mark.parametrize(("output_directory", "has_manifest"), [("audit", True), ("audit", False), (".", True)])
def test_audit_rerun_replaces_its_output_without_reading_it_as_input(model, tmp_path, output_directory, has_manifest):
    write_images(tmp_path, "0/a.png", "1/b.png")
    shuffletruffle.audit(model, ".", ["g2"], out=output_directory)
    assert (tmp_path / output_directory / "patch_size.svg").exists()
    if not has_manifest:
        for name in (".shuffletruffle-audit.json", "audit.json", "methods.tex"):  # Release 0.2.0 wrote none.
            (tmp_path / output_directory / name).unlink()
    table = shuffletruffle.audit(model, ".", ["grey"], out=output_directory)
    assert list(table.images) == [2, 2]
    assert list(pd.read_csv(tmp_path / output_directory / "audit.csv").test) == ["clean", "grey"]
    assert not (tmp_path / output_directory / "patch_size.svg").exists()


def test_unshuffle_never_replaces_originals(solver_directory, tmp_path):
    write_images(tmp_path, "originals/cat.png", "shuffled/cat.png")
    original_tree = read_tree(tmp_path)
    with pytest.raises(UserError, match=r"cat\.png exists"):
        run_command(f"unshuffle {solver_directory} shuffled --out originals")
    assert read_tree(tmp_path) == original_tree


def test_unshuffle_gives_each_input_its_own_file_across_runs(solver_directory, tmp_path):
    write_images(tmp_path, "a/cat.png", "b/cat.png", "b/cat.1.png", "c/cat.png", "d/cat.png")
    run_command(f"unshuffle {solver_directory} a b --out out")
    first_run = read_png_files(tmp_path / "out")
    for inputs in ("c", "d", "b", "a b c"):
        run_command(f"unshuffle {solver_directory} {inputs} --out out")
    images = read_png_files(tmp_path / "out")
    assert len(first_run) == 3
    assert len(images) == len(set(images.values())) == 5
    assert images.items() >= first_run.items()


def test_unshuffle_never_reads_its_output(solver_directory, tmp_path):
    write_images(tmp_path / "images", "cat.png")
    for _ in range(2):
        run_command(f"unshuffle {solver_directory} images --out images/restored")
    assert [path.name for path in tmp_path.glob("images/restored/*.png")] == ["cat.png"]


@pytest.mark.parametrize("path", ["data/raw", "data/models", "plans", "plots", "metrics", "shelf", "demo", "logs"])
def test_init_rejects_a_path_that_the_pipeline_writes(tmp_path, path):
    write_text(tmp_path / path / "notes.txt", "user data")
    with pytest.raises(UserError, match=f"{path} exists already"):
        init_project(tmp_path)
    assert read_visible_files(tmp_path) == {f"{path}/notes.txt": "user data"}


def test_init_keeps_unrelated_files(tmp_path):
    write_text(tmp_path / "data/images/notes.txt", "user data")
    init_project(tmp_path)
    assert (tmp_path / "data/images/notes.txt").read_text() == "user data"
    assert (tmp_path / "dvc.yaml").exists()


def test_demo_rejects_a_directory_of_other_files(tmp_path):
    init_project(tmp_path)
    write_text(tmp_path / "demo/params.yaml", json.dumps("user data"))
    with pytest.raises(UserError, match="demo/ holds other files"):
        run_command("demo")
    assert read_visible_files(tmp_path / "demo") == {"params.yaml": '"user data"'}


def test_unshuffled_images_stay_out_of_git(solver_directory, tmp_path):
    write_images(tmp_path, "shuffled/cat.png")
    Project(tmp_path).run("git init -q")
    assert "Git now ignores" in run_command(f"unshuffle {solver_directory} shuffled --out restored")
    assert "restored/cat.png" not in Project(tmp_path).run("git add -A && git ls-files")
