"""Labelled images, in memory and on disk."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shuffletruffle.files import open_atomic


@dataclass(frozen=True)
class Images:
    data: NDArray[np.uint8]  # N x height x width x 3
    labels: NDArray[np.int64]  # N class indices

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | NDArray[np.int64]) -> Self:
        return type(self)(self.data[index], self.labels[index])

    def save(self, path: Path) -> None:
        """Write the arrays to the .npz file `path`, atomically."""
        with open_atomic(path) as file:
            np.savez(file, data=np.ascontiguousarray(self.data), labels=self.labels)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the .npz file that `save` wrote to `path`."""
        with np.load(path) as arrays:
            return cls(arrays["data"], arrays["labels"])


def hash_images(images: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint64]:
    """Return a 64-bit digest of the pixels of each of `images`."""
    return np.frombuffer(b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images), "<u8")
