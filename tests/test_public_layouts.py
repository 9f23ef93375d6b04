"""Small imitations of public data sets in their distributed layouts, with 12 training and 6 held-out images."""

import pytest

import shuffletruffle
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_text
from tests.directories import read_dataset
from tests.oracle import Oracle, write_image

WORDNET_IDS = ["n01440764", "n01443537", "n01484850"]
CLASS_NAMES = ["tench", "goldfish", "great white shark"]
TRAIN = [(serial, serial % 3) for serial in range(12)]
HELD_OUT = [(serial, serial % 3) for serial in range(12, 18)]


def write_lines(path, lines):
    write_text(path, "".join(f"{line}\n" for line in lines))


def write_kaggle_imagenet(root):
    images = root / "ILSVRC/Data/CLS-LOC"
    for serial, label in TRAIN:
        write_image(images / f"train/{WORDNET_IDS[label]}/{WORDNET_IDS[label]}_{serial}.JPEG", label, serial)
    for serial, label in HELD_OUT:
        write_image(images / f"val/ILSVRC2012_val_{serial:08}.JPEG", label, serial)
        write_image(images / f"test/ILSVRC2012_test_{serial:08}.JPEG", 9, serial)
    rows = [f"ILSVRC2012_val_{serial:08},{WORDNET_IDS[label]} {serial} 2 30 40 " for serial, label in HELD_OUT]
    write_lines(root / "LOC_val_solution.csv", ["ImageId,PredictionString", *rows])
    for split in ("val", "test"):
        rows = [f"ILSVRC2012_{split}_{serial:08} {serial}" for serial, _ in HELD_OUT]
        write_lines(root / f"ILSVRC/ImageSets/CLS-LOC/{split}.txt", rows)


def write_tiny_imagenet(root):
    for serial, label in TRAIN:
        write_image(root / f"train/{WORDNET_IDS[label]}/images/{WORDNET_IDS[label]}_{serial}.JPEG", label, serial)
    for serial, label in HELD_OUT:
        write_image(root / f"val/images/val_{serial}.JPEG", label, serial)
        write_image(root / f"test/images/test_{serial}.JPEG", 9, serial)
    rows = [f"val_{serial}.JPEG\t{WORDNET_IDS[label]}\t{serial}\t0\t44\t63" for serial, label in HELD_OUT]
    write_lines(root / "val/val_annotations.txt", rows)


def write_imagenette(root):
    rows = ["path,noisy_labels_0,noisy_labels_50,is_valid"]
    for split, samples in {"train": TRAIN, "val": HELD_OUT}.items():
        for serial, label in samples:
            name = f"{split}/{WORDNET_IDS[label]}/{serial}x.JPEG"
            write_image(root / name, label, serial)
            rows.append(f"{name},{WORDNET_IDS[label]},{WORDNET_IDS[serial % 2]},{split == 'val'}")
    write_image(root / "val/unsorted/extra.JPEG", 9)
    write_lines(root / "noisy_imagenette.csv", rows)


def write_food101(root):
    for split, samples in {"train": TRAIN, "test": HELD_OUT}.items():
        for serial, label in samples:
            write_image(root / f"images/{CLASS_NAMES[label]}/{serial}.jpg", label, serial)
        write_lines(root / f"meta/{split}.txt", [f"{CLASS_NAMES[label]}/{serial}" for serial, label in samples])


def write_cub(root):
    names = [f"00{label + 1}.{CLASS_NAMES[label]}/bird_{serial}.jpg" for serial, label in TRAIN + HELD_OUT]
    for serial, name in enumerate(names):
        write_image(root / "images" / name, serial % 3, serial)
    write_lines(root / "images.txt", [f"{serial + 1} {name}" for serial, name in enumerate(names)])
    write_lines(root / "train_test_split.txt", [f"{serial + 1} {int(serial < 12)}" for serial in range(18)])


@pytest.mark.parametrize(
    "write_layout", [write_kaggle_imagenet, write_tiny_imagenet, write_imagenette, write_food101, write_cub]
)
def test_audit_and_pipeline_select_the_held_out_images(tmp_path, write_layout):
    write_layout(tmp_path)
    table = shuffletruffle.audit(Oracle(1000), tmp_path, [])
    dataset = read_dataset(tmp_path)
    assert (table.images[0], table.accuracy[0]) == (6, 100)
    assert (len(dataset.classes), len(dataset.train)) == (3, 12)
    assert sorted(dataset.test.data[:, 0, 0, 2]) == list(range(12, 18))


@pytest.mark.parametrize(
    ("write_layout", "data", "labels"),
    [
        (write_kaggle_imagenet, ".", "LOC_val_solution.csv"),
        (write_kaggle_imagenet, "ILSVRC/Data/CLS-LOC/val", "LOC_val_solution.csv"),
        (write_tiny_imagenet, ".", "val/val_annotations.txt"),
        (write_tiny_imagenet, "val/images", "val/val_annotations.txt"),
        (write_food101, "images", "meta/test.txt"),
        (write_cub, "images", "train_test_split.txt"),
    ],
)
def test_labels_option_names_the_table(tmp_path, write_layout, data, labels):
    write_layout(tmp_path)
    table = shuffletruffle.audit(Oracle(1000), tmp_path / data, [], labels=tmp_path / labels)
    assert (table.images[0], table.accuracy[0]) == (6, 100)


def test_table_that_gives_no_labels_is_named(tmp_path):
    write_tiny_imagenet(tmp_path)
    write_lines(tmp_path / "val/val_annotations.txt", [f"val_{serial}.JPEG\t{label}" for serial, label in HELD_OUT])
    with pytest.raises(UserError, match=r"val_annotations\.txt.*--labels"):
        shuffletruffle.audit(Oracle(1000), tmp_path, [])
    assert shuffletruffle.audit(Oracle(1000), tmp_path, [], no_labels=True).images[0] == 6
