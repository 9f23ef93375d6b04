"""`audit` from end to end: its command, audit.json, and its side effects on the caller's process."""

import json
import subprocess
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import shuffletruffle
from shuffletruffle.auditing import batches
from shuffletruffle.data.folder import read_folder
from shuffletruffle.data.images import hash_images
from shuffletruffle.errors import UserError
from shuffletruffle.models.model_store import RECORD_FILE
from shuffletruffle.models.storage import save_model
from tests.support import INPUTS, Project, create_noise_images, get_training_config

BRIGHTER_HALF = """
from torch import nn, stack


class BrighterHalf(nn.Module):
    classes, size, mean, std = ["top", "bottom", "neither"], 32, (0, 0, 0), (1, 1, 1)

    def forward(self, images):
        top, bottom = (half.mean((1, 2, 3)) for half in images.chunk(2, dim=2))
        return stack([top, bottom, 0 * top], 1)
"""


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """24 images, each labelled with its brighter half. The working directory also gets a model for them."""
    monkeypatch.chdir(tmp_path)
    for index, pixels in enumerate(create_noise_images(24, size=48).data // 4):
        name = ["top", "bottom"][index % 2]
        pixels[slice(24) if name == "top" else slice(24, None)] += 150
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((60 + index, 48)).save(tmp_path / f"images/{name}/{index}.jpg")
    (tmp_path / "mine.py").write_text(BRIGHTER_HALF)
    return tmp_path / "images"


@pytest.fixture
def invariant_model(tmp_path):
    save_model(get_training_config("n_cnn").build(INPUTS), tmp_path / "invariant")


def test_command_reports_unmatched_classes_without_a_traceback(image_directory, invariant_model, tmp_path):
    output = Project(tmp_path).run("shuffletruffle audit invariant --data images", expect_failure=True)
    assert "'top' is not a class of the model" in output


def test_command_runs_outside_a_project(image_directory, invariant_model, tmp_path):
    (tmp_path / "classes.csv").write_text("folder;class\r\ntop;0\r\nbottom;1\r\n", encoding="utf-8-sig")
    options = "--data images --classes classes.csv --tests g2,p8,grey"
    assert "report.html" in Project(tmp_path).run(f"shuffletruffle audit mine.py:BrighterHalf invariant {options}")
    assert not (tmp_path / "mlflow.db").exists()
    accuracy = pd.read_csv("audit/audit.csv").set_index(["model", "test"]).accuracy
    assert accuracy["mine.py:BrighterHalf", "clean"] == accuracy["mine.py:BrighterHalf", "grey"] == 100
    assert accuracy["mine.py:BrighterHalf", "p8"] < 80
    assert accuracy["invariant", "clean"] == accuracy["invariant", "p8"]
    assert pd.read_csv("audit/predictions.csv").image[0] == "bottom/1.jpg"


def test_decisions_are_recorded_in_audit_json_and_in_the_report(image_directory, tmp_path):
    (image_directory / "top/0.jpg").rename(image_directory / "<unlabelled>.jpg")
    table = shuffletruffle.audit("mine.py:BrighterHalf", image_directory, ["g2"], out="audit", resize=36)
    decisions = json.loads((tmp_path / "audit/audit.json").read_text())
    assert decisions == table.attrs["decisions"]
    model = decisions["models"]["mine.py:BrighterHalf"]
    data = decisions["data"]
    assert [model[key] for key in ("size", "resize", "interpolation", "std")] == [32, 36, "bilinear", [1, 1, 1]]
    assert [(entry["class"], entry["outputs"]) for entry in model["class_mapping"]] == [("bottom", [1]), ("top", [0])]
    assert (data["split"], data["images"], data["left_out"][0]["names"]) == ("all", 23, ["<unlabelled>.jpg"])
    page = (tmp_path / "audit/report.html").read_text()
    assert all(text in page for text in ("bilinear", "by name", "&lt;unlabelled&gt;.jpg"))


def test_audit_logs_to_mlflow_if_a_tracking_uri_is_set(image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    shuffletruffle.audit("mine.py:BrighterHalf", image_directory, ["g2"], out="audit")
    (run,) = Project(tmp_path).open_run_repository("audit").search_runs("")
    assert (run.info.status, run.data.metrics["acc_clean"]) == ("FINISHED", 100)


def test_audit_without_labels_counts_changed_predictions(image_directory):
    labelled = shuffletruffle.audit("mine.py:BrighterHalf", image_directory, ["p8"])
    for file in list(image_directory.glob("*/*")):
        file.rename(image_directory / file.name)
    for name in ("top", "bottom"):
        (image_directory / name).rmdir()
    unlabelled = shuffletruffle.audit("mine.py:BrighterHalf", image_directory, ["p8"], out="audit")
    assert unlabelled.accuracy.isna().all()
    assert list(unlabelled.changed) == pytest.approx(list(100 - labelled.accuracy))
    assert unlabelled.changed[1] > 0


@pytest.fixture
def timm_model():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=2).train()


def test_each_image_is_decoded_once_for_all_models_and_perturbations(image_directory, monkeypatch):
    load_spy = Mock(wraps=batches.load_image_and_key)
    monkeypatch.setattr(batches, "load_image_and_key", load_spy)
    table = shuffletruffle.audit(["mine.py:BrighterHalf"] * 2, image_directory, ["g2", "g4"])
    assert table.model.nunique() == 2
    assert len(load_spy.call_args_list) == 24


def test_audit_preserves_the_modules_training_mode_and_memory_format(image_directory, timm_model):
    shuffletruffle.audit(timm_model, image_directory, [])
    assert timm_model.training
    assert all(weight.is_contiguous() for weight in timm_model.parameters())


def test_timm_model_predictions_match_those_with_timms_transforms(image_directory, timm_model):
    shuffletruffle.audit(timm_model, image_directory, [], out="audit")
    rows = pd.read_csv("audit/predictions.csv")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    inputs = torch.stack([transform(Image.open(image_directory / name)) for name in rows.image])
    with torch.no_grad():
        expected = timm_model.eval()(inputs).softmax(1)
    assert np.allclose(rows.confidence, expected.amax(1), atol=1e-4)
    assert list(rows.predicted) == [["bottom", "top"][index] for index in expected.argmax(1)]


def test_load_imports_no_reporting_or_tracking_package():
    code = "import sys, shuffletruffle; shuffletruffle.load; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "shuffletruffle.api" in modules
    assert not modules & {"dvc", "matplotlib", "mlflow", "pandas"}


def test_module_is_saved_with_its_preprocessing(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    shuffletruffle.save(module, tmp_path, size=32, mean=[0.5] * 3, std=[0.25] * 3, classes=list("abcd"))
    for batch_size in (1, 5):
        images = torch.rand(batch_size, 3, 32, 32)
        assert torch.allclose(shuffletruffle.load(tmp_path)(images), module((images - 0.5) / 0.25), atol=1e-5)


def test_save_preserves_the_modules_memory_format(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    shuffletruffle.save(module, tmp_path, size=(8, 8), mean=0, std=1)
    assert module[0].weight.is_contiguous()


def test_audit_restores_global_settings_and_random_state(image_directory, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr("shuffletruffle.training.device.disable_malloc_trim", pytest.fail)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    random_state = torch.get_rng_state()
    try:
        shuffletruffle.audit("mine.py:BrighterHalf", image_directory, [])
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (Image.MAX_IMAGE_PIXELS, torch.backends.cudnn.allow_tf32) == (100, True)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_module_that_cannot_be_copied_is_audited_and_unchanged(image_directory):
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    expected = shuffletruffle.audit(module, image_directory, ["g2"], size=8, mean=0, std=1)
    module.lock = threading.Lock()
    pd.testing.assert_frame_equal(
        shuffletruffle.audit(module, image_directory, ["g2"], size=8, mean=0, std=1), expected
    )
    assert module.training
    assert module[0].num_batches_tracked == 0


def test_unknown_keyword_raises_type_error(image_directory):
    with pytest.raises(TypeError, match="transform"):
        shuffletruffle.audit("mine.py:BrighterHalf", image_directory, transform=None)


def test_models_that_resize_differently_get_the_same_permutation(tmp_path, outside_project):
    class BrightestCell(nn.Module):
        mean, std = 0, 1

        def __init__(self, size):
            super().__init__()
            self.size = size

        def forward(self, images):
            return 9 * nn.functional.adaptive_avg_pool2d(images.mean(1), 4).flatten(1)

    for index, pixels in enumerate(create_noise_images(8, size=160).data // 8):
        pixels[:40, :40] = 255
        Image.fromarray(pixels).save(tmp_path / f"{index}.{('jpg', 'png')[index % 2]}")
    shuffletruffle.audit([BrightestCell(8), BrightestCell(64)], tmp_path, ["g4"], out=tmp_path / "audit")
    rows = pd.read_csv(tmp_path / "audit/predictions.csv").query("test == 'g4'")
    small_model_predictions, large_model_predictions = rows.predicted.values.reshape(2, 8)
    assert list(small_model_predictions) == list(large_model_predictions)
    assert len(set(small_model_predictions)) > 2


def save_model_trained_on(directory, model_directory):
    """Save a model that records 18 of the 24 images in `directory` as its training images. Return it and the rest."""
    dataset = read_folder(directory, INPUTS.framing, test_share=0.25, seed=0)
    model = get_training_config("plain_fc").build(INPUTS.model_copy(update={"classes": dataset.classes}))
    model.training_image_hashes = hash_images(dataset.train.data)
    save_model(model, model_directory)
    return model.eval(), dataset.test


def test_training_images_are_excluded_and_counted(image_directory, tmp_path):
    model, held_out = save_model_trained_on(image_directory, tmp_path / "own")
    table = shuffletruffle.audit("own", image_directory, [])
    expected = 100 * (model(held_out.data).argmax(1).numpy() == held_out.labels).mean()
    assert (table.images[0], table.accuracy[0]) == (6, pytest.approx(expected))
    assert table.attrs["decisions"]["data"]["left_out"][0]["count"] == 18


def test_split_all_includes_training_images(image_directory, tmp_path):
    save_model_trained_on(image_directory, tmp_path / "own")
    assert shuffletruffle.audit("own", image_directory, [], split="all").images[0] == 24


def test_model_without_training_image_hashes_requires_an_explicit_split(image_directory, tmp_path):
    model = get_training_config("plain_fc").build(INPUTS.model_copy(update={"classes": ["bottom", "top"]}))
    save_model(model, tmp_path / "own")
    (tmp_path / "own" / RECORD_FILE).write_text(json.dumps({"parts": {}, "tags": {"data": "folder"}}))
    with pytest.raises(UserError, match="--split all"):
        shuffletruffle.audit("own", image_directory, [])
