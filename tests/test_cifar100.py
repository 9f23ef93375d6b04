"""CIFAR-100's two layouts, on a fake data set with ten images."""

import pickle
import shutil

import numpy as np
import pytest

from shuffletruffle.data import download
from shuffletruffle.data.download import RemoteFile
from shuffletruffle.data.sources import cifar100
from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256
from shuffletruffle.params.data import Folder
from tests.support import create_noise_images, find_free_port

SPLITS = {"train": create_noise_images(6), "test": create_noise_images(4, seed=1)}
CLASS_NAMES = [f"fine_{number}" for number in range(100)]


def to_planar(split):
    return np.ascontiguousarray(split.data.transpose(0, 3, 1, 2)).reshape(len(split), -1)


def write_binary_layout(directory):
    for name, split in SPLITS.items():
        records = np.column_stack([split.labels // 5, split.labels, to_planar(split)])
        records.astype(np.uint8).tofile(directory / f"{name}.bin")
    (directory / "fine_label_names.txt").write_text("\n".join(CLASS_NAMES) + "\n\n")


def write_python_layout(directory):
    for name, split in SPLITS.items():
        labels = {b"fine_labels": split.labels.tolist(), b"coarse_labels": (split.labels // 5).tolist()}
        (directory / name).write_bytes(pickle.dumps({b"data": to_planar(split), **labels}, 4))
    (directory / "meta").write_bytes(pickle.dumps({b"fine_label_names": [name.encode() for name in CLASS_NAMES]}, 4))


def load_dataset(project):
    return cifar100.Cifar100(source="cifar100", image_size=32).load(Folder(path="", test_share=0.2, seed=0), project)


@pytest.mark.parametrize("write_layout", [write_binary_layout, write_python_layout])
@pytest.mark.parametrize("path", ["extracted/copy", "extracted", "archives/cifar-100.tar.gz", "archives"])
def test_every_layout_gives_the_same_images(tmp_path, monkeypatch, write_layout, path):
    (tmp_path / "extracted/copy").mkdir(parents=True)
    write_layout(tmp_path / "extracted/copy")
    shutil.make_archive(tmp_path / "archives/cifar-100", "gztar", tmp_path / "extracted")
    (tmp_path / "archives/cifar-10-binary.tar.gz").touch()
    monkeypatch.setenv("CIFAR100_PATH", path)
    dataset = load_dataset(tmp_path)
    assert dataset.classes == CLASS_NAMES
    assert np.array_equal(dataset.train.data, SPLITS["train"].data)
    assert np.array_equal(dataset.test.labels, SPLITS["test"].labels)


@pytest.fixture
def cached_archive(tmp_path, monkeypatch, empty_download_cache):
    """The path of a valid archive in the download cache. Its URL refuses connections."""
    (tmp_path / "copy").mkdir()
    write_binary_layout(tmp_path / "copy")
    archive = tmp_path / shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path / "copy")
    remote = RemoteFile(f"http://127.0.0.1:{find_free_port()}/cifar.tar.gz", compute_sha256(archive))
    monkeypatch.setattr(cifar100, "MIRRORS", [[remote]])
    monkeypatch.setattr(download, "RETRY_COUNT", 0)
    monkeypatch.delenv("CIFAR100_PATH", raising=False)
    remote.path.parent.mkdir(parents=True)
    return archive.rename(remote.path)


@pytest.mark.usefixtures("cached_archive")
def test_cached_archive_is_used_without_a_local_copy(tmp_path):
    assert len(load_dataset(tmp_path).test) == 4


def test_cached_archive_with_a_wrong_checksum_is_not_used(tmp_path, cached_archive):
    cached_archive.write_bytes(b"corrupt")
    with pytest.raises(UserError, match="set CIFAR100_PATH"):
        load_dataset(tmp_path)


def test_corrupt_local_copy_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("CIFAR100_PATH", ".")
    write_binary_layout(tmp_path)
    (tmp_path / "test.bin").write_bytes(bytes(5000))
    with pytest.raises(UserError, match="no complete CIFAR-100"):
        load_dataset(tmp_path)


def test_missing_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CIFAR100_PATH", ".")
    write_binary_layout(tmp_path)
    (tmp_path / "train.bin").unlink()
    with pytest.raises(UserError, match=r"no train\.bin"):
        load_dataset(tmp_path)
