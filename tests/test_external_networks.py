"""Networks from timm and from the user's own files."""

import json
import re

import pytest
import torch
from ruamel.yaml import YAML

import shuffletruffle
from shuffletruffle.errors import UserError
from shuffletruffle.models.kinds.custom import Custom
from shuffletruffle.models.kinds.timm import Timm
from shuffletruffle.models.storage import save_model
from shuffletruffle.params.recipe import Augmentation
from shuffletruffle.training.classifier import create_classifier_trainer
from tests.support import (
    INPUTS,
    ROOT,
    TINY_PARAMS,
    Project,
    append_text,
    create_noise_images,
    get_training_config,
    parse_trained_models,
    replace_text,
)

IMAGES = create_noise_images(2).data
NETWORK_SOURCE = """
import pathlib

from blocks import convolution
from torch import nn

pathlib.Path("ran").touch()


class EdgeCaseNetwork(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = convolution(3, 4)
        self.frozen = convolution(4, 4)
        self.unused = convolution(4, 4)
        self.trainable = convolution(4, 4)
        self.last = nn.LazyLinear(width)
        self.tied = self.trainable
        self.frozen.requires_grad_(False)

    def forward(self, images):
        feature_maps = self.trainable(self.frozen(self.first(images)))
        return self.last(feature_maps.view(len(feature_maps), -1))
"""


