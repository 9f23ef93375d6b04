"""Data sets of Hugging Face's `datasets` library: objects, directories from `save_to_disk`, and Hub repositories."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from shuffletruffle.data.readers.image_data import UNSPLIT, ImageData
from shuffletruffle.data.readers.records import Schema, read_records
from shuffletruffle.data.readers.split_names import parse_split
from shuffletruffle.errors import UserError, import_extra
from shuffletruffle.params.data import DataOptions


def load_from_hub(name: str) -> Any:
    """Return the streaming splits of `name`: a Hub repository or a directory, optionally followed by `:CONFIG`."""
    datasets = import_extra("datasets", "hf")
    repository, _, config = name.partition(":")
    try:
        splits = datasets.load_dataset(repository, config or None, streaming=True)
        # Reshard by row group, since Arrow keeps an entire parquet shard in memory while it is read.
        return {split: dataset.reshard() for split, dataset in splits.items()}
    except Exception as error:  # The Hub has many exceptions for a failed download.
        raise UserError(f"cannot load the data set hf:{name}: {error}") from error


def is_huggingface_directory(path: Path) -> bool:
    """Return whether `save_to_disk` wrote the directory `path`."""
    is_dataset = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return is_dataset or (path / "dataset_dict.json").is_file()


def load_from_disk(path: Path) -> Any:
    """Return the `Dataset` or `DatasetDict` in the directory `path`."""
    return import_extra("datasets", "hf").load_from_disk(str(path))


def read_huggingface(name: str, dataset: Any, options: DataOptions, with_labels: bool) -> ImageData:
    """Open `dataset`, one Hugging Face data set or a mapping of them by split, under `name`."""
    from datasets import ClassLabel, Image

    splits = dict(dataset) if isinstance(dataset, Mapping) else {UNSPLIT: dataset}
    features = next(iter(splits.values())).features
    if not features:
        raise UserError(f"{name} does not declare its `features`. Cast its image column to `datasets.Image()`")
    schema = Schema(
        list(features),
        [column for column, feature in features.items() if isinstance(feature, Image)],
        {column: feature.names for column, feature in features.items() if isinstance(feature, ClassLabel)},
    )
    canonical_names = [parse_split(str(split)) or str(split) for split in splits]
    names = canonical_names if len(set(canonical_names)) == len(splits) else list(map(str, splits))
    readers = {key: partial(read_rows, split, schema) for key, split in zip(names, splits.values(), strict=True)}
    return read_records(name, "Hugging Face data set", schema, readers, options, with_labels)


def read_rows(dataset: Any, schema: Schema, columns: list[str]) -> Iterator[dict[str, Any]]:
    """Iterate over `columns` of `dataset`, with images still encoded and without its format or transform."""
    from datasets import Image

    dataset = dataset.with_format(None).select_columns(columns)
    for column in set(columns).intersection(schema.image_columns):
        dataset = dataset.cast_column(column, Image(decode=False))
    return iter(dataset)
