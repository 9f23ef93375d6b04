"""Every data format that `audit` accepts gives the same results as a directory of the same images."""

import io
import json
import tarfile

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import shuffletruffle
from shuffletruffle.analysis.evaluation import evaluate_model
from shuffletruffle.analysis.metrics import build_table_row
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.folder import read_folder
from shuffletruffle.data.sources import cifar10
from shuffletruffle.errors import UserError
from tests.support import INPUTS, create_noise_images, get_training_config

CLASSES = ["ant", "bee", "cat"]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGES = create_noise_images(12, size=16).data
LABELS = np.repeat(np.arange(3), 4)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
NORMALIZED = transforms.Normalize(MEAN, STD)(TENSORS / 255)


def audit_data(data, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    return shuffletruffle.audit(model, data, ["g2"], size=16, mean=MEAN, std=STD, classes=CLASSES, **options)


def encode_image(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def create_huggingface_dataset(labels=LABELS):
    """Its class order is the reverse of the model's, so only matching by name works. A label of -1 means none."""
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES[::-1])})
    images = [{"bytes": encode_image(pixels), "path": None} for pixels in IMAGES]
    reversed_labels = [2 - label if label >= 0 else label for label in labels]
    return datasets.Dataset.from_dict({"img": images, "label": reversed_labels}, features)


