"""`export --onnx`: the graph's preprocessing, its logits on ONNX's reference runtime, and the refusals."""

import json
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import shuffletruffle
from shuffletruffle.commands.cli import app
from shuffletruffle.data import patches, resizing
from shuffletruffle.errors import UserError
from shuffletruffle.models import onnx_preprocessing
from shuffletruffle.models.blueprint import Blueprint
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.onnx_export import export_onnx
from shuffletruffle.models.storage import save_model
from shuffletruffle.params.inputs import Framing
from tests.support import INPUTS, LINEUPS, Project, create_noise_images, get_training_config

pytestmark = pytest.mark.usefixtures("outside_project")

CUSTOM_NETWORKS = """
from torch import nn

class FixedBatch(nn.Module):
    def forward(self, images):
        return images.reshape(len(images), -1)

class Branching(nn.Module):
    def forward(self, images):
        return images.flatten(1) if images.sum() > 0 else -images.flatten(1)

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
"""
TINY_NETWORK = {"kind": "dense", "widths": [8], "dropouts": [0.1]}
OTHER_BLUEPRINTS = {
    "mirror": {"network": TINY_NETWORK, "patch_size": 8, "mirror": True},
    "timm": {"network": {"kind": "timm", "name": "test_resnet", "size": 48}},
    "custom": {"network": {"kind": "custom", "target": "mine.py:build"}, "patch_size": 16},
}


@pytest.fixture(autouse=True)
def custom_networks(tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM_NETWORKS)


def create_model(**settings):
    """Return a frozen classifier with the blueprint `settings`, whose weights are all perturbed randomly."""
    torch.manual_seed(0)
    model = Classifier(Blueprint(**{"inputs": INPUTS} | settings)).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model


def create_named_model(name):
    return create_model(**OTHER_BLUEPRINTS.get(name) or dict(get_training_config(name).build(INPUTS).blueprint))


def create_tied_images(patch_size):
    """Return three NHWC images: noise, one whose patches differ in at most one byte, and a uniform one."""
    images = create_noise_images(3).data
    images[1:] = 200
    images[1, ::patch_size, ::patch_size, 0] = images[0, ::patch_size, ::patch_size, 0] % 3
    return images


def shuffle_images(images, patch_size):
    return (
        patches.shuffle_patches(torch.from_numpy(images).permute(0, 3, 1, 2), patch_size, 1).permute(0, 2, 3, 1).numpy()
    )


def compute_onnx_logits(graph, images):
    return ReferenceEvaluator(graph).run(["logits"], {"images": images})[0]


