"""`shuffletruffle.train`."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import shuffletruffle
from shuffletruffle.errors import UserError
from tests.support import create_noise_images, write_two_class_dataset

pytestmark = pytest.mark.usefixtures("outside_project")
OPTIONS = {"profile": "demo", "size": 16, "epochs": 4, "batch_size": 8, "network": {"channels": [4], "width": 8}}


def create_two_class_arrays(count=40, seed=0):
    """Return dark images of class 0 and light images of class 1, and their labels."""
    labels = np.arange(count) % 2
    return create_noise_images(count, seed, size=16).data // 8 + np.uint8(200 * labels)[:, None, None, None], labels


def compute_test_accuracy(model):
    images, labels = create_two_class_arrays(seed=1)
    return (model(torch.from_numpy(images).permute(0, 3, 1, 2)).argmax(1).numpy() == labels).mean()


def has_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.fixture(scope="module")
def model():
    return shuffletruffle.train("n_cnn", create_two_class_arrays(), **OPTIONS)


def test_model_classifies_unseen_images(model):
    assert compute_test_accuracy(model) == 1


def test_history_has_one_entry_per_epoch(model):
    assert [epoch["epoch"] for epoch in model.history] == [1, 2, 3, 4]


def test_saved_model_has_the_same_logits(model, tmp_path):
    shuffletruffle.save(model, tmp_path / "model")
    images = torch.from_numpy(create_noise_images(4, size=16).data).permute(0, 3, 1, 2)
    assert torch.equal(shuffletruffle.load(tmp_path / "model")(images), model(images))


def test_patch_size_scales_with_size(model):
    images = torch.from_numpy(create_noise_images(4, size=16).data).permute(0, 3, 1, 2)
    assert torch.equal(model(shuffletruffle.shuffle(images, 4)), model(images))
    assert not torch.equal(model(shuffletruffle.shuffle(images, 2)), model(images))


def test_float_tensors_train_the_same_weights_as_uint8_arrays(model):
    images, labels = create_two_class_arrays()
    dataset = TensorDataset(torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels))
    assert has_equal_weights(shuffletruffle.train("n_cnn", dataset, **OPTIONS), model)


@pytest.mark.parametrize("setting", [{"seed": 1}, {"learning_rate": 0.02}, {"l2_regularization": 0.5}])
def test_setting_changes_the_weights(model, setting):
    assert not has_equal_weights(shuffletruffle.train("n_cnn", create_two_class_arrays(), **OPTIONS, **setting), model)


def test_shuffled_data_loader_keeps_each_label_with_its_image():
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, create_two_class_arrays())), batch_size=7, shuffle=True)
    assert compute_test_accuracy(shuffletruffle.train("n_cnn", loader, **OPTIONS)) == 1


@pytest.mark.parametrize("held_out_split", ["test", "val"])
def test_split_that_audit_scores_is_not_trained_on(tmp_path, held_out_split):
    write_two_class_dataset(tmp_path / "images/train", count=20)
    write_two_class_dataset(tmp_path / "images" / held_out_split, count=3, start=20)
    model = shuffletruffle.train("n_cnn", tmp_path / "images", **OPTIONS)
    assert model.classes == ["dark", "light"]
    assert len(model.training_image_hashes) == 40
    table = shuffletruffle.audit(model, tmp_path / "images", ["g4"])
    assert table["accuracy"].tolist() == [100, 100]


def test_model_with_a_solver_trains_both_components():
    options = OPTIONS | {
        "epochs": 1,
        "solver": {"width": 8, "epochs": 1, "batch_size": 8, "lr": 0.01, "weight_decay": 0},
    }
    first, second = (
        shuffletruffle.train("d_cnn", create_two_class_arrays(), **options | {"solver": options["solver"] | {"lr": lr}})
        for lr in (0.01, 0.02)
    )
    assert not has_equal_weights(first.solver, second.solver)
    assert has_equal_weights(first.network, second.network)


def test_global_state_and_working_directory_are_unchanged(tmp_path):
    torch.set_float32_matmul_precision("medium")
    random_state = torch.get_rng_state()
    try:
        with torch.no_grad():
            shuffletruffle.train("n_cnn", create_two_class_arrays(), **OPTIONS)
            assert not torch.is_grad_enabled()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "n_cnnn"}, "did you mean 'n_cnn'"),
        ({"profile": "ful"}, "did you mean 'full'"),
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"lr": 0.1, "learning_rate": 0.2}, "`lr` is set twice"),
        ({"size": 18}, "`size` must be a positive multiple of 4"),
        ({"validation_share": 1}, "`validation_share` must be between 0 and 1"),
        ({"data": create_two_class_arrays()[0]}, "no labelled training images"),
        ({"data": (create_two_class_arrays()[0] / 50 - 2, np.arange(40) % 2)}, "normalized, or on an unknown scale"),
        ({"data": (create_two_class_arrays()[0], np.zeros(40))}, "two or more classes"),
    ],
)
def test_invalid_argument_is_rejected(changes, message):
    with pytest.raises(UserError, match=message):
        shuffletruffle.train(**{"model": "n_cnn", "data": create_two_class_arrays()} | OPTIONS | changes)
