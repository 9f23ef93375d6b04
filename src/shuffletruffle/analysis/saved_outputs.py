"""Saving every image's logits and embeddings as .npz files, without holding them in memory."""

import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from shuffletruffle.analysis.protocol import PerturbedBatch
from shuffletruffle.files import open_atomic

DTYPE = np.dtype("<f4")


class SpooledArray(NamedTuple):
    path: Path  # Holds the raw rows.
    width: int


class OutputStore:
    """Collects `logits`, `embeddings` or both in a temporary directory, until `save` writes them."""

    def __init__(self, *, logits: bool, embeddings: bool) -> None:
        is_collected = {"logits": logits, "embeddings": embeddings}
        self.arrays: dict[str, dict[str, SpooledArray]] = {name: {} for name, flag in is_collected.items() if flag}
        self.directory = TemporaryDirectory(prefix="shuffletruffle-")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.directory.cleanup()

    @property
    def saves_embeddings(self) -> bool:
        return "embeddings" in self.arrays

    def append(self, name: str, key: str, rows: Tensor) -> None:
        """Add `rows` to the array `key` of the output `name`, if that output is collected."""
        if (arrays := self.arrays.get(name)) is not None:
            array = arrays.setdefault(
                key, SpooledArray(Path(self.directory.name, f"{name}{len(arrays)}"), rows.shape[1])
            )
            with array.path.open("ab") as file:
                file.write(rows.cpu().numpy().astype(DTYPE).tobytes())

    def save(self, output_directory: Path) -> None:
        """Write logits.npz and embeddings.npz, if they have any arrays, to `output_directory`."""
        for name, arrays in self.arrays.items():
            if arrays:
                with open_atomic(output_directory / f"{name}.npz") as file, zipfile.ZipFile(file, "w") as archive:
                    for key, array in arrays.items():
                        write_member(archive, key, array)


def write_member(archive: zipfile.ZipFile, key: str, array: SpooledArray) -> None:
    row_count = array.path.stat().st_size // (array.width * DTYPE.itemsize)
    header = {"descr": DTYPE.str, "fortran_order": False, "shape": (row_count, array.width)}
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member, array.path.open("rb") as rows:
        np.lib.format.write_array_header_1_0(member, header)
        shutil.copyfileobj(rows, member)


@dataclass(frozen=True)
class OutputRecorder:
    """Adds one model's outputs to `store`. An array's key is `prefix`, the perturbation, and any later draw's index."""

    store: OutputStore
    prefix: str = ""

    def add_batch(self, batch: PerturbedBatch, logits: Tensor | None, embeddings: Tensor | None) -> None:
        """Record the `logits` and `embeddings` of `batch`, where the model has them."""
        key = f"{self.prefix}{batch.test}/{batch.repeat}" if batch.repeat else f"{self.prefix}{batch.test}"
        if logits is not None:
            self.store.append("logits", key, logits)
        if embeddings is not None:
            self.store.append("embeddings", key, embeddings)
