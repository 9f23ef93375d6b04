"""Every file that a custom network reads is in its cache key, and a saved model has its own copy."""

import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import shuffletruffle
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_text
from shuffletruffle.models.kinds import dense
from shuffletruffle.models.kinds.custom import Custom
from shuffletruffle.models.kinds.timm import Timm
from shuffletruffle.models.storage import load_model, save_model
from shuffletruffle.pipeline.network_inputs import trace_network_inputs
from shuffletruffle.tracking.model_format import list_network_requirements
from tests.support import INPUTS, append_text, create_noise_images, get_training_config, read_tree, replace_text

IMAGES = create_noise_images(2).data
NETWORK_SOURCE = """
import importlib, json, os, sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3072, 4)
        self.scale = float({at_build})

    def forward(self, images):
        return self.linear(images.flatten(1)) * self.scale * float({in_forward})
"""
# An expression that reads the scale, and the file that it reads. OUTSIDE is a sibling directory of the project.
READERS = {
    "relative": ("json.load(open('config/scale.json'))", "config/scale.json"),
    "beside_source": ("Path(__file__).with_name('scale.json').read_text()", "networks/scale.json"),
    "absolute": ("open('OUTSIDE/scale.json').read()", "../outside/scale.json"),
    "parent": ("Path('../outside/scale.json').read_text()", "../outside/scale.json"),
    "if_exists": ("open('scale.json').read() if os.path.exists('scale.json') else 1", "scale.json"),
    "loadtxt": ("np.loadtxt('config/scale.json')", "config/scale.json"),
    "torch": ("torch.load('weights/scale.pt')", "weights/scale.pt"),
    "safetensors": ("load_file('weights/scale.safetensors')['scale']", "weights/scale.safetensors"),
    "absolute_safetensors": ("load_file('OUTSIDE/scale.safetensors')['scale']", "../outside/scale.safetensors"),
    "src": ("__import__('my_scale').SCALE", "src/my_scale.py"),
    "src_package": ("importlib.import_module('my_tools.scale').SCALE", "src/my_tools/scale.py"),
    "sys_path": ("sys.path.insert(0, 'OUTSIDE') or __import__('outside_scale').SCALE", "../outside/outside_scale.py"),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("project/src/shuffletruffle", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "project/dvc.yaml").touch()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project/src")  # As in a stage.
    return tmp_path / "project"


def write_scale(path, scale):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pt":
        torch.save(torch.tensor(scale), path)
    elif path.suffix == ".safetensors":
        safetensors.torch.save_file({"scale": torch.tensor(scale)}, path)
    else:
        path.write_text(f"SCALE = {scale}" if path.suffix == ".py" else str(scale))


def write_network(project, at_build="1", in_forward="1"):
    source = NETWORK_SOURCE.format(at_build=at_build, in_forward=in_forward)
    write_text(project / "networks/mine.py", source.replace("OUTSIDE", str(project.parent / "outside")))
    return get_training_config("plain_cnn", network=Custom(kind="custom", target="networks/mine.py:Scaled"))


@pytest.mark.parametrize(("expression", "name"), READERS.values(), ids=READERS)
def test_file_that_a_network_reads_is_in_its_key(project, expression, name):
    write_scale(project / name, 2.0)
    config = write_network(project, expression)
    before = trace_network_inputs(config, 32)
    assert trace_network_inputs(config, 32) == before
    write_scale(project / name, -3.0)
    assert trace_network_inputs(config, 32).files != before.files


@pytest.mark.parametrize(
    ("read_time", "reader"),
    [
        *(("at_build", reader) for reader in READERS),
        *(("in_forward", name) for name in ("relative", "absolute", "src")),
    ],
)
def test_saved_model_ignores_changes_to_the_files_that_it_read(project, read_time, reader):
    expression, name = READERS[reader]
    write_scale(project / name, 2.0)
    model = write_network(project, **{read_time: expression}).build(INPUTS).eval()
    expected = model(IMAGES)
    save_model(model, project / "model")
    sys.modules.pop("my_scale", None)
    write_scale(project / name, -3.0)
    assert torch.equal(load_model(project / "model", trust=True)(IMAGES), expected)
    (project / name).unlink()
    shuffletruffle.save(load_model(project / "model", trust=True), project / "copy")
    shutil.rmtree(project / "model")
    assert torch.equal(shuffletruffle.load(project / "copy")(IMAGES), expected)


def test_saved_model_ignores_a_module_of_the_same_name_in_the_process(project, monkeypatch):
    write_scale(project / "src/my_scale.py", 2.0)
    model = write_network(project, READERS["src"][0]).build(INPUTS).eval()
    save_model(model, project / "model")
    monkeypatch.setitem(sys.modules, "my_scale", json)
    assert torch.equal(load_model(project / "model", trust=True)(IMAGES), model(IMAGES))
    assert sys.modules["my_scale"] is json


@pytest.mark.parametrize(
    ("edit", "changes_key"),
    [("# A comment.\n", False), ("print(torch.zeros(1).add_(1))\n", True), ('"""A string."""\n', True)],
)
def test_only_comments_are_ignored_in_a_users_file(project, edit, changes_key):
    config = write_network(project)
    before = trace_network_inputs(config, 32)
    append_text(project / "networks/mine.py", edit)
    assert (trace_network_inputs(config, 32) != before) == changes_key


def test_credentials_and_written_files_are_not_stored(project):
    write_text(project / ".env", "2")
    config = write_network(project, "open('log.txt', 'w').write('x') and open('.env').read()")
    save_model(config.build(INPUTS), project / "model")
    assert list(read_tree(project / "model/code")) == ["networks/mine.py"]


def test_pretrained_weights_in_a_download_cache_are_in_the_key(project):
    path = project.parent / ".cache/weights.safetensors"
    path.parent.mkdir()
    network = Timm(
        kind="timm", name="test_resnet", pretrained=True, args={"pretrained_cfg_overlay": {"file": str(path)}}
    )
    digests = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), path)
        digests.append(trace_network_inputs(get_training_config("plain_cnn", network=network), 32).pretrained_weights)
    assert digests[0] == digests[1] != digests[2]


