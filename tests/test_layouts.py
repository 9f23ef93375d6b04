import os
import subprocess
import sys

import pytest

from shuffletruffle.data.directory_walk import hash_directory_state
from shuffletruffle.errors import UserError
from tests.directories import open_directory, read_labels, write_images

CLASSES = ["a", "b"]


def write_directories(root, names):
    """Write one image into each of the space-separated directories `names`."""
    return write_images(root, *(f"{name}/1.png" for name in names.split()))


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("seg_train/seg_train", "seg_valid/seg_valid", "seg_test/seg_test"),
        ("TRAIN SET", "dev-set", "holdout"),
        ("train2017", "val2017", "test2017"),
        ("carsTrain", "carsEval", "carsTest"),
        ("trainingset", "validationdata", "testimages"),
        ("01_train/images", "02_val/images", "03_test/images"),
        ("archive/data/train", "archive/data/val", "archive/data/test"),
        ("test_data/train", "test_data/val", "test_data/test"),
    ],
)
def test_common_split_directory_names_are_recognized(tmp_path, names):
    for count, split in enumerate(names, 1):
        write_images(tmp_path, *(f"{split}/{name}/{n}.png" for name in CLASSES for n in range(count)))
    assert read_labels(tmp_path) == {"train": CLASSES, "validation": sorted(CLASSES * 2), "test": sorted(CLASSES * 3)}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("invalid valid", {"train": ["invalid", "valid"]}),
        ("bus train", {"train": ["bus", "train"]}),
        ("bullet_train contest test_tube", {"train": ["bullet_train", "contest", "test_tube"]}),
        ("train/bus train/train test/train", {"train": ["bus", "train"], "test": ["train"]}),
        ("train/invalid train/valid", {"train": ["invalid", "valid"]}),
        ("train/a train/b test", {"train": CLASSES, "test": [None]}),
        ("train/a train/b test/test", {"train": CLASSES, "test": [None]}),
        ("train/a train/b test/unknown", {"train": CLASSES, "test": [None]}),
        ("train/a/images train/b/images test/a/x test/a/y", {"train": CLASSES, "test": ["a", "a"]}),
        ("seg_train/a seg_train/b seg_pred/seg_pred", {"train": CLASSES}),
        ("cars_train cars_test", {"train": [None], "test": [None]}),
        ("a b unlabelled", {"train": [*CLASSES, None]}),
        ("a/train a/test b/train b/test", {"train": CLASSES, "test": CLASSES}),
        ("images/a images/b", {"train": CLASSES}),
        ("images", {"train": [None]}),
    ],
)
def test_split_and_class_directories_are_distinguished(tmp_path, names, expected):
    assert read_labels(write_directories(tmp_path, names)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/steam train/diesel bus", "could be a class or a split"),
        ("cat dog test", "could be a class or a split"),
        ("train/a train/b val/a valid/a", "both val/ and valid/"),
        ("train/a train/b train/val/a train/val/b test/a", "named like a split"),
        ("set/train/a set/train/b samples", "a whole data set"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        open_directory(write_directories(tmp_path, names))


@pytest.fixture
def linked_root(tmp_path):
    """The class b is a symbolic link to `tmp_path`/external/b. Two more links form cycles."""
    root = write_directories(tmp_path / "root", "a")
    external = write_directories(tmp_path / "external", "b")
    (root / "b").symlink_to(external / "b")
    (external / "b/back").symlink_to(root)
    (root / "a/up").symlink_to(tmp_path)
    return root


def test_symlinks_are_followed_except_in_cycles(linked_root):
    assert read_labels(linked_root) == {"train": CLASSES}


def test_state_hash_covers_symlinked_directories(linked_root, tmp_path):
    original_hash = hash_directory_state(linked_root)
    write_images(tmp_path, "external/b/2.png")
    assert hash_directory_state(linked_root) != original_hash


def test_state_hash_ignores_hidden_files_and_the_root_path(tmp_path):
    root = write_directories(tmp_path / "root", "a")
    original_hash = hash_directory_state(root)
    (root / ".DS_Store").touch()
    assert hash_directory_state(root.rename(tmp_path / "moved")) == original_hash


def test_state_hash_changes_with_names_sizes_and_modification_times(tmp_path):
    root = write_directories(tmp_path, "a")
    file = root / "labels.csv"

    def set_size_only():
        file.write_text("content")
        os.utime(file, (1, 1))

    changes = [
        file.touch,
        lambda: os.utime(file, (1, 1)),
        set_size_only,
        (root / "b").mkdir,
        lambda: file.rename(root / "renamed"),
    ]
    hashes = [hash_directory_state(root)]
    for apply_change in changes:
        apply_change()
        hashes.append(hash_directory_state(root))
    hashes += [hash_directory_state(file), hash_directory_state(root / "renamed")]  # A missing path, and a file.
    assert len(set(hashes)) == len(hashes)


def test_directory_walk_imports_no_numeric_library():
    code = "import sys, shuffletruffle.data.directory_walk\n"
    code += "assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
