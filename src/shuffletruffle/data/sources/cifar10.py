"""CIFAR-10 (Krizhevsky, Nair and Hinton), from a download or a local copy, verified by its content hashes."""

import hashlib
from pathlib import Path
from typing import Self

from pydantic import model_validator

from shuffletruffle.data.cifar_layouts import read_files, read_local_copy
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.download import RemoteFile, download_from_mirrors
from shuffletruffle.data.images import Images
from shuffletruffle.data.source import Source
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import require
from shuffletruffle.params.data import Folder
from shuffletruffle.params.inputs import Framing
from shuffletruffle.workspace import path_from_environment

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
HUB_REVISION = "0b2714987fa478483af9968de7c934580d0bb9a2"
HUB_URL = f"https://huggingface.co/datasets/uoft-cs/cifar10/resolve/{HUB_REVISION}/plain_text"
TORONTO_URL = "https://www.cs.toronto.edu/~kriz"
MIRRORS = [
    [
        RemoteFile(
            f"{HUB_URL}/train-00000-of-00001.parquet",
            "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
        ),
        RemoteFile(
            f"{HUB_URL}/test-00000-of-00001.parquet", "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de"
        ),
    ],
    [
        RemoteFile(
            f"{TORONTO_URL}/cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
        )
    ],
]
# SHA-256 of the decoded arrays in official order: uint8 NHWC images and little-endian int64 labels.
CONTENT_SHA256 = {
    "training images": "47af8b02cfcfb6cdf3dbbd1969ad7f1b70f4413f6f80f437b020ee4e5bc8304a",
    "training labels": "f5cfe00b0f00968c0cc5ff3b1d2de51b10e33efa277c2986f4e0fa63e58c9f4f",
    "test images": "f9b1e2130bab680db56eb06d886f7f1ad0f1183907ceff4659d1735c890f5b04",
    "test labels": "cbb7365de8ed11f05cc4c3a1e7f78144127c5e851efd83762fb18202461230bb",
}
REMEDY = "Connect to the network, set CIFAR10_PATH to a local copy, or try `shuffletruffle demo`, which needs neither."


class Cifar10(Source):
    pool_size = 50_000
    is_public = True

    @model_validator(mode="after")
    def check_size(self) -> Self:
        require(self.image_size == 32, f"`image_size` must be 32 for cifar10, not {self.image_size}")
        return self

    def load(self, folder_settings: Folder, project: Path) -> Dataset:
        return read_cifar(path_from_environment("CIFAR10_PATH", project))


def read_cifar(local_copy: Path | None) -> Dataset:
    """Read CIFAR-10 from `local_copy`, or download it if that is None, and verify its content."""
    train, test = read_local_copy(local_copy) if local_copy else read_files(download_from_mirrors(MIRRORS, REMEDY))
    if mismatches := [name for name, digest in hash_content(train, test).items() if digest != CONTENT_SHA256[name]]:
        raise UserError(
            f"{local_copy or 'the download'} is not CIFAR-10: its {' and '.join(mismatches)} differ. "
            f"It holds {len(train):,} training and {len(test):,} test images, of 50,000 and 10,000"
        )
    return Dataset(train, test, CLASSES, Framing(size=32, resize=32))


def hash_content(train: Images, test: Images) -> dict[str, str]:
    arrays = train.data, train.labels.astype("<i8"), test.data, test.labels.astype("<i8")
    digests = (hashlib.sha256(array.tobytes()).hexdigest() for array in arrays)
    return dict(zip(CONTENT_SHA256, digests, strict=True))
