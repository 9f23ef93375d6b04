"""Parquet files with a column of encoded images, as the Hugging Face Hub stores them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from shuffletruffle.data.readers.image_data import ImageData
from shuffletruffle.data.readers.records import Schema, read_records
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

BATCH_SIZE = 32
BUFFER_BYTES = 2**20  # Without a buffer, an entire row group is read at once.


def read_parquet(name: str, shards: dict[str, list[Path]], options: DataOptions, with_labels: bool) -> ImageData:
    """Open the data set `name` from the parquet files `shards`, by split. All must have the same schema."""
    first_path, *other_paths = (path for paths in shards.values() for path in paths)
    schema = read_schema(first_path)
    for path in other_paths:
        if read_schema(path) != schema:
            raise UserError(
                f"{first_path} and {path} differ in their columns or class names. Give the files of one data set"
            )
    readers = {split: partial(read_rows, paths) for split, paths in shards.items()}
    return read_records(name, "parquet", schema, readers, options, with_labels)


def read_schema(path: Path) -> Schema:
    with open_parquet(path) as file:
        schema = file.schema_arrow
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {name: value["names"] for name, value in features.items() if "names" in value}
    return Schema(schema.names, [field.name for field in schema if is_image_type(field.type)], class_names)


def is_image_type(column_type: pa.DataType) -> bool:
    if pa.types.is_struct(column_type):
        return {field.name for field in column_type} == {"bytes", "path"}
    return bool(pa.types.is_binary(column_type) or pa.types.is_large_binary(column_type))


def read_rows(paths: list[Path], columns: list[str]) -> Iterator[dict[str, Any]]:
    for path in paths:
        with open_parquet(path) as file:
            for row_group in range(file.num_row_groups):
                for batch in file.iter_batches(BATCH_SIZE, [row_group], columns, use_threads=False):
                    yield from batch.to_pylist()


@contextmanager
def open_parquet(path: Path) -> Iterator[ParquetFile]:
    try:
        with ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a valid parquet file: {error}") from error