def test_model_whose_library_code_changed_is_rejected(tmp_path, monkeypatch):
    save_model(get_training_config("plain_fc").build(INPUTS).train().apply(randomize_weights), tmp_path)
    load_model(tmp_path)
    monkeypatch.setattr(dense.nn, "GELU", torch.nn.Tanh)
    with pytest.raises(UserError, match=r"computes different logits.*'dense'"):
        load_model(tmp_path)


def randomize_weights(layer):
    if isinstance(layer, torch.nn.Linear):
        torch.nn.init.kaiming_normal_(layer.weight)


def test_stored_code_that_differs_only_in_comments_is_trusted(project):
    save_model(write_network(project).build(INPUTS), project / "model")
    append_text(project / "networks/mine.py", "# A comment.\n")
    load_model(project / "model")
    replace_text(project / "networks/mine.py", "3072, 4", "3072, 5")
    with pytest.raises(UserError, match="`--trust`"):
        load_model(project / "model")


def test_export_requires_what_the_stored_code_imports(project):
    config = write_network(project)
    append_text(project / "networks/mine.py", "import pandas\nfrom sklearn import svm\n")
    model = config.build(INPUTS)
    save_model(model, project / "model")
    assert list_network_requirements(config.model.network.kind, project / "model") == ["pandas", "scikit-learn"]


def test_timm_architecture_that_depends_on_pretrained_reloads_unchanged(tmp_path):
    weights = tmp_path / "weights.pt"
    torch.save(timm.create_model("fbnetc_100").state_dict(), weights)
    arguments = {"pretrained_cfg_overlay": {"file": str(weights)}}
    network = Timm(kind="timm", name="fbnetc_100", pretrained=True, args=arguments)
    model = get_training_config("plain_cnn", network=network).build(INPUTS)
    save_model(model, tmp_path / "model")
    weights.unlink()
    shuffletruffle.save(load_model(tmp_path / "model"), tmp_path / "copy")
    assert np.isclose(load_model(tmp_path / "copy").network.module.bn1.eps, 1e-3)


def test_deprecated_timm_name_builds_its_current_model():
    deprecated, current = (Timm(kind="timm", name=name).build(32)[0] for name in ("ssl_resnet18", "resnet18"))
    assert deprecated.state_dict().keys() == current.state_dict().keys()
    assert deprecated.width == current.width == 512
