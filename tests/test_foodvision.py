"""FoodVision: its ViT against timm's and torchvision's, its pipeline, and the notebook."""

import json
import zipfile
from copy import deepcopy
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision.models import ViT_B_16_Weights, vit_b_16

from foodvision.stages.config import FoodVisionConfig
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.foodvision.preprocessing import PREPROCESSING
from shuffletruffle.foodvision.pretrained import (
    TIMM_NAME,
    VIT_B_16,
    convert_state_dict,
    load_published_model,
    pretrained_classifier,
)
from shuffletruffle.foodvision.source import locate_photographs
from tests.directories import write_images
from tests.support import ROOT, Project, create_noise_images, parse_executed_stages


@pytest.fixture(scope="module")
def torch_home(tmp_path_factory):
    """A value for TORCH_HOME in which torchvision finds random ViT-B/16 weights, so it downloads none."""
    home = tmp_path_factory.mktemp("torch")
    (home / "hub/checkpoints").mkdir(parents=True)
    torch.manual_seed(0)
    weights = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in vit_b_16().state_dict().items()}
    torch.save(weights, home / "hub/checkpoints" / ViT_B_16_Weights.IMAGENET1K_V1.url.rpartition("/")[2])
    return str(home)


@pytest.fixture(scope="module")
def torchvision_models(torch_home):
    """This library's ViT-B/16 and torchvision's, with the same backbone weights."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TORCH_HOME", torch_home)
        return pretrained_classifier("torchvision", ["class"] * 1000), load_published_model("torchvision")


def assert_same_logits(model, reference_model, reference_head):
    """Copy `reference_head` into `model`, and compare its logits with those of `reference_model`."""
    model.head.load_state_dict(reference_head.state_dict())
    images, _ = as_tensors(create_noise_images(2, size=224))
    with torch.no_grad():
        expected = reference_model.eval()(model.normalise(images))
    assert expected.std() > 0.1
    assert (model(images) - expected).abs().max() < 1e-4


def test_vit_has_the_parameter_count_of_vit_b_16(torchvision_models):
    model, _ = torchvision_models
    backbone_count = sum(parameter.numel() for parameter in model.network.parameters())
    three_class_head_count = 3 * (768 + 1)
    assert backbone_count + three_class_head_count == 85_800_963


def test_vit_matches_torchvision(torchvision_models):
    model, reference_model = torchvision_models
    assert_same_logits(model, reference_model, reference_model.heads.head)


def test_vit_matches_timm(torchvision_models):
    model = deepcopy(torchvision_models[0])
    reference_model = timm.create_model(TIMM_NAME)
    model.network.load_state_dict(convert_state_dict(reference_model.state_dict()))
    assert_same_logits(model, reference_model, reference_model.head)


@pytest.mark.pretrained
def test_vit_matches_timm_with_the_published_weights():
    reference_model = load_published_model("timm")
    assert_same_logits(pretrained_classifier("timm", ["class"] * 1000), reference_model, reference_model.head)


def test_preprocessing_matches_timm_and_torchvision():
    config = timm.get_pretrained_cfg(TIMM_NAME)
    preset = ViT_B_16_Weights.IMAGENET1K_V1.transforms()
    settings = {
        name: (entry.framing.resize, entry.framing.interpolation, entry.mean, entry.std)
        for name, entry in PREPROCESSING.items()
    }
    assert settings == {
        "timm": (int(224 / config.crop_pct), config.interpolation, list(config.mean), list(config.std)),
        "torchvision": (preset.resize_size[0], preset.interpolation.value, preset.mean, preset.std),
    }


def test_scratch_size_full_selects_vit_b_16():
    scratch = FoodVisionConfig.read(ROOT / "foodvision/params.yaml").scratch
    assert scratch.model_copy(update={"size": "full"}).sized_network == VIT_B_16


def write_dataset(directory):
    """Write two dark and two light images to each of train/ and test/ in `directory`."""
    paths = [
        directory / split / class_name / f"{index}.png"
        for split in ("train", "test")
        for class_name in ("dark", "light")
        for index in range(2)
    ]
    for seed, path in enumerate(paths):
        brightness = 200 if path.parent.name == "light" else 0
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_noise_images(1, seed).data[0] // 8 + np.uint8(brightness)).save(path)


@pytest.fixture(scope="module")
def pipeline_run(torch_home, tmp_path_factory):
    """The pipeline runs on a local directory of images. `train_head` then runs again with another learning rate."""
    project = Project.clone(tmp_path_factory.mktemp("foodvision") / "project")
    write_dataset(project / "photos")
    changes = {
        "weights": "torchvision",
        "patch_sizes": [112],
        "scratch.size": "small",
        "scratch.recipe.epochs": 1,
        "solver_steps": 2,
    }
    project.set_params(changes, "foodvision/params.yaml")
    variables = {"TORCH_HOME": torch_home, "FOODVISION_PATH": "photos"}
    root_status_command = "dvc metrics show --json && dvc status --json"
    observed = SimpleNamespace(root_status_before=project.run(root_status_command))

    project.run("cd foodvision && dvc repro", **variables)
    observed.metrics = {
        name: project.read_json(f"foodvision/metrics/{name}.json") for name in ("scratch", "transfer", "immune")
    }
    observed.root_status_after = project.run(root_status_command)
    observed.runs = project.open_run_repository("foodvision").search_runs()
    observed.predict_output = project.run("shuffletruffle predict foodvision/data/models/transfer photos/test --json")

    project.set_params({"head.lr": 0.01}, "foodvision/params.yaml")
    observed.rerun_output = project.run("cd foodvision && dvc repro train_head", **variables)
    return observed


def test_transfer_model_classifies_every_test_image_correctly(pipeline_run):
    assert pipeline_run.metrics["transfer"]["acc"] == 100
    predictions = json.loads(pipeline_run.predict_output)
    assert [entry["class"] for entry in predictions] == ["dark", "dark", "light", "light"]


def test_metrics_name_the_size_of_the_scratch_model(pipeline_run):
    assert pipeline_run.metrics["scratch"]["model"] == "ViT scaled down"


def test_model_with_a_solver_has_the_same_accuracy_on_shuffled_images(pipeline_run):
    metrics = pipeline_run.metrics["immune"]
    assert metrics["acc"] == metrics["acc_p112"]


def test_pipeline_changes_neither_metrics_nor_status_of_the_root_pipeline(pipeline_run):
    assert pipeline_run.root_status_after == pipeline_run.root_status_before


def test_pipeline_logs_one_run_per_trained_classifier(pipeline_run):
    assert sorted(run.info.run_name for run in pipeline_run.runs) == ["scratch", "transfer"]


def test_head_is_retrained_from_the_cached_features(pipeline_run):
    assert parse_executed_stages(pipeline_run.rerun_output) == ["plan", "fetch", "train_head"]


@pytest.fixture
def image_directory(tmp_path):
    return write_images(tmp_path / "photos", "train/a/1.png", "train/b/1.png", "test/a/1.png")


@pytest.fixture
def archive_file(image_directory, tmp_path, empty_download_cache):
    """A zip of `image_directory`, with an extra member whose path leaves the archive."""
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for file in image_directory.rglob("*.png"):
            archive.write(file, file.relative_to(image_directory))
        archive.writestr("../../escaped.txt", "")
    return tmp_path / "photos.zip"


def test_zip_member_cannot_leave_the_extraction_directory(archive_file, tmp_path):
    source = locate_photographs(archive_file)
    assert [str(file.parent) for file in tmp_path.rglob("escaped.txt")] == [source["folder"]]


def test_zip_has_the_same_content_digest_as_its_directory(archive_file, image_directory):
    (image_directory / "escaped.txt").touch()
    assert locate_photographs(archive_file)["content"] == locate_photographs(image_directory)["content"]


def test_notebook_runs_and_draws_its_figures(tmp_path):
    notebook = nbformat.read(ROOT / "docs/vit.ipynb", as_version=4)
    parameters_cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters_cell.source += "\nSMALL = True"
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