def write_tar(path, indices, extension="cls", encode_label=str):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for index in indices:
            fields = {"png": encode_image(IMAGES[index]), extension: encode_label(LABELS[index]).encode()}
            for name, content in fields.items():
                member = tarfile.TarInfo(f"{index}.{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory that holds `IMAGES` in each file format."""
    data_directory = tmp_path_factory.mktemp("data")
    for name in ("parquet", "tar", *(f"directory/{name}" for name in CLASSES)):
        (data_directory / name).mkdir(parents=True)
    for index, pixels in enumerate(IMAGES):
        Image.fromarray(pixels).save(data_directory / f"directory/{CLASSES[LABELS[index]]}/{index:02}.png")
    np.savez_compressed(data_directory / "data.npz", x_train=255 - IMAGES, y_train=LABELS, x_test=IMAGES, y_test=LABELS)
    dataset = create_huggingface_dataset()
    dataset.select([0, 1, 4, 5, 8, 9]).to_parquet(data_directory / "parquet/train-00000-of-00001.parquet")
    for index in range(2):
        dataset.shard(2, index).to_parquet(data_directory / f"parquet/validation-0000{index}-of-00002.parquet")
        write_tar(data_directory / f"tar/val-{index:02}.tar", range(6 * index, 6 * index + 6))
    write_tar(data_directory / "tar/train-00.tar", [0, 1, 4, 5, 8, 9])
    write_tar(data_directory / "json.tar.gz", range(12), "json", lambda label: json.dumps({"label": CLASSES[label]}))
    dataset.save_to_disk(data_directory / "saved")
    return data_directory


class StreamingDataset(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


DATA_FACTORIES = {
    "npz": lambda data_directory: data_directory / "data.npz",
    "parquet directory": lambda data_directory: data_directory / "parquet",
    "parquet glob": lambda data_directory: f"{data_directory}/parquet/validation-*.parquet",
    "tar directory": lambda data_directory: data_directory / "tar",
    "tar range": lambda data_directory: f"{data_directory}/tar/val-{{00..01}}.tar",
    "tar with json": lambda data_directory: data_directory / "json.tar.gz",
    "save_to_disk": lambda data_directory: data_directory / "saved",
    "hf by name": lambda data_directory: f"hf:{data_directory}/parquet",
    "hf Dataset": lambda _: create_huggingface_dataset().with_transform(pytest.fail),
    "hf DatasetDict": lambda _: datasets.DatasetDict(
        test=create_huggingface_dataset([-1] * 12), validation=create_huggingface_dataset()
    ),
    "hf IterableDataset": lambda _: create_huggingface_dataset().to_iterable_dataset(),
    "arrays": lambda _: (IMAGES, LABELS),
    "list of arrays": lambda _: [IMAGES, LABELS],
    "Pillow images": lambda _: (list(map(Image.fromarray, IMAGES)), LABELS.tolist()),
    "hf with another ClassLabel": lambda _: (
        create_huggingface_dataset().rename_column("label", "scene").add_column("label", LABELS.tolist())
    ),
    "int64 arrays": lambda _: (IMAGES.astype(int), np.eye(3)[LABELS]),
    "floats to 255": lambda _: (IMAGES.astype(np.float32), np.array(CLASSES)[LABELS]),
    "float tensors": lambda _: (TENSORS / 255, torch.from_numpy(LABELS)),
    "normalized tensors": lambda _: TensorDataset(NORMALIZED, torch.from_numpy(LABELS)),
    "ImageFolder": lambda data_directory: Subset(ImageFolder(data_directory / "directory"), range(12)),
    "DataLoader": lambda data_directory: DataLoader(
        ImageFolder(data_directory / "directory", transforms.ToTensor()), 5, shuffle=True
    ),
    "dictionaries": lambda _: DataLoader([{"image": x, "label": y} for x, y in zip(TENSORS, LABELS, strict=True)], 5),
    "IterableDataset": lambda _: StreamingDataset(list(zip(NORMALIZED, LABELS, strict=True))),
}


@pytest.mark.parametrize("data_format", DATA_FACTORIES)
def test_data_format_gives_the_same_results_as_a_directory(data_directory, data_format, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    pd.testing.assert_frame_equal(
        audit_data(DATA_FACTORIES[data_format](data_directory)), audit_data(data_directory / "directory"), rtol=1e-4
    )


@pytest.mark.parametrize("name", ["parquet", "tar", "data.npz"])
def test_pipeline_reads_the_same_file_formats(data_directory, name):
    dataset = read_folder(data_directory / name, INPUTS.framing.model_copy(update={"size": 16, "resize": 16}), 0.5, 0)
    assert np.array_equal(dataset.test.data, IMAGES)
    expected = np.array(CLASSES)[LABELS] if name == "parquet" else LABELS.astype(str)
    assert [dataset.classes[label] for label in dataset.test.labels] == expected.tolist()


@pytest.fixture
def mock_cifar10(monkeypatch):
    dataset = Dataset(create_noise_images(5, 1), create_noise_images(40), INPUTS.classes, INPUTS.framing)
    monkeypatch.setattr(cifar10, "read_cifar", lambda _: dataset)
    return dataset


def test_cifar10_metrics_match_the_pipelines(mock_cifar10):
    model = get_training_config("plain_fc").build(INPUTS).eval()
    row = build_table_row(evaluate_model(model, {"clean": mock_cifar10.test}, Protocol.parse(["p4"])), ["clean", "p4"])
    table = shuffletruffle.audit(model, "cifar10", ["p4"])
    assert [*table.accuracy, *table.loss] == pytest.approx(list(row.values()), abs=1e-4)


def test_split_option_selects_the_cifar10_training_set(mock_cifar10):
    model = get_training_config("plain_fc").build(INPUTS).eval()
    assert shuffletruffle.audit(model, "cifar10", [], split="train").images[0] == 5


def test_tensors_of_the_input_size_are_not_cropped_again():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
    model.size, model.resize, model.mean, model.std = 16, 20, MEAN, STD
    expected = nn.functional.cross_entropy(model(NORMALIZED), torch.from_numpy(LABELS)).item()
    assert shuffletruffle.audit(model, (NORMALIZED, LABELS), []).loss[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("images", [TENSORS / 127.5 - 1, TENSORS / 255 - 0.45, NORMALIZED + 3, NORMALIZED * torch.nan])
def test_images_with_an_unknown_normalization_are_rejected(images):
    with pytest.raises(UserError, match="normalized"):
        audit_data((images, LABELS))


def test_no_labels_option_ignores_the_labels(data_directory):
    assert audit_data(data_directory / "parquet", no_labels=True).accuracy.isna().all()


@pytest.mark.parametrize(("split", "image_count"), [("train", 6), ("val", 12), ("all", 18)])
def test_split_option_selects_the_images(data_directory, split, image_count):
    assert audit_data(data_directory / "parquet", split=split).images[0] == image_count


def test_unknown_split_error_lists_the_splits(data_directory):
    with pytest.raises(UserError, match="takes train, validation, all"):
        audit_data(data_directory / "parquet", split="test")


@pytest.fixture
def parquet_with_two_label_columns(tmp_path):
    dataset = create_huggingface_dataset().rename_column("label", "fine").add_column("fold", ["train", "test"] * 6)
    dataset = dataset.add_column("coarse", [0] * 12).cast_column("coarse", datasets.ClassLabel(names=["animal"]))
    dataset.to_parquet(tmp_path / "all.parquet")
    return tmp_path


def test_ambiguous_label_column_is_rejected(parquet_with_two_label_columns):
    with pytest.raises(UserError, match=r"fine, coarse.*--label-column"):
        audit_data(parquet_with_two_label_columns)


def test_options_select_the_label_and_split_columns(parquet_with_two_label_columns):
    actual = audit_data(parquet_with_two_label_columns, label_column="fine", split_column="fold")
    pd.testing.assert_frame_equal(actual, audit_data((IMAGES[1::2], LABELS[1::2])))


@pytest.mark.parametrize(("name", "length"), [("tar/val-00.tar", 6144), ("tar/val-00.tar", 4000), ("data.npz", 900)])
def test_truncated_file_is_rejected(data_directory, tmp_path, name, length):
    path = tmp_path / name.rpartition("/")[2]
    path.write_bytes((data_directory / name).read_bytes()[:length])
    with pytest.raises(UserError, match="not a valid"):
        audit_data(path)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("cifar", {}, "does not exist. The data is cifar10, cifar100, .*parquet"),
        (42, {}, "unsupported type of `data`: int. The data is cifar10"),
        (IMAGES[0], {}, "like one image"),
        (IMAGES, {"subset": True}, "`--subset` needs labels"),
        ((IMAGES, LABELS), {"label_column": "y"}, "does not apply to arrays"),
        (StreamingDataset(zip(IMAGES, LABELS, strict=True)), {}, "read again"),
        (DataLoader(TensorDataset(TENSORS), 5, drop_last=True), {}, "drop_last"),
    ],
)
def test_invalid_data_raises_a_specific_error(data, options, message):
    with pytest.raises(UserError, match=message):
        audit_data(data, **options)
