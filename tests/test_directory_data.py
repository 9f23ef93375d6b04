import json
import shutil

import numpy as np
import pytest

from shuffletruffle.auditing.selection import select_split
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.folder import read_folder
from shuffletruffle.data.sources.folder import UserFiles
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions, Folder
from shuffletruffle.params.inputs import Framing
from tests.directories import FRAMING, open_directory, read_dataset, write_images

EXCLUDED_FILES = ["extra/1.png", "train/unlabelled.png", "train/a/scan.dcm"]


def write_splits(root, *splits):
    """Write two images for each of the classes a and b into each of `splits`."""
    return write_images(root, *(f"{split}/{name}/{n}.png" for split in splits for name in "ab" for n in range(2)))


def test_hidden_and_system_files_are_ignored(tmp_path):
    root = write_images(tmp_path / "wrapper", "train/ant/1.png", "train/bee/nested/2.png", "test/bee/3.png")
    write_images(tmp_path, "__MACOSX/train/ant/1.png")
    for name in (".DS_Store", "train/.DS_Store", "train/ant/._1.png", "train/ant/Thumbs.db"):
        (root / name).write_bytes(b"\0")
    dataset = read_dataset(tmp_path)
    assert dataset.counts == {"train": {"ant": 1, "bee": 1}, "test": {"ant": 0, "bee": 1}}
    assert dataset.left_out == []


def test_test_labels_match_training_classes_in_any_unicode_form(tmp_path):
    dataset = read_dataset(write_images(tmp_path, "train/ant/1.png", "train/caf\u00e9/2.png", "test/cafe\u0301/3.png"))
    assert (dataset.classes, list(dataset.train.labels), list(dataset.test.labels)) == (["ant", "café"], [0, 1], [1])


def test_sampled_test_set_is_stratified_and_disjoint(tmp_path):
    write_images(tmp_path, *(f"a/{n}.png" for n in range(8)), *(f"b/{n}.png" for n in range(16)))
    dataset = read_dataset(tmp_path)
    assert np.bincount(dataset.test.labels).tolist() == [2, 4]
    assert len({image.tobytes() for image in [*dataset.train.data, *dataset.test.data]}) == 24


def test_sampled_test_set_depends_only_on_the_seed(tmp_path):
    write_images(tmp_path, *(f"{name}/{n}.png" for name in "ab" for n in range(12)))
    test_images = read_dataset(tmp_path).test.data
    assert np.array_equal(test_images, read_dataset(tmp_path).test.data)
    assert not np.array_equal(test_images, read_dataset(tmp_path, seed=1).test.data)


def test_size_limit_is_checked_before_any_image_is_decoded(tmp_path):
    write_splits(tmp_path, "train", "test")
    (tmp_path / "train/a/corrupt.jpg").write_bytes(b"not an image")
    with pytest.raises(UserError, match="the limit is 4 GiB"):
        read_folder(tmp_path, Framing(size=30_000, resize=30_000), 0.2, 0)


def test_class_that_is_only_in_the_test_split_is_named(tmp_path):
    write_images(write_splits(tmp_path, "train", "test"), "test/unseen/1.png")
    with pytest.raises(UserError, match="'unseen' is in the test split"):
        read_dataset(tmp_path)


def test_empty_class_directory_is_named(tmp_path):
    write_splits(tmp_path, "train", "test")
    (tmp_path / "train/empty_class").mkdir()
    with pytest.raises(UserError, match="empty_class has no images"):
        read_dataset(tmp_path)


def test_validation_split_becomes_the_test_set_without_a_test_split(tmp_path, capsys):
    dataset = read_dataset(write_splits(tmp_path, "train", "val"))
    assert (len(dataset.train), dataset.validation, len(dataset.test)) == (4, None, 4)
    assert "the validation split is the test set" in capsys.readouterr().out


@pytest.fixture
def irregular_root(tmp_path):
    """Three splits, with the files `EXCLUDED_FILES` and two test images that duplicate others."""
    root = write_splits(tmp_path / "private", "train", "valid", "test")
    write_images(root, "extra/1.png", "train/unlabelled.png")
    (root / "train/a/scan.dcm").touch()
    shutil.copy(root / "train/a/0.png", root / "test/a/copy.png")
    shutil.copy(root / "valid/b/0.png", root / "test/a/other.png")
    return root


def test_printed_summary_has_counts_duplicates_and_exclusions(irregular_root, capsys):
    read_dataset(irregular_root)
    output = capsys.readouterr().out
    assert ["a", "2", "2", "4"] in [line.split() for line in output.splitlines()]
    assert "validation image: 2." in output
    assert all(name in output for name in EXCLUDED_FILES)


