"""One .npz file of images and labels, such as MedMNIST's or Keras's. Images are read one at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from shuffletruffle.data.readers.arrays import create_array_split
from shuffletruffle.data.readers.image_data import UNSPLIT, Exclusion, ImageData, reject_unsupported_options
from shuffletruffle.data.readers.split_names import SPLIT_PATTERNS
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

IMAGE_KEYS = "x|images?|imgs?|data|arr0"
LABEL_KEYS = "y|labels?|targets?|arr1"
CLASS_NAME_KEYS = "classes|(class|label|target)names"
MAX_LOADED_BYTES = 2 * 2**30  # The limit for a single read: labels, one image, or an array in Fortran order.


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


def read_npz(path: Path, options: DataOptions, with_labels: bool) -> ImageData:
    """Open the .npz file `path`. A column in `options` is the key of an array, without the split's name."""
    reject_unsupported_options(options, "an .npz file", "image_column", "label_column")
    with open_archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    image_keys = find_keys(keys, options.image_column, IMAGE_KEYS, path)
    label_keys = find_keys(keys, options.label_column, LABEL_KEYS, path) if with_labels else {}
    expects_labels = with_labels and (len(keys) > len(image_keys) or options.label_column)
    if not image_keys or (expects_labels and not label_keys):
        raise UserError(
            f"{path} holds {', '.join(keys) or 'nothing'}, but needs `images` and `labels`, `train_images` and "
            "`train_labels`, or `x_train` and `y_train`. `--image-column` and `--label-column` name other keys"
        )
    splits = {}
    for split, key in image_keys.items():
        with open_array(path, key) as (_, header):
            labels = load_array(path, label_keys[split]) if split in label_keys else None
        splits[split] = create_array_split(f"`{key}` in {path}", header.shape, partial(read_rows, path, key), labels)
    class_names_key = find_keys(keys, None, CLASS_NAME_KEYS, path).get(UNSPLIT)
    class_names = load_array(path, class_names_key).astype(str).ravel().tolist() if class_names_key else None
    used_keys = {*image_keys.values(), *label_keys.values(), class_names_key}
    unused_keys = [key for key in keys if key not in used_keys] if with_labels else []
    exclusions = [Exclusion("array", "neither images nor their labels", unused_keys)] if unused_keys else []
    label_source = f"the arrays {', '.join(label_keys.values())}" if label_keys else None
    return ImageData(path.name, "npz", splits, label_source, class_names, exclusions=exclusions)


def find_keys(keys: list[str], requested_key: str | int | None, default_pattern: str, path: Path) -> dict[str, str]:
    """Return, by split, the key that is `requested_key` or `default_pattern` with the split as a prefix or suffix."""
    stem = default_pattern if requested_key is None else re.escape(normalize_key(str(requested_key)))
    patterns = {split: f"({name})({stem})|({stem})({name})" for split, name in SPLIT_PATTERNS.items()}
    patterns[UNSPLIT] = stem
    matches: dict[str, str] = {}
    for split, pattern in patterns.items():
        for key in keys:
            if re.fullmatch(pattern, normalize_key(key)):
                # If other keys name a split, the key that names none is the training split.
                name = "train" if split == UNSPLIT and matches.keys() - {UNSPLIT} else split
                if matches.setdefault(name, key) != key:
                    raise UserError(f"{path}: {matches[name]} and {key} mean the same. Save it with one of them")
    return matches


def normalize_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def load_array(path: Path, key: str) -> np.ndarray:
    with open_array(path, key) as (file, header):
        values = read_values(file, header.shape, header.dtype)
    return values.reshape(header.shape, order="F" if header.is_fortran_order else "C")


def read_rows(path: Path, key: str) -> Iterator[np.ndarray]:
    with open_array(path, key) as (file, (shape, is_fortran_order, dtype)):
        if is_fortran_order:
            yield from load_array(path, key)
        else:
            for _ in range(shape[0]):
                yield read_values(file, shape[1:], dtype).reshape(shape[1:])


def read_values(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape)
    if count * dtype.itemsize > MAX_LOADED_BYTES:
        raise ValueError(f"reading it would take more than {MAX_LOADED_BYTES // 2**30} GiB at once, which is the limit")
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


@contextmanager
def open_array(path: Path, key: str) -> Iterator[tuple[IO[bytes], Header]]:
    """Yield the file of the array `key` in `path`, positioned at its first value, and its header."""
    try:
        with open_archive(path) as archive, archive.open(f"{key}.npy") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            header = Header(*read_header(file))
            if header.dtype.hasobject:
                raise ValueError("it holds Python objects. Save plain arrays of numbers or text")
            yield file, header
    except (ValueError, KeyError) as error:
        raise UserError(f"`{key}` in {path}: {error}") from error


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a valid .npz file. Write one with numpy.savez") from error
