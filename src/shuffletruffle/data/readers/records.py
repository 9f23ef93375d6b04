"""Reading rows that hold an image and a label. Parquet files and Hugging Face data sets share this code."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shuffletruffle.data.loading import Label, Sample
from shuffletruffle.data.readers.arrays import convert_label
from shuffletruffle.data.readers.columns import (
    LABEL_HEADER,
    choose_column,
    is_split_header,
    match_header,
    parse_split_cell,
)
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, ImageData, reject_unsupported_options
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

RowReader = Callable[[list[str]], Iterator[dict[str, Any]]]  # From column names to the rows, with those columns.


@dataclass(frozen=True)
class Schema:
    """The column names of a table, with those that hold images or a `ClassLabel`."""

    columns: list[str]
    image_columns: list[str]
    class_names: dict[str, list[str]]  # By column, for each `ClassLabel`.

    def select_column(self, role: str, requested: str | int | None, candidates: list[str], origin: str) -> str | None:
        index = choose_column(role, requested, list(map(self.columns.index, candidates)), self.columns, origin)
        return None if index is None else self.columns[index]


@dataclass(frozen=True)
class SelectedColumns:
    image: str
    label: str | None
    split: str | None
    has_class_names: bool

    def select_rows(self, read_rows: RowReader, columns: list[str], split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the index and content of each row in `split`, with `columns` and the label and split columns."""
        columns = [*columns, *filter(None, [self.label, self.split])]
        for index, row in enumerate(read_rows(columns or [self.image])):  # Counting rows needs at least one column.
            if not self.split or self.get_split(row) == split:
                yield index, row

    def get_split(self, row: dict[str, Any]) -> str:
        assert self.split
        return parse_split_cell(str(row[self.split]), self.split) or str(row[self.split])

    def get_label(self, row: dict[str, Any]) -> Label:
        label = convert_label(row[self.label]) if self.label else None
        return None if label == -1 and self.has_class_names else label  # A `ClassLabel` of -1 is withheld.

    def read_labels(self, read_rows: RowReader, split: str) -> list[Label]:
        return [self.get_label(row) for _, row in self.select_rows(read_rows, [], split)]

    def read_samples(self, read_rows: RowReader, split: str) -> Iterator[Sample]:
        for index, row in self.select_rows(read_rows, [self.image], split):
            name = str(index)
            image = row[self.image]
            if isinstance(image, dict):  # Hugging Face's `Image` holds the bytes, a path, or both.
                name = image["path"] or name
                image = image["bytes"] or Path(image["path"] or "")
            yield Sample(name, image or b"", self.get_label(row))


def read_records(
    name: str,
    data_format: str,
    schema: Schema,
    readers: Mapping[str, RowReader],
    options: DataOptions,
    with_labels: bool,
) -> ImageData:
    """Open the data set `name`, which has this `schema`. `readers` yields the rows of each split."""
    reject_unsupported_options(options, data_format, "image_column", "label_column", "split_column")
    image_column = select_image_column(name, schema, options)
    label_column = select_label_column(name, schema, options) if with_labels else None
    split_candidates = list(filter(is_split_header, schema.columns)) if UNSPLIT in readers else []
    split_column = schema.select_column("split", options.split_column, split_candidates, name)
    columns = SelectedColumns(image_column, label_column, split_column, label_column in schema.class_names)
    if split_column:  # Each split then filters all the rows.
        read_all_rows = partial(concatenate_rows, list(readers.values()))
        readers = dict.fromkeys(map(columns.get_split, read_all_rows([split_column])), read_all_rows)
    splits = {
        split: DataSplit(partial(columns.read_labels, reader, split), partial(columns.read_samples, reader, split))
        for split, reader in readers.items()
    }
    label_source = label_column and f"column {label_column}"
    return ImageData(name, data_format, splits, label_source, schema.class_names.get(label_column or ""))


def select_image_column(name: str, schema: Schema, options: DataOptions) -> str:
    column = schema.select_column("image", options.image_column, schema.image_columns, name)
    if column is None or column not in schema.image_columns:
        name_clause = f" name_clause {column!r}" if column else ""
        raise UserError(
            f"{name} has no column of encoded images{name_clause}. Its columns are {', '.join(schema.columns)}"
        )
    return column


def select_label_column(name: str, schema: Schema, options: DataOptions) -> str | None:
    """Prefer a `ClassLabel` with a label's header, then any column with such a header, then any `ClassLabel`."""
    header_matches = [column for column in schema.columns if match_header(column, LABEL_HEADER)]
    class_label_matches = [column for column in header_matches if column in schema.class_names]
    candidates = class_label_matches or header_matches or list(schema.class_names)
    other_columns = [column for column in schema.columns if column not in schema.image_columns]
    if other_columns and not candidates and options.label_column is None:
        raise UserError(
            f"{name}: no label column among {', '.join(other_columns)}. Pass `--label-column` or `--no-labels`"
        )
    return schema.select_column("label", options.label_column, candidates, name)


def concatenate_rows(readers: list[RowReader], columns: list[str]) -> Iterator[dict[str, Any]]:
    return (row for read_rows in readers for row in read_rows(columns))