def test_saved_summary_has_counts_duplicates_and_only_relative_paths(irregular_root, tmp_path):
    read_dataset(irregular_root).save(tmp_path / "output")
    text = (tmp_path / "output/summary.json").read_text()
    assert all(name in text for name in EXCLUDED_FILES)
    assert "private" not in text
    summary = json.loads(text)
    assert (summary["duplicates"], summary["counts"]["test"]) == (2, {"a": 4, "b": 2})


def test_dataset_round_trips_through_save_and_load(irregular_root, tmp_path):
    dataset = read_dataset(irregular_root)
    dataset.save(tmp_path / "output")
    loaded = Dataset.load(tmp_path / "output")
    assert (loaded.is_user_data, loaded.framing, loaded.classes) == (True, FRAMING, ["a", "b"])
    assert np.array_equal(loaded.validation.data, dataset.validation.data)


def test_long_class_table_shows_only_the_largest_and_smallest_classes(tmp_path, capsys):
    class_sizes = dict.fromkeys(range(40), 2) | {20: 1, 21: 3}
    write_images(tmp_path, *(f"train/c{label:02}/{n}.png" for label, size in class_sizes.items() for n in range(size)))
    read_dataset(write_images(tmp_path, "test/c00/0.png"))
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 25
    assert all(text in output for text in ("c20", "c21", "(24 more)", "all 40 classes"))


def test_one_error_lists_the_unreadable_files_of_all_splits(tmp_path):
    write_splits(tmp_path, "train", "val", "test")
    (tmp_path / "train/a/0.png").write_bytes((tmp_path / "train/a/0.png").read_bytes()[:-300])
    (tmp_path / "train/a/corrupt.jpg").write_bytes(b"not an image")
    (tmp_path / "val/a/empty.jpg").touch()
    (tmp_path / "test/b/dangling.jpg").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"(?s)cannot read 4 .*0\.png.*corrupt\.jpg.*empty\.jpg.*dangling\.jpg"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png"], "two or more classes"),
        (["train_images/1.png", "test_images/1.png"], "two or more classes"),
        (["test/a/1.png", "test/b/1.png"], "no training split"),
        (["a/1.png", "a/2.png", "b/1.png"], "'b' has one image"),
    ],
)
def test_data_that_can_be_listed_but_not_trained_on_is_rejected(tmp_path, names, message):
    assert open_directory(write_images(tmp_path, *names)).splits
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)


def test_class_order_sorts_numbered_directories(tmp_path):
    write_images(tmp_path, *(f"{name}/{n}.png" for name in (1, 2, 10) for n in range(2)))
    assert read_dataset(tmp_path).classes == ["1", "10", "2"]
    assert read_folder(tmp_path, FRAMING, 0.5, 0, DataOptions(class_order="numeric")).classes == ["1", "2", "10"]


def test_pipeline_accepts_only_a_label_table_that_dvc_tracks(tmp_path):
    write_images(tmp_path / "images", *(f"{n}.png" for n in range(4)))
    (tmp_path / "labels.csv").write_text("file,a,b\n0.png,x,p\n1.png,x,q\n2.png,y,p\n3.png,y,q\n")
    source = UserFiles(source="folder", image_size=16)
    settings = Folder(path="images", test_share=0.5, seed=0, labels="labels.csv", label_column="b")
    with pytest.raises(UserError, match="so that DVC sees its edits"):
        source.load(settings, tmp_path)
    (tmp_path / "labels.csv").rename(tmp_path / "images/labels.csv")
    assert source.load(settings, tmp_path).classes == ["p", "q"]


@pytest.mark.parametrize(
    ("names", "expected_names", "labels"),
    [
        (["1.png", "2.png"], ["1.png", "2.png"], [None, None]),
        (["cat/1.png"], ["cat/1.png"], ["cat"]),
        (["test/1.png"], ["test/1.png"], [None]),
        (["train/a/1.png", "val/a/2.png"], ["val/a/2.png"], ["a"]),
        (["train/a/1.png", "val/a/2.png", "test/a/3.png"], ["test/a/3.png"], ["a"]),
        (["val/a/2.png", "test/3.png"], ["val/a/2.png"], ["a"]),
    ],
)
def test_audit_selects_the_held_out_split(tmp_path, names, expected_names, labels):
    _, split = select_split(open_directory(write_images(tmp_path, *names)), None, with_labels=True)
    assert ([sample.name for sample in split.read_samples()], split.labels) == (expected_names, labels)
