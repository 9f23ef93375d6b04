"""Reading CIFAR-10's three file layouts: binary, python and parquet. CIFAR-100 shares the first two."""

import io
import pickle
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from shuffletruffle.data.images import Images
from shuffletruffle.errors import UserError

BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
PARQUET_BATCH_ORDER = [4, 3, 2, 5, 1]  # The official training batches, in the order of the parquet rows.
DECODE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, OSError, pickle.PickleError)


def from_planar(pixels: np.ndarray, labels: Any) -> Images:
    """Convert `pixels`, in which each image is a red, a green and a blue plane of 32 x 32, to NHWC."""
    return Images(pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), np.array(labels, np.int64))


def decode_binary(content: bytes, label_bytes: int = 1) -> Images:
    """Decode `content`, whose records are `label_bytes` labels followed by an image. The last label is used."""
    records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
    return from_planar(records[:, label_bytes:], records[:, label_bytes - 1])


class NumpyStub:
    """Replaces NumPy's classes during unpickling. It stores their state and runs none of their code."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return NumpyStub
        raise pickle.UnpicklingError(f"the pickle refers to {module}.{name}, which is not allowed")


def load_pickle(content: bytes) -> dict[bytes, Any]:
    """Unpickle `content` without executing code. Each array becomes a `NumpyStub`."""
    return RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()


def decode_python(content: bytes, label_key: bytes = b"labels") -> Images:
    """Decode `content`, a pickled dictionary that has its labels under `label_key`."""
    batch = load_pickle(content)
    pixel_bytes = batch[b"data"].state[-1]
    return from_planar(np.frombuffer(pixel_bytes, np.uint8), batch[label_key])


def decode_parquet(content: bytes) -> Images:
    from pyarrow.parquet import ParquetFile  # `benchmarks.alone` runs on Python 3.12 without pyarrow.

    table = ParquetFile(io.BytesIO(content)).read()
    images = (Image.open(io.BytesIO(cell["bytes"]), formats=["PNG"]) for cell in table["img"].to_pylist())
    pixels = np.stack([np.asarray(image) for image in images])
    return Images(pixels, np.array(table["label"].to_pylist(), np.int64))


# The file names of each layout, by its decoder. The test file is last.
LAYOUTS: dict[Callable[[bytes], Images], list[str]] = {
    decode_binary: [f"{batch}.bin" for batch in BATCH_NAMES],
    decode_python: BATCH_NAMES,
    decode_parquet: ["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"],
}
CIFAR10_FILE_NAMES = {name for names in LAYOUTS.values() for name in names}


def read_local_copy(path: Path) -> tuple[Images, Images]:
    """Return CIFAR-10's training and test images from `path`: an archive, a directory, or the parent of either."""
    if not path.exists():
        raise UserError(f"CIFAR10_PATH names {path}, which does not exist")
    return read_files(locate_files(path, CIFAR10_FILE_NAMES, class_count=10), path)


def locate_files(path: Path, file_names: Collection[str], class_count: int) -> list[Path]:
    """Return the files with `file_names` in `path` or its direct subdirectories, or else one archive.

    An archive with `class_count` in its name is preferred, since CIFAR-10 and CIFAR-100 may share a directory.
    """
    if path.is_file():
        return [path]
    files = [file for pattern in ("*", "*/*") for file in sorted(path.glob(pattern)) if file.is_file()]
    archives = [file for file in files if re.fullmatch(r"cifar.*\.(gz|tgz|tar|zip)", file.name)]
    archives.sort(key=lambda file: str(class_count) not in re.findall(r"\d+", file.name))
    return [file for file in files if file.name in file_names] or archives[:1]


def read_files(paths: list[Path], origin: Path | None = None) -> tuple[Images, Images]:
    """Return CIFAR-10's training and test images from the files or archives `paths`. Errors name `origin`."""
    origin = origin or paths[0]
    contents = read_contents(paths, CIFAR10_FILE_NAMES)
    # Select the layout that has the largest fraction of its files present.
    decode, names = max(LAYOUTS.items(), key=lambda layout: len(contents.keys() & layout[1]) / len(layout[1]))
    if missing_names := [name for name in names if name not in contents]:
        raise UserError(
            f"{origin} has no complete CIFAR-10 in the binary, python or parquet layout: no {missing_names[0]}"
        )
    batches = []
    for name in names:
        try:
            batches.append(decode(contents.pop(name)))
        except DECODE_ERRORS as error:
            raise UserError(f"{name} in {origin} is not a CIFAR-10 file: {error}") from error
    test = batches.pop()
    if decode is decode_parquet:
        batches = restore_official_batches(batches[0])
    pixels = np.concatenate([batch.data for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    return Images(pixels, labels), test


def restore_official_batches(parquet_rows: Images) -> list[Images]:
    row_indices = np.array_split(np.arange(len(parquet_rows)), len(PARQUET_BATCH_ORDER))
    return [parquet_rows[row_indices[position]] for position in np.argsort(PARQUET_BATCH_ORDER)]


def read_contents(paths: list[Path], file_names: Collection[str]) -> dict[str, bytes]:
    """Return the content of each of `file_names` that is among `paths`, or in an archive among them."""
    contents: dict[str, bytes] = {}
    for path in reversed(paths):  # Of two files with the same name, the first takes precedence.
        contents |= {path.name: path.read_bytes()} if path.name in file_names else read_archive(path, file_names)
    return contents


def read_archive(path: Path, file_names: Collection[str]) -> dict[str, bytes]:
    """Read the members with `file_names` into memory. Nothing is extracted, so no member's path is trusted."""
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.rpartition("/")[2] in file_names]
                return {Path(name).name: archive.read(name) for name in names}
        with tarfile.open(path) as tar:
            members = (member for member in tar if member.isfile() and Path(member.name).name in file_names)
            return {Path(member.name).name: file.read() for member in members if (file := tar.extractfile(member))}
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise UserError(f"{path} is not a valid tar or zip archive. It may be truncated") from error
