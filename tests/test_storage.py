"""Saving and loading models."""

import json
import resource
from pathlib import Path

import pytest
import torch

import shuffletruffle
from shuffletruffle.data.patches import as_tensors
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_text
from shuffletruffle.models.storage import save_model
from tests.support import ALL_MODELS, INPUTS, create_noise_images, get_training_config

IMAGES, _ = as_tensors(create_noise_images(3))


@pytest.mark.parametrize("name", ALL_MODELS)
def test_loaded_model_gives_the_logits_of_the_saved_one(name, tmp_path):
    model = get_training_config(name).build(INPUTS)
    model(IMAGES)  # Updates the BatchNorm statistics.
    save_model(model, tmp_path)
    loaded = shuffletruffle.load(str(tmp_path))
    assert not loaded.training
    assert torch.allclose(loaded(IMAGES), model.eval()(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    "directory", sorted(Path(__file__).parent.glob("formats/*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_model_in_a_released_format_gives_its_recorded_logits(directory):
    expected = torch.tensor(json.loads((directory / "logits.json").read_text()))
    images = (torch.arange(2 * 3 * 8 * 8) * 37 % 251).to(torch.uint8).view(2, 3, 8, 8)
    assert torch.allclose(shuffletruffle.load(directory, trust=True)(images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "weights.safetensors is corrupt"),
        ("model.json", lambda data: data[:50], "model.json is corrupt"),
        ("model.json", lambda data: data.replace(b'"width": 128', b'"width": 64'), "do not fit the network .* at head"),
        ("model.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 99'), "has format 99"),
        ("model.json", lambda data: data.replace(b'"kind": "conv"', b'"kind": "lstm"'), "unknown kind 'lstm'"),
    ],
)
def test_corrupt_model_is_rejected_with_the_reason(tmp_path, file, corrupt, message):
    save_model(get_training_config("n_cnn").build(INPUTS), tmp_path)
    (tmp_path / file).write_bytes(corrupt((tmp_path / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        shuffletruffle.load(tmp_path)


@pytest.fixture
def model_with_new_head(tmp_path):
    """A model loaded from `original`, whose 10-class head is replaced by a 2-class one."""
    save_model(get_training_config("n_cnn").build(INPUTS), tmp_path / "original")
    model = shuffletruffle.load(tmp_path / "original")
    model.head = torch.nn.Linear(model.head.in_features, 2)
    return model


def test_model_is_saved_with_its_new_head_and_classes(model_with_new_head, tmp_path):
    model_with_new_head.classes = ["cat", "dog"]
    shuffletruffle.save(model_with_new_head, tmp_path / "fine_tuned")
    loaded = shuffletruffle.load(tmp_path / "fine_tuned")
    assert loaded.classes == ["cat", "dog"]
    assert torch.equal(loaded(IMAGES), model_with_new_head(IMAGES))


def test_new_head_without_new_classes_does_not_replace_the_saved_model(model_with_new_head, tmp_path):
    with pytest.raises(UserError, match="set `classes` too"):
        shuffletruffle.save(model_with_new_head, tmp_path / "original")
    assert len(shuffletruffle.load(tmp_path / "original").classes) == 10


def test_save_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="contains other files"):
        shuffletruffle.save(get_training_config("n_cnn").build(INPUTS), tmp_path)


def test_write_that_exceeds_the_file_size_limit_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "file", "old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write .*file"):
            write_text(tmp_path / "file", "new" * 10_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"file": "old"}
