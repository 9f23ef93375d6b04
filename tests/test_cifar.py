"""CIFAR-10's three layouts, on a fake data set with four images per batch."""

import io
import os
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shuffletruffle.data.cifar_layouts import BATCH_NAMES
from shuffletruffle.data.sources import cifar10
from shuffletruffle.errors import UserError
from tests.support import create_noise_images

IMAGES = create_noise_images(24)
BATCHES = {name: IMAGES[4 * index : 4 * index + 4] for index, name in enumerate(BATCH_NAMES)}


@pytest.fixture(autouse=True)
def expect_fake_content(monkeypatch):
    monkeypatch.setattr(cifar10, "CONTENT_SHA256", cifar10.hash_content(IMAGES[:20], IMAGES[20:]))


def to_planar(batch):
    return np.ascontiguousarray(batch.data.transpose(0, 3, 1, 2)).reshape(len(batch), -1)


def write_binary_layout(directory):
    for name, batch in BATCHES.items():
        np.column_stack([batch.labels.astype(np.uint8), to_planar(batch)]).tofile(directory / f"{name}.bin")


def write_python_layout(directory):
    for name, batch in BATCHES.items():
        (directory / name).write_bytes(pickle.dumps({b"data": to_planar(batch), b"labels": batch.labels.tolist()}, 4))


def write_parquet_layout(directory):
    def encode_png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "png")
        return {"bytes": buffer.getvalue(), "path": "image.png"}

    for split, batches in {"train": [4, 3, 2, 5, 1], "test": [6]}.items():
        rows = IMAGES[np.concatenate([np.arange(4 * batch - 4, 4 * batch) for batch in batches])]
        table = pa.table({"img": list(map(encode_png, rows.data)), "label": rows.labels})
        pq.write_table(table, directory / f"{split}-00000-of-00001.parquet")


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "parent/copy").mkdir(parents=True)
    return tmp_path / "parent/copy"


@pytest.mark.parametrize("write_layout", [write_binary_layout, write_python_layout, write_parquet_layout])
@pytest.mark.parametrize("container", ["directory", "parent", "gztar", "zip"])
def test_every_layout_gives_the_same_images(directory, tmp_path, write_layout, container):
    write_layout(directory)
    path = {"directory": directory, "parent": directory.parent}.get(container)
    path = path or tmp_path / shutil.make_archive(tmp_path / "cifar", container, directory.parent)
    dataset = cifar10.read_cifar(path)
    assert np.array_equal(dataset.train.data, IMAGES.data[:20])
    assert np.array_equal(dataset.test.labels, IMAGES.labels[20:])


def test_one_wrong_byte_fails_the_content_hash_of_its_split(directory):
    write_binary_layout(directory)
    content = bytearray((directory / "test_batch.bin").read_bytes())
    content[100] ^= 1
    (directory / "test_batch.bin").write_bytes(content)
    with pytest.raises(UserError, match="its test images differ"):
        cifar10.read_cifar(directory)


def test_truncated_archive_is_named(directory, tmp_path):
    write_binary_layout(directory)
    archive = tmp_path / shutil.make_archive(tmp_path / "cifar", "gztar", directory)
    os.truncate(archive, 20_000)
    with pytest.raises(UserError, match=r"cifar\.tar\.gz is not a valid"):
        cifar10.read_cifar(archive)


def test_truncated_batch_is_named(directory):
    write_binary_layout(directory)
    os.truncate(directory / "data_batch_2.bin", 5000)
    with pytest.raises(UserError, match=r"data_batch_2\.bin in .* is not a CIFAR-10 file"):
        cifar10.read_cifar(directory)


def test_missing_batch_is_named(directory):
    write_binary_layout(directory)
    (directory / "data_batch_3.bin").unlink()
    with pytest.raises(UserError, match=r"no data_batch_3\.bin"):
        cifar10.read_cifar(directory)


def test_missing_local_copy_is_named(tmp_path):
    with pytest.raises(UserError, match="missing, which does not exist"):
        cifar10.read_cifar(tmp_path / "missing")


def test_pickle_cannot_execute_code(directory):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    write_python_layout(directory)
    (directory / "data_batch_1").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="mkdir, which is not allowed"):
        cifar10.read_cifar(directory)
    assert not (directory / "ran").exists()
