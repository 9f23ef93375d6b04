"""CIFAR-100 (Krizhevsky, Nair and Hinton) with its fine labels, from a verified download or a local copy."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from shuffletruffle.data.cifar_layouts import (
    DECODE_ERRORS,
    decode_binary,
    decode_python,
    load_pickle,
    locate_files,
    read_contents,
)
from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.download import RemoteFile, download_from_mirrors
from shuffletruffle.data.source import Source
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import require
from shuffletruffle.params.data import Folder
from shuffletruffle.params.inputs import Framing
from shuffletruffle.workspace import path_from_environment

TORONTO_URL = "https://www.cs.toronto.edu/~kriz"
MIRRORS = [
    [
        RemoteFile(
            f"{TORONTO_URL}/cifar-100-binary.tar.gz", "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
        )
    ],
    [
        RemoteFile(
            f"{TORONTO_URL}/cifar-100-python.tar.gz", "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"
        )
    ],
]
BINARY_FILES = ["train.bin", "test.bin", "fine_label_names.txt"]
PYTHON_FILES = ["train", "test", "meta"]
REMEDY = "Connect to the network, or set CIFAR100_PATH to a local copy."


class Cifar100(Source):
    pool_size = 50_000
    is_public = True

    @model_validator(mode="after")
    def check_size(self) -> Self:
        require(self.image_size == 32, f"`image_size` must be 32 for cifar100, not {self.image_size}")
        return self

    def load(self, folder_settings: Folder, project: Path) -> Dataset:
        path = path_from_environment("CIFAR100_PATH", project) or download_from_mirrors(MIRRORS, REMEDY)[0]
        if not path.exists():
            raise UserError(f"CIFAR100_PATH names {path}, which does not exist")
        file_names = BINARY_FILES + PYTHON_FILES
        try:
            return decode_dataset(read_contents(locate_files(path, file_names, class_count=100), file_names))
        except DECODE_ERRORS as error:
            raise UserError(f"{path} has no complete CIFAR-100 in the binary or python layout: {error}") from error


def decode_dataset(contents: dict[str, bytes]) -> Dataset:
    """Decode the layout that has more of its files in `contents`, which is keyed by file name."""
    layout = max(BINARY_FILES, PYTHON_FILES, key=lambda names: len(contents.keys() & names))
    for name in layout:
        require(name in contents, f"no {name}")
    *split_contents, metadata = (contents[name] for name in layout)
    if layout is BINARY_FILES:
        # Each record has the coarse label, then the fine one.
        train, test = (decode_binary(content, label_bytes=2) for content in split_contents)
        classes = metadata.decode().split()
    else:
        train, test = (decode_python(content, b"fine_labels") for content in split_contents)
        classes = [name.decode() for name in load_pickle(metadata)[b"fine_label_names"]]
    max_label = max(train.labels.max(), test.labels.max())
    require(max_label < len(classes), f"it has the label {max_label}, but only {len(classes)} class names")
    return Dataset(train, test, classes, Framing(size=32, resize=32))