@pytest.fixture
def custom_network(tmp_path, monkeypatch):
    """It has frozen, unused, tied and lazy weights, a `view` that fails on channels-last, and a second source file."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(NETWORK_SOURCE)
    (tmp_path / "blocks.py").write_text("import torch\nconvolution = lambda a, b: torch.nn.Conv2d(a, b, 3, padding=1)")
    return Custom(kind="custom", target="mine.py:EdgeCaseNetwork", args={"width": 5})


@pytest.fixture
def model_directory(custom_network, tmp_path):
    """A saved custom model. Running its code creates the file `ran` in the working directory."""
    save_model(get_training_config("plain_cnn", network=custom_network).build(INPUTS), tmp_path / "model")
    (tmp_path / "ran").unlink()
    return tmp_path / "model"


@pytest.fixture
def inside_project(tmp_path):
    (tmp_path / "src/shuffletruffle").mkdir(parents=True)
    (tmp_path / "dvc.yaml").touch()


def train_model(config):
    """Return the trained model, and the names of the tensors that training changed."""
    model = config.build(INPUTS)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    create_classifier_trainer(config, model, create_noise_images(16), create_noise_images(4, seed=1), "model").fit()
    return model.eval(), {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "muon"])
@pytest.mark.parametrize("variant", ["plain", "n"])
def test_custom_network_trains_and_reloads_with_any_optimizer(custom_network, optimizer, variant, tmp_path):
    model, changed_names = train_model(
        get_training_config("tuned_plain_cnn", network=custom_network, epochs=2, optimizer=optimizer, variant=variant)
    )
    assert {name.split(".")[-2] for name in changed_names} == {"first", "trainable", "tied", "last", "head"}
    save_model(model, tmp_path / "model")
    assert torch.equal(shuffletruffle.load(tmp_path / "model", trust=True)(IMAGES), model(IMAGES))


def test_saved_model_has_the_source_that_it_was_built_from(custom_network, tmp_path):
    model = get_training_config("plain_cnn", network=custom_network).build(INPUTS).eval()
    replace_text(tmp_path / "mine.py", "self.last(", "-self.last(")
    save_model(model, tmp_path / "model")
    assert torch.equal(shuffletruffle.load(tmp_path / "model", trust=True)(IMAGES), model(IMAGES))


@pytest.mark.usefixtures("inside_project")
def test_stored_code_that_matches_the_project_is_trusted(model_directory):
    assert shuffletruffle.load(model_directory)(IMAGES).shape == (2, 10)


def test_stored_code_is_untrusted_outside_a_project(model_directory, tmp_path):
    with pytest.raises(UserError, match="`--trust`"):
        shuffletruffle.load(model_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("inside_project")
def test_modified_stored_code_is_untrusted(model_directory, tmp_path):
    replace_text(model_directory / "code/blocks.py", "import torch", "import torch, os")
    with pytest.raises(UserError, match="`--trust`"):
        shuffletruffle.load(model_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("inside_project")
def test_target_outside_the_model_directory_does_not_run(model_directory, tmp_path):
    (tmp_path / "outside.py").write_text(NETWORK_SOURCE)
    replace_text(model_directory / "model.json", "mine.py", str(tmp_path / "outside.py"))
    with pytest.raises(UserError, match=r"code/outside\.py does not exist"):
        shuffletruffle.load(model_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("inside_project")
def test_stored_code_with_a_symlink_is_untrusted(model_directory, tmp_path):
    other_code = (model_directory / "code").rename(tmp_path / "other_code")
    replace_text(other_code / "blocks.py", "import torch", "import torch, os")
    (model_directory / "code").mkdir()
    (model_directory / "code/link").symlink_to(other_code)
    replace_text(model_directory / "model.json", "mine.py", "link/mine.py")
    with pytest.raises(UserError, match="`--trust`"):
        shuffletruffle.load(model_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "mine.py, line 3: ZeroDivisionError"),
        ("return 3", "must return a torch module"),
        ("return nn.Conv2d(3, 4, 1)", r"\[2, features\], not \[2, 4, 32, 32\]"),
        ("return nn.Linear(5, 5)", "fails on images of 32 pixels"),
    ],
)
def test_invalid_custom_network_is_rejected_with_the_reason(custom_network, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"from torch import nn\ndef EdgeCaseNetwork(width):\n    {body}")
    with pytest.raises((UserError, ValueError), match=message):
        custom_network.build(32)


@pytest.mark.parametrize(("name", "size"), [("test_resnet", None), ("test_vit", None), ("test_resnet", 48)])
def test_timm_network_trains_and_reloads_offline(name, size, tmp_path, monkeypatch):
    model, changed_names = train_model(
        get_training_config("tuned_plain_cnn", network=Timm(kind="timm", name=name, size=size), epochs=2)
    )
    assert any(name.startswith("network.") for name in changed_names)
    save_model(model, tmp_path)
    replace_text(tmp_path / "model.json", '"pretrained": false', '"pretrained": true')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    for function in ("getaddrinfo", "socket.connect"):
        monkeypatch.setattr(f"socket.{function}", lambda *_, **__: pytest.fail("loading opened a network connection"))
    assert torch.equal(shuffletruffle.load(tmp_path)(IMAGES), model(IMAGES))


@pytest.mark.parametrize(("flip", "is_cached"), [(False, True), (True, False)])
def test_frozen_network_keeps_its_weights_and_is_cached_without_augmentation(flip, is_cached):
    def count_conv_calls(epochs):
        network = Timm(kind="timm", name="test_resnet", frozen=True)
        config = get_training_config("plain_cnn", network=network, epochs=epochs, augment=Augmentation(flip=flip))
        calls = []
        with torch.nn.modules.module.register_module_forward_hook(lambda layer, *_: calls.append(type(layer))):
            _, changed_names = train_model(config)
        assert changed_names == {"head.weight", "head.bias"}
        return calls.count(torch.nn.Conv2d)

    assert (count_conv_calls(epochs=2) == count_conv_calls(epochs=4)) == is_cached


@pytest.mark.soak
def test_custom_network_from_the_docs_runs_in_the_demo_and_exports_after_an_edit(tmp_path):
    page = (ROOT / "docs/own-models.md").read_text()
    code, entry = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "yaml"))
    model_params = YAML(typ="safe").load(entry)["models"]["mine"]
    project = Project.clone(tmp_path / "project", {"models.mine": model_params, "lineups.mine": ["n_fc", "mine"]})
    project.set_params({key: value for key, value in TINY_PARAMS.items() if "n_fc" in key})
    (project / "networks/mine.py").write_text(code)
    command = "shuffletruffle demo --lineup mine"
    assert parse_trained_models(project.run(command)) == ["n_fc", "mine"]
    row = project.read_json("demo/metrics/demo/mine.json")
    assert row["acc_clean"] == row["acc_p8"] > 60
    assert (project / "demo/plots/demo/pca/mine/pca.png").exists()

    replace_text(project / "networks/mine.py", "ReLU", "GELU")
    stored_model = next(
        model for model in json.loads(project.run("shuffletruffle models --json")) if model["name"] == "mine"
    )
    assert "runs:/" in project.run(f"shuffletruffle export {stored_model['reference']}")


@pytest.mark.soak
def test_pipeline_retrains_for_an_unwatched_file_and_never_runs_untrusted_code(tmp_path):
    network = {"kind": "custom", "target": "networks/mine.py:build"}
    recipe = {"epochs": 1, "batch_size": 64, "lr": 0.01, "weight_decay": 0, "optimizer": "adamw"}
    changes = {"lineup": ["mine"], "models.mine": {"variant": "plain", "network": network} | recipe}
    project = Project.clone(tmp_path / "project", TINY_PARAMS | changes)
    source = (
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.AvgPool2d(int(open('pool.txt').read())), nn.Flatten())"
    )
    (project / "networks/mine.py").write_text(source)
    for size in ("4", "8"):
        (project / "pool.txt").write_text(size)
        assert "mine" in parse_trained_models(project.run("dvc repro train"))

    for code_directory in [*project.directory.glob("shelf/*/code"), project / "data/models/demo/mine/code"]:
        append_text(
            code_directory / "networks/mine.py", "\nopen('/'.join([__import__('os').environ['DVC_ROOT'], 'ran']), 'w')"
        )
    output = project.run("dvc commit -f train@mine && dvc repro evaluate", expect_failure=True)
    assert "dvc repro -sf train@mine" in output
    assert not (project / "ran").exists()