@pytest.mark.parametrize("patch_size", [1, 2, 4, 8, 16, 32])
def test_patch_order_is_the_librarys(patch_size):
    pixels = torch.from_numpy(create_tied_images(patch_size)).permute(0, 3, 1, 2)
    expected = patches.sort_patches(pixels, patch_size).float()
    assert torch.equal(onnx_preprocessing.sort_patches(pixels.float(), patch_size), expected)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    "settings", [{"resize": 32}, {"resize": 37}, {"resize": 27}, {"squash": True}, {"library": "transformers"}]
)
# With these shapes, no sample of `nearest` is exactly between two pixels, where Pillow's choice depends on rounding.
@pytest.mark.parametrize("shape", [(32, 32), (97, 131), (23, 19), (161, 119)])
def test_resized_pixels_are_within_two_levels_of_the_librarys(interpolation, settings, shape):
    framing = Framing(**{"size": 32, "resize": 35, "interpolation": interpolation} | settings)
    image = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    expected = np.asarray(resizing.resize_and_crop(Image.fromarray(image), framing))
    actual = onnx_preprocessing.resize_and_crop(torch.from_numpy(image)[None], framing)[0].permute(1, 2, 0).numpy()
    assert np.abs(actual - expected).max() <= (0 if shape[0] == framing.resize else 2)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A small invariant model with duplicate class names, and the graph that the command writes for it."""
    directory = tmp_path_factory.mktemp("onnx")
    inputs = INPUTS.model_copy(update={"classes": ["crane", "café", "crane"]})
    model = create_model(inputs=inputs, network=TINY_NETWORK, patch_size=4)
    save_model(model, directory / "model")
    arguments = ["export", str(directory / "model"), "--onnx", str(directory / "model.onnx")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return model, onnx.load(directory / "model.onnx")


@pytest.mark.parametrize("batch_size", [1, 5])
def test_logits_match_the_models_at_any_batch_size(exported, batch_size):
    model, graph = exported
    images = create_noise_images(batch_size).data
    np.testing.assert_allclose(compute_onnx_logits(graph, images), model(images), atol=1e-5)


def test_graph_resizes_and_crops_its_input(exported):
    model, graph = exported
    image = create_noise_images(1, size=90).data[0, :50]
    expected = model(np.asarray(resizing.resize_and_crop(Image.fromarray(image), INPUTS.framing))[None])
    np.testing.assert_allclose(compute_onnx_logits(graph, image[None]), expected, atol=1e-3)


def test_invariance_is_bit_exact(exported):
    _, graph = exported
    images = create_tied_images(4)
    assert np.array_equal(compute_onnx_logits(graph, shuffle_images(images, 4)), compute_onnx_logits(graph, images))


def test_metadata_has_the_class_names_and_sizes(exported):
    _, graph = exported
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert metadata == {"classes": ["crane (0)", "café", "crane (2)"], "image_size": 32, "patch_size": 4}


def test_file_has_no_local_paths(exported):
    _, graph = exported
    assert b"classifier.py" not in graph.SerializeToString()


@pytest.mark.soak
@pytest.mark.parametrize("name", [*LINEUPS["study"], *OTHER_BLUEPRINTS])
def test_each_kind_keeps_its_logits_and_invariance(name, tmp_path):
    model = create_named_model(name)
    save_model(model, tmp_path / "model")
    export_onnx(shuffletruffle.load(tmp_path / "model", trust=True), tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    images = create_tied_images(model.patch_size or 8)
    logits = compute_onnx_logits(graph, images)
    np.testing.assert_allclose(logits, model(images), atol=1e-4, rtol=1e-4)
    shuffled_logits = compute_onnx_logits(graph, shuffle_images(images, model.patch_size or 8))
    assert np.array_equal(shuffled_logits, logits) == bool(model.patch_size)


@pytest.mark.soak
def test_saved_module_is_exported_without_mlflow(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    shuffletruffle.save(module, "model", size=32, mean=INPUTS.mean, std=INPUTS.std)
    (tmp_path / "mlflow.py").write_text("raise ImportError")  # It shadows the package.
    for _ in range(2):  # The second export replaces the first.
        assert Project(tmp_path).run("python -m shuffletruffle export model --onnx model.onnx") == "model.onnx\n"
    images = create_noise_images(3).data
    expected = shuffletruffle.load("model")(images)
    np.testing.assert_allclose(compute_onnx_logits(onnx.load("model.onnx"), images), expected, atol=1e-5)


def test_model_with_a_solver_is_refused(tmp_path):
    model = get_training_config("tuned_n_cnn").build(INPUTS).eval()
    with pytest.raises(UserError, match="has a jigsaw solver"):
        export_onnx(model, tmp_path / "model.onnx")


def test_file_with_another_suffix_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match=r"must end in \.onnx"):
        export_onnx(create_model(network=TINY_NETWORK), tmp_path / "mine.py")


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match=r"shuffletruffle\[onnx\]"):
        export_onnx(create_model(network=TINY_NETWORK), tmp_path / "model.onnx")


@pytest.mark.soak
@pytest.mark.parametrize("network", ["FixedBatch", "Branching"])
def test_untraceable_network_is_refused_and_leaves_no_file(network, tmp_path):
    path = tmp_path / "output/model.onnx"
    with pytest.raises(UserError, match="cannot convert the network to ONNX"):
        export_onnx(create_model(network={"kind": "custom", "target": f"mine.py:{network}"}), path)
    assert not list(path.parent.glob("*"))


def test_file_that_is_not_an_earlier_export_is_not_replaced(tmp_path):
    (tmp_path / "mine.onnx").write_text("mine")
    with pytest.raises(UserError, match="was not written by this command"):
        export_onnx(create_model(network=TINY_NETWORK), tmp_path / "mine.onnx")
    assert (tmp_path / "mine.onnx").read_text() == "mine"
