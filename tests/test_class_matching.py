"""Matching each class of the data to the model outputs that count as correct for it."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.models import ResNet18_Weights

import shuffletruffle
from shuffletruffle.auditing.class_matching import ModelClasses
from shuffletruffle.errors import UserError
from shuffletruffle.models.external.imagenet import list_imagenet_classes
from tests.oracle import Oracle, create_image, write_classes, write_image

IMAGENET_NAMES = list_imagenet_classes(1000)
FIRST_SYNONYMS = [name.split(", ")[0] for name in IMAGENET_NAMES]
WORDNET_IDS = [name.split(", ")[-1] for name in IMAGENET_NAMES]
TORCHVISION_NAMES = ResNet18_Weights.DEFAULT.meta["categories"]
THREE_IMAGES = np.stack([create_image(index) for index in range(3)])


def measure_accuracy(model, data, **options):
    return shuffletruffle.audit(model, data, [], **options).accuracy[0]


@pytest.mark.parametrize("names", [None, TORCHVISION_NAMES], ids=["unnamed", "torchvision"])
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("n01443537", 1),
        ("Goldfish", 1),
        ("great_white_shark", 2),
        ("n01484850-shark", 2),
        ("tinca tinca", 0),
        ("002.Goldfish", 1),
        ("crane bird", 134),
        ("crane_n03126707", 517),
    ],
)
def test_imagenet_class_matches_by_synonym_or_wordnet_id(names, name, output):
    model = ModelClasses("model", names or list(map(str, range(1000))), is_named=bool(names))
    assert model.find_outputs(name) == [output]


def test_names_take_precedence_over_sorted_order_for_all_of_imagenet(tmp_path):
    names = [
        synonym if FIRST_SYNONYMS.count(synonym) == 1 else wordnet_id
        for synonym, wordnet_id in zip(FIRST_SYNONYMS, WORDNET_IDS, strict=True)
    ]
    assert measure_accuracy(Oracle(1000), write_classes(tmp_path, names)) == 100


@pytest.fixture
def numbered_directories(tmp_path):
    """Directories 0 to 11, whose images encode their rank in text order: 0, 1, 10, 11, 2."""
    return write_classes(tmp_path, sorted(map(str, range(12))))


def test_numbered_directories_require_a_class_order(numbered_directories):
    with pytest.raises(UserError, match="--class-order"):
        measure_accuracy(Oracle(12), numbered_directories)


@pytest.mark.parametrize(("order", "expected"), [("text", 100), ("numeric", 100 * 2 / 12)])
def test_class_order_sorts_numbered_directories(numbered_directories, order, expected):
    assert measure_accuracy(Oracle(12), numbered_directories, class_order=order) == pytest.approx(expected)


@pytest.fixture
def imagenet_index_directories(tmp_path):
    for index in (0, 7, 130, 999):
        write_image(tmp_path / f"{index}/a.png", index)
    return tmp_path


def test_numbered_directories_are_indices_for_a_model_with_imagenet_names(imagenet_index_directories):
    assert measure_accuracy(Oracle(1000, TORCHVISION_NAMES), imagenet_index_directories) == 100


def test_numbered_directories_are_indices_for_an_unnamed_model_only_with_numeric_order(imagenet_index_directories):
    with pytest.raises(UserError, match="--class-order"):
        measure_accuracy(Oracle(1000), imagenet_index_directories)
    assert measure_accuracy(Oracle(1000), imagenet_index_directories, class_order="numeric") == 100


def test_integer_labels_are_output_indices():
    assert measure_accuracy(Oracle(10), (THREE_IMAGES, np.arange(3))) == 100


def test_few_consecutive_labels_are_not_assumed_to_be_imagenet_indices():
    with pytest.raises(UserError, match="own numbering"):
        measure_accuracy(Oracle(1000, TORCHVISION_NAMES), (THREE_IMAGES, np.arange(3)))


def test_labels_that_may_be_1_based_require_a_class_order(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=THREE_IMAGES, y_train=[1, 2, 3], x_test=THREE_IMAGES[:2], y_test=[1, 2])
    for data in (tmp_path / "a.npz", write_classes(tmp_path / "directory", ["1", "2"])):
        with pytest.raises(UserError, match="--class-order"):
            measure_accuracy(Oracle(3), data)
    assert measure_accuracy(Oracle(3), tmp_path / "a.npz", class_order="numeric") == 100


def test_table_with_ids_out_of_name_order_requires_a_label_column(tmp_path):
    for index in range(2):
        write_image(tmp_path / f"{index}.png", index)
    (tmp_path / "labels.csv").write_text("image,label,class_name\n0.png,0,red\n1.png,1,green\n")
    with pytest.raises(UserError, match="--label-column"):
        measure_accuracy(Oracle(2), tmp_path)
    assert measure_accuracy(Oracle(2), tmp_path, label_column="label") == 100


def test_labels_disambiguate_imagenets_two_classes_named_crane():
    dataset = TensorDataset(torch.tensor(np.stack([create_image(134), create_image(517)])), torch.tensor([134, 517]))
    dataset.classes = [tuple(name.split(", ")[:-1]) for name in IMAGENET_NAMES]
    assert measure_accuracy(Oracle(1000, TORCHVISION_NAMES), dataset) == 100


def test_sorted_order_includes_classes_that_the_test_split_lacks(tmp_path):
    write_classes(tmp_path / "train", ["ant", "bee", "cat"])
    write_image(tmp_path / "test/cat/a.png", 2)
    assert measure_accuracy(Oracle(3), tmp_path) == 100


@pytest.mark.parametrize("classes", [{0: "zebra", 1: "ant"}, {"1": "ant", "0": "zebra"}, {"ant": 1, "zebra": 0}])
def test_class_names_in_a_dictionary_keep_their_indices(tmp_path, classes):
    assert measure_accuracy(Oracle(2, classes), write_classes(tmp_path, ["zebra", "ant"])) == 100


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["goldfsh"], "did you mean 'goldfish'"),
        (["crane"], "could be"),
        (["tench", "n01440764"], "both match"),
        ([f"unknown_{index}x" for index in range(300)], r"(?s)and 290 more.*--no-labels"),
    ],
)
def test_unmatched_class_is_an_error(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        measure_accuracy(Oracle(1000), write_classes(tmp_path, names))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.yaml", b"Fish: [tench, n01443537, 2]\ncaf\xc3\xa9: hen"),
        ("map.csv", b"fish,tench,goldfish,2\ncaf\xc3\xa9,hen\n"),
        ("map.csv", "sep=;\r\nFolder;Class\r\nfish;tench\r\nfish;1\r\nfish;2\r\ncafé;hen\r\n".encode("cp1252")),
        ("map.txt", "fish\ttench\tgoldfish\t2\r\ncafé\then\t\t\r\n".encode("utf-16")),
    ],
)
def test_class_map_matches_a_class_to_several_outputs(tmp_path, name, content):
    for index in range(3):
        write_image(tmp_path / f"data/fish/{index}.png", index)
    write_image(tmp_path / "data/café/a.png", 8)
    (tmp_path / name).write_bytes(content)
    assert measure_accuracy(Oracle(1000), tmp_path / "data", class_map=tmp_path / name) == 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("fihs,goldfish\nfish,tench", "'fihs' is not a class of the data"),
        ("fish,tench,a remark", "'a remark' is not a class of the model"),
    ],
)
def test_class_map_entry_with_an_unknown_class_is_an_error(tmp_path, content, message):
    (tmp_path / "map.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        measure_accuracy(Oracle(1000), write_classes(tmp_path / "data", ["fish"]), class_map=tmp_path / "map.csv")


def test_subset_restricts_predictions_to_the_classes_of_the_data(tmp_path):
    write_image(tmp_path / "a/1.png", 1)
    write_image(tmp_path / "d/1.png", 3)
    model = Oracle(4, list("abcd"))
    assert measure_accuracy(model, tmp_path) == 50
    table = shuffletruffle.audit(model, tmp_path, [], subset=True)
    assert (table.accuracy[0], table.loss[0]) == pytest.approx((100, np.log1p(np.exp([-1, -3])).mean()))
