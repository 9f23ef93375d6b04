"""Opening an audit's data in any of its forms, and choosing the split to score."""

import sys
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shuffletruffle.data.dataset import Dataset
from shuffletruffle.data.images import Images
from shuffletruffle.data.readers.arrays import create_array_split
from shuffletruffle.data.readers.huggingface import load_from_hub, read_huggingface
from shuffletruffle.data.readers.image_data import (
    UNSPLIT,
    DataSplit,
    ImageData,
    format_examples,
    reject_unsupported_options,
)
from shuffletruffle.data.readers.in_memory import read_arrays, read_torch_data
from shuffletruffle.data.readers.registry import FILE_FORMS, UnknownDataError, open_path
from shuffletruffle.data.readers.split_names import parse_split
from shuffletruffle.data.sources.cifar10 import Cifar10
from shuffletruffle.data.sources.cifar100 import Cifar100
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions, Folder

NAMED_SOURCES = {"cifar10": Cifar10, "cifar100": Cifar100}
HELD_OUT_SPLITS = ("test", "validation")
DATA_FORMS = (
    f"The data is cifar10, cifar100, hf:REPOSITORY, {FILE_FORMS}. From Python, it may also be an array or a tensor, "
    "a pair of images and labels, a torch Dataset or DataLoader, or a Hugging Face data set"
)


def open_data(data: Any, options: DataOptions, *, with_labels: bool) -> ImageData:
    """Open `data`, which is any of `DATA_FORMS`. An existing path takes precedence over a data set's name."""
    if isinstance(data, str | PathLike):
        name = str(data)
        path = Path(data).expanduser()
        if name in NAMED_SOURCES and not path.exists():
            return read_named_source(name, options)
        if name.startswith("hf:") and not path.exists():
            return read_huggingface(name, load_from_hub(name.removeprefix("hf:")), options, with_labels)
        try:
            return open_path(path, options, with_labels=with_labels)
        except UnknownDataError as error:
            raise UserError(f"{error}. {DATA_FORMS}") from error
    if is_huggingface_dataset(data):
        return read_huggingface(type(data).__name__, data, options, with_labels)
    if isinstance(data, np.ndarray | torch.Tensor):
        return read_arrays(data, None, options)
    match data:
        case [np.ndarray() | torch.Tensor() as images, labels] if np.ndim(labels) < 3:
            return read_arrays(images, labels if with_labels else None, options)
        case tuple([list() as images, labels]):
            if len(images) != len(labels):
                raise UserError(f"the data has {len(images):,} images but {len(labels):,} labels")
            return read_torch_data(list(zip(images, labels, strict=True)), options, with_labels)
    is_sequence = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "keys")
    if is_sequence or isinstance(data, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
        return read_torch_data(data, options, with_labels)
    raise UserError(f"unsupported type of `data`: {type(data).__name__}. {DATA_FORMS}")


def is_huggingface_dataset(data: Any) -> bool:
    """Does not import the optional `datasets` package: if `data` comes from it, it is already imported."""
    names = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return any(isinstance(data, getattr(sys.modules.get("datasets"), name, ())) for name in names)


def read_named_source(name: str, options: DataOptions) -> ImageData:
    reject_unsupported_options(options, name)
    source = NAMED_SOURCES[name](source=name, image_size=32)
    dataset: Dataset = source.load(Folder(path="", test_share=0.5, seed=0), Path.cwd())

    def create_split(images: Images) -> DataSplit:
        return create_array_split(name, images.data.shape, lambda: images.data, images.labels)

    splits = {split: create_split(images) for split, images in dataset.splits.items()}
    return ImageData(name, name, splits, "the data set", dataset.classes)


def select_split(data: ImageData, requested_name: str | None, *, with_labels: bool) -> tuple[str, DataSplit]:
    """Return the name and content of the split `requested_name` of `data`.

    The default is the test split, or else the validation split. With `with_labels`, a labelled one is preferred.
    """
    if requested_name == UNSPLIT:
        splits = data.splits.values()
        return UNSPLIT, DataSplit(
            lambda: [label for split in splits for label in split.labels],
            lambda: chain.from_iterable(split.read_samples() for split in splits),
        )
    if requested_name:
        name = requested_name if requested_name in data.splits else parse_split(requested_name)
        if name not in data.splits or name is None:
            choices = ", ".join(dict.fromkeys([*data.splits, UNSPLIT]))
            raise UserError(f"{data.name} has no split {requested_name!r}. `--split` takes {choices}")
        candidates = [name]
    else:
        candidates = [name for name in HELD_OUT_SPLITS if name in data.splits] or list(data.splits)
        if len(candidates) > 1 and candidates[0] not in HELD_OUT_SPLITS:
            raise UserError(f"{data.name} has the splits {', '.join(candidates)}. Choose one with `--split`")
    name = next((name for name in candidates if with_labels and has_labels(data.splits[name])), candidates[0])
    if with_labels and data.unused_tables and not has_labels(data.splits[name]):
        raise UserError(
            f"the images have no labels, though {format_examples(data.unused_tables)} names images. "
            "Pass `--labels FILE`, `--label-column` or `--no-labels`"
        )
    return name, data.splits[name]


def has_labels(split: DataSplit) -> bool:
    """Return whether at least one image of `split` has a label."""
    return any(label is not None for label in split.labels)


def is_held_out(data: ImageData, split_name: str) -> bool:
    """Return whether `split_name` is a test or validation split. Unsplit `data` goes by its name, as `images/test/`."""
    return (parse_split(data.name) if split_name == UNSPLIT else split_name) in HELD_OUT_SPLITS
