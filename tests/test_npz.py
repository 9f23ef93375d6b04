import numpy as np
import pytest

from shuffletruffle.data.readers import npz
from shuffletruffle.data.sources.npz import Npz
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import Folder
from tests.support import create_noise_images

PIXELS = create_noise_images(8, size=16).data
GRAY_PIXELS = PIXELS[..., 0]
LABELS = np.array([2, 10] * 4)


def load_npz(directory, size=16, path="set.npz", **arrays):
    """Load `path` as the pipeline does, after saving any `arrays` to set.npz."""
    if arrays:
        np.savez_compressed(directory / "set.npz", **arrays)
    return Npz(source="npz", image_size=size).load(Folder(path=path, test_share=0.25, seed=0), directory)


def test_medmnist_keys_give_three_splits(tmp_path):
    split_rows = {"train": slice(4), "val": slice(4, 6), "test": slice(6, 8)}
    images = {f"{split}_images": GRAY_PIXELS[rows] for split, rows in split_rows.items()}
    labels = {f"{split}_labels": LABELS[rows, None].astype(np.uint8) for split, rows in split_rows.items()}
    dataset = load_npz(tmp_path, **images, **labels)
    assert (dataset.classes, dataset.is_user_data, dataset.test.labels.tolist()) == (["2", "10"], True, [0, 1])
    assert np.array_equal(dataset.validation.data[..., 2], GRAY_PIXELS[4:6])


def test_only_npz_file_in_a_directory_is_loaded_at_the_image_size(tmp_path):
    dataset = load_npz(tmp_path, size=32, path=".", images=GRAY_PIXELS, labels=LABELS)
    assert dataset.train.data.shape == (6, 32, 32, 3)


@pytest.mark.parametrize("keys", [("images", "labels"), ("data", "labels"), ("X", "y"), ("arr_0", "arr_1")])
def test_unsplit_arrays_get_a_sampled_test_set(tmp_path, keys):
    dataset = load_npz(tmp_path, ids=LABELS, **dict(zip(keys, (PIXELS, LABELS), strict=True)))
    assert dataset.counts == {"train": {"2": 3, "10": 3}, "test": {"2": 1, "10": 1}}
    assert "(ids)" in dataset.left_out[0]
    for image, label in zip(dataset.train.data, dataset.train.labels, strict=True):
        assert any(np.array_equal(image, original) for original in PIXELS[label::2])


@pytest.mark.parametrize(
    "images",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        PIXELS.astype("i8"),
        PIXELS.astype("u2") * 257,
    ],
)
def test_pixels_are_independent_of_memory_layout_and_dtype(tmp_path, images):
    dataset = load_npz(tmp_path, x_train=images[:6], y_train=LABELS[:6], x_test=images[6:], y_test=LABELS[6:])
    assert np.array_equal(dataset.test.data, PIXELS[6:])
    assert (dataset.framing.levels is None) == (images.dtype == np.uint8)


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"labels": np.array(["ant", "bee"] * 4)}, ["ant", "bee"]),
        ({"labels": np.array([b"ant", b"bee"] * 4)}, ["ant", "bee"]),
        ({"labels": np.eye(2)[[0, 1] * 4]}, ["0", "1"]),
        ({"labels": [0.0, 2.0] * 4, "class_names": ["zebra", "yak", "ant"]}, ["zebra", "ant"]),
    ],
)
def test_text_one_hot_and_float_labels_give_class_names(tmp_path, arrays, classes):
    assert load_npz(tmp_path, images=GRAY_PIXELS[:, None], **arrays).classes == classes


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS, "labels": np.ones((8, 14))}, "multi-label"),
        ({"images": np.zeros((8, 16, 16, 16)), "labels": LABELS}, "3-D volumes"),
        ({"images": np.zeros((8, 784)), "labels": LABELS}, "Reshape"),
        ({"images": PIXELS[:7], "labels": LABELS}, "7 images for 8 labels"),
        ({"images": PIXELS, "labels": LABELS / 4}, "whole numbers"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "Python objects"),
        ({"pixels": PIXELS}, "holds pixels, but needs"),
    ],
)
def test_unsupported_arrays_are_rejected(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load_npz(tmp_path, **arrays)


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"must name an \.npz file"):
        load_npz(tmp_path)


def test_corrupt_file_is_rejected(tmp_path):
    (tmp_path / "set.npz").write_text("text")
    with pytest.raises(UserError, match=r"not a valid \.npz file"):
        load_npz(tmp_path)


def test_data_set_above_the_size_limit_is_rejected(tmp_path):
    with pytest.raises(UserError, match="the limit is 4 GiB"):
        load_npz(tmp_path, size=30_000, images=PIXELS, labels=LABELS)


def test_single_read_above_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 100)
    with pytest.raises(UserError, match="at once, which is the limit"):
        load_npz(tmp_path, images=PIXELS, labels=LABELS)
