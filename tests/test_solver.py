"""The jigsaw solver through the public interface: within a model, on image files, and attached to any module."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import shuffletruffle
from shuffletruffle.commands.cli import app
from shuffletruffle.data.patches import as_tensors, shuffle_patches
from shuffletruffle.errors import UserError
from shuffletruffle.tracking.export import export_model
from shuffletruffle.training.solver import create_solver_trainer
from tests.support import INPUTS, create_noise_images, get_training_config, read_tree


def create_smooth_images(count, seed, size=32):
    coarse = create_noise_images(count, seed, size=5).data
    return np.stack([Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC) for pixels in coarse])


def write_images(directory, images):
    directory.mkdir(parents=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index:02}.png")
    return directory


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    root = tmp_path_factory.mktemp("solver")
    images = write_images(root / "images", create_smooth_images(60, seed=0))
    run_command("train-solver", images, "--size", 32, "--patch", 8, "--steps", 150, "--out", root / "solver")
    return root / "solver"


@pytest.fixture
def unsupported_images(tmp_path):
    """With 8-pixel patches, 30 pixels are not a whole index of patches, and 136 pixels are too many patches."""
    return write_images(tmp_path / "images", [create_noise_images(1, size=size).data[0] for size in (30, 136)])


@pytest.fixture
def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(1800, 2))


@pytest.mark.parametrize("name", ["tuned_d_cnn", "tuned_n_cnn", "tuned_p4_cnn"])
def test_solver_of_a_model_learns_to_restore_unseen_images(name):
    config = get_training_config(name)
    model = config.build(INPUTS)
    pixels = torch.from_numpy(create_smooth_images(400, seed=0)).permute(0, 3, 1, 2)
    create_solver_trainer(model.solver, config.model.solver, pixels, name, flip=True, seed=0).fit()
    originals = torch.from_numpy(create_smooth_images(50, seed=1)).permute(0, 3, 1, 2)
    restored = model.arrange_patches(shuffle_patches(originals, model.patch_size, 0))
    assert (restored == originals).flatten(1).all(1).float().mean() > 0.8


def test_unshuffle_restores_any_grid_size_and_gives_noise_the_lowest_confidence(solver, tmp_path):
    originals = [*create_smooth_images(3, seed=1), *create_smooth_images(3, seed=2, size=48)]
    noise = create_noise_images(1).data[0]
    shuffled = write_images(
        tmp_path / "shuffled", [shuffletruffle.shuffle(pixels, 8) for pixels in [*originals, noise]]
    )
    rows = run_command("unshuffle", solver, shuffled, "--out", tmp_path).splitlines()[2:]
    *image_confidences, noise_confidence = (int(row.split()[-1].removesuffix("%")) for row in rows)
    for index, pixels in enumerate(originals):
        assert np.array_equal(Image.open(tmp_path / f"{index:02}.png"), pixels)
    assert min(image_confidences) > noise_confidence


def test_unshuffle_lists_every_image_of_unsupported_size(solver, unsupported_images, tmp_path):
    with pytest.raises(UserError, match=r"(?s)00\.png: .*01\.png: .*16×16 whole patches"):
        run_command("unshuffle", solver, unsupported_images, "--out", tmp_path)


def test_unshuffle_does_not_overwrite_its_inputs(solver, tmp_path):
    directory = write_images(tmp_path / "images", create_smooth_images(1, seed=1))
    before = read_tree(directory)
    with pytest.raises(UserError, match="would overwrite"):
        run_command("unshuffle", solver, directory, "--out", directory)
    assert read_tree(directory) == before


def test_unshuffle_rejects_a_directory_without_a_solver(unsupported_images, tmp_path):
    with pytest.raises(UserError, match="contains no standalone jigsaw solver"):
        run_command("unshuffle", unsupported_images, unsupported_images, "--out", tmp_path)


def test_train_solver_rejects_an_unsupported_grid(unsupported_images, tmp_path):
    with pytest.raises(UserError, match="16×16 whole patches"):
        run_command("train-solver", unsupported_images, "--patch", 8, "--out", tmp_path)


@pytest.mark.usefixtures("outside_project")
class TestImmunise:
    @pytest.fixture
    def model(self, module, solver):
        return shuffletruffle.immunise(module, solver, size=32, mean=0, std=1, classes=["a", "b"])

    @pytest.fixture
    def shuffled(self):
        return shuffletruffle.shuffle(create_smooth_images(4, seed=1), 8)

    @pytest.fixture
    def expected_logits(self, module):
        return module(torch.tensor(create_smooth_images(4, seed=1)).permute(0, 3, 1, 2) / 255)

    def test_shuffled_images_give_the_logits_of_the_originals(self, model, shuffled, expected_logits):
        assert torch.allclose(model(shuffled), expected_logits, atol=1e-5)

    def test_invariance_holds_for_images_that_cannot_be_restored(self, model):
        nearly_black = as_tensors(create_noise_images(3))[0] // 255
        assert torch.equal(model(shuffletruffle.shuffle(nearly_black, 8)), model(nearly_black))

    def test_saved_model_works_with_load_predict_and_export(self, model, shuffled, expected_logits, tmp_path):
        shuffletruffle.save(model, "model")
        assert torch.allclose(shuffletruffle.load("model")(shuffled), expected_logits, atol=1e-5)
        output = run_command("predict", "model", write_images(tmp_path / "shuffled", shuffled[:1]))
        assert f"{expected_logits[0].softmax(0).max():.1%}" in output
        assert export_model(tmp_path / "model").startswith("runs:/")


def test_audit_scores_a_model_with_and_without_a_solver(solver, module, tmp_path):
    shuffletruffle.save(module, tmp_path / "mine", size=32, mean=0, std=1)
    data = write_images(tmp_path / "images", create_smooth_images(30, seed=1))
    run_command(
        "audit", tmp_path / "mine", "--data", data, "--tests", "p8", "--solver", solver, "--out", tmp_path / "audit"
    )
    rows = pd.read_csv(tmp_path / "audit/audit.csv").set_index(["model", "test"])
    assert rows.changed["mine", "p8"] > 0
    assert rows.changed["mine+solver", "p8"] == 0
    assert rows.restored["mine+solver", "p8"] > 90
