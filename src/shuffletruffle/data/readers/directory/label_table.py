"""Parsing a table whose rows refer to images: detecting its header and its image, label and split columns."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from shuffletruffle.data.loading import is_image_name
from shuffletruffle.data.readers.columns import (
    BOOLEANS,
    LABEL_HEADER,
    POSSIBLE_SPLIT_HEADER,
    choose_column,
    is_split_header,
    match_header,
    parse_split_cell,
)
from shuffletruffle.data.readers.directory.image_index import ImageIndex
from shuffletruffle.data.readers.split_names import find_split, parse_split
from shuffletruffle.data.tables import SAMPLE_ROW_COUNT, Row, read_table
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

CUB_SPLITS = "train_test_split.txt"
IMAGE_HEADER = r"(?:image|img|file|photo|picture)?(?:name|path|id)?"
ROW_INDEX_HEADERS = ("", "index", "Unnamed: 0")  # As pandas writes them.
PATH_AND_LABEL = re.compile(r"(.+?\.\w{3,4}|.+) +(.+)")  # Splits after a file's suffix, or else at the last space.
MISSING_LABELS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null"}
WHOLE_NUMBER = re.compile(r"-?\d+[.,]00?|-?\d(?:[.,]\d+)?[eE]\+\d\d?")  # Not 10,000, which is ambiguous.


class Labels(NamedTuple):
    column_name: str
    values: list[str | None]  # One for each row.
    class_ids: dict[str, str]  # By class name.


@dataclass(frozen=True)
class LabelTable:
    """A parsed table that refers to images. Columns are identified by their index in `header`."""

    path: Path
    header: list[str]  # Blank where the file has none.
    rows: list[Row]  # The rows whose image exists.
    unmatched_rows: list[Row]
    image_column: int
    options: DataOptions

    @property
    def has_label_header(self) -> bool:
        return any(map(self.is_label_header, range(len(self.header))))

    def is_label_header(self, index: int) -> bool:
        """Return whether column `index` is named like a label. "y" is not, if a non-image column is named "x"."""
        names = [name.casefold() for column, name in enumerate(self.header) if column != self.image_column]
        is_coordinate = self.header[index].casefold() == "y" and "x" in names
        return match_header(self.header[index], LABEL_HEADER) and not is_coordinate

    def get_column(self, index: int) -> list[str]:
        """Return the cell at `index` of each row."""
        return [row.cells[index] for row in self.rows]

    @cached_property
    def split_column(self) -> int | None:
        def is_split_column(index: int) -> bool:
            name = self.header[index]
            cells = set(self.get_column(index)) - {""}
            if is_split_header(name):
                return True
            if match_header(name, POSSIBLE_SPLIT_HEADER):
                return any(map(find_split, cells))
            return len(cells) > 1 and all(map(parse_split, cells)) and not match_header(name, LABEL_HEADER)

        candidates = [
            index for index in range(len(self.header)) if index != self.image_column and is_split_column(index)
        ]
        return choose_column("split", self.options.split_column, candidates, self.header, str(self.path))

    def read_splits(self) -> Iterator[str | None]:
        """Yield the split of each row, from the split column or else from the table's file name."""
        index = self.split_column
        file_split = find_split(self.path.stem)
        default_split = None if file_split == "train" else file_split  # A train.csv may also list the images of val/.
        has_custom_splits = index is not None and not any(
            parse_split_cell(cell, self.header[index]) for cell in self.get_column(index)
        )
        for line_number, cells in self.rows:
            if index is None or not cells[index]:
                yield default_split
            elif has_custom_splits:  # Such as fold numbers.
                yield cells[index]
            elif split := parse_split_cell(cells[index], self.header[index]):
                yield split
            else:
                raise UserError(f"{self.path}, line {line_number}: {cells[index]!r} is not train, val or test")

    def list_other_columns(self) -> list[int]:
        """Return the non-empty columns, except those of the image, the split and the row index."""
        reserved = [self.image_column, self.split_column]
        reserved += [index for index, name in enumerate(self.header) if any(self.header) and name in ROW_INDEX_HEADERS]
        return [index for index in range(len(self.header)) if index not in reserved and any(self.get_column(index))]

    def read_labels(self, classes: Collection[str], *, accept_any_header: bool) -> Labels | None:
        """Return the labels in the column with a label's header, or else in one whose values are among `classes`.

        If there is neither, `accept_any_header` falls back to one-hot columns, and then to the only other column.
        """
        other_columns = self.list_other_columns()
        candidates = self.select_label_headers(other_columns)
        if not candidates and self.options.label_column is None:
            if classes:
                candidates = [index for index in other_columns if {*self.parse_labels(index)} <= {*classes, None}]
            if not candidates and accept_any_header:
                if one_hot_labels := self.read_one_hot_labels(other_columns):
                    return one_hot_labels
                candidates = [index for index in other_columns if not self.has_only_numbers(index)] or other_columns
        index = choose_column("label", self.options.label_column, candidates, self.header, str(self.path))
        if index is None:
            return None
        return Labels(self.header[index] or str(index + 1), self.parse_labels(index), self.find_class_ids(index))

    def find_class_ids(self, name_column: int) -> dict[str, str]:
        """Map the class names in `name_column` to the numbers in another label column, such as `class_id`."""
        for index in filter(self.is_label_header, range(len(self.header))):
            if index != name_column and all(map(str.isdecimal, self.get_column(index))):
                return dict(zip(self.get_column(name_column), self.get_column(index), strict=True))
        return {}

    def select_label_headers(self, indices: list[int]) -> list[int]:
        """Return the label columns among `indices`. Of equivalent ones (`class_id`, `class_name`), prefer names."""
        matches = [index for index in indices if self.is_label_header(index)]
        columns = list(map(self.get_column, matches))
        distinct_row_count = len(set(zip(*columns, strict=True)))
        if matches and all(len(set(column)) == distinct_row_count for column in columns):
            return [min(matches, key=lambda index: self.rows[0].cells[index].isdecimal())]
        return [index for index in matches if self.header[index].casefold() == "label"] or matches

    def has_only_numbers(self, index: int) -> bool:
        """Return whether column `index` looks like row numbers or, in a table without a header, box coordinates."""
        cells = self.get_column(index)
        return all(map(str.isdecimal, cells)) and (len(set(cells)) == len(cells) or not any(self.header))

    def parse_labels(self, index: int) -> list[str | None]:
        cells = self.get_column(index)
        if self.header[index] == "PredictionString":  # Kaggle's ImageNet: a class, then its boxes.
            cells = [cell.partition(" ")[0] for cell in cells]
        parsed = {cell: parse_label(cell) for cell in set(cells)}
        return [parsed[cell] for cell in cells]

    def read_one_hot_labels(self, indices: list[int]) -> Labels | None:
        is_boolean = all(cell.casefold() in BOOLEANS for index in indices for cell in self.get_column(index))
        if len(indices) < 2 or not is_boolean or not all(self.header[index] for index in indices):
            return None
        labels = []
        for line_number, cells in self.rows:
            names = [self.header[index] for index in indices if BOOLEANS[cells[index].casefold()]]
            if len(names) > 1:
                raise UserError(f"{self.path}, line {line_number} marks {' and '.join(names)}. An image has one class")
            labels.append(names[0] if names else None)
        return Labels("one-hot", labels, {})


def parse_label(cell: str) -> str | None:
    name = unicodedata.normalize("NFKC", cell).strip("\0 ")
    if WHOLE_NUMBER.fullmatch(name) and (number := float(name.replace(",", "."))).is_integer():
        return str(int(number))  # A column with a blank in it is often saved as 1.0, 2.0.
    return None if name.casefold() in MISSING_LABELS else name


def open_label_table(path: Path, index: ImageIndex, options: DataOptions) -> LabelTable | None:
    """Parse the table `path` with `options`, or return None if no column refers to the images in `index`."""
    rows = read_rows(path, index, options.encoding)
    scores = [score_image_column(rows, column, index) for column in range(len(rows[0].cells) if rows else 0)]
    if not any(map(any, scores)):
        return None
    candidates = [column for column, score in enumerate(scores) if score == max(scores)]
    header_row = find_header(rows, candidates[0], index)
    header = header_row.cells
    header_matches = [column for column in candidates if header[column] and match_header(header[column], IMAGE_HEADER)]
    column = choose_column("image", options.image_column, header_matches or candidates, header, str(path))
    assert column is not None
    body = [
        row for row in rows if row.line_number > header_row.line_number and row.cells[column] and row.cells != header
    ]
    matched_rows: list[Row] = []
    unmatched_rows: list[Row] = []
    for row in body:
        (matched_rows if index.find_images(row.cells[column]) else unmatched_rows).append(row)
    return LabelTable(path, header, matched_rows, unmatched_rows, column, options) if matched_rows else None


def read_rows(path: Path, index: ImageIndex, encoding: str | None) -> list[Row]:
    """Read the table `path`. Lines of the form `image label` are split into two cells."""
    if path.name == CUB_SPLITS:
        return read_cub_splits(path, encoding)
    rows = read_table(path, encoding)
    if rows and len(rows[0].cells) == 1 and not any(index.find_images(row.cells[0]) for row in rows):
        matches = ((row.line_number, PATH_AND_LABEL.fullmatch(row.cells[0])) for row in rows)
        return [Row(line_number, list(match.groups())) for line_number, match in matches if match]
    return rows


def read_cub_splits(path: Path, encoding: str | None) -> list[Row]:
    """Join CUB-200's `id is_training` lines in `path` with the `id path` lines of its images.txt."""
    flag_rows = read_table(path, encoding)
    image_paths = {}
    for row in read_table(path.with_name("images.txt"), encoding):
        image_id, _, image_path = row.cells[0].partition(" ")
        image_paths[image_id] = image_path
    rows = [Row(0, ["image", "is_train"])]
    for line_number, cells in flag_rows:
        image_id, _, flag = cells[0].partition(" ")
        rows.append(Row(line_number, [image_paths.get(image_id, image_id), flag]))
    return rows


def score_image_column(rows: list[Row], column: int, index: ImageIndex) -> tuple[int, int]:
    """Count the file names in `column`, then all its matches: row numbers and labels can match a stem by chance."""
    matches = {row.cells[column] for row in rows[:SAMPLE_ROW_COUNT] if index.find_images(row.cells[column])}
    is_row_index = rows[0].cells[column] in ROW_INDEX_HEADERS and len(rows[0].cells) > 2
    return sum(map(is_image_name, matches)), 0 if is_row_index else len(matches)


def find_header(rows: list[Row], image_column: int, index: ImageIndex) -> Row:
    """Return the row with the most non-empty cells above the first image. A title or a comment has fewer."""
    first_match = next(position for position, row in enumerate(rows) if index.find_images(row.cells[image_column]))
    candidates = [row for row in rows[:first_match] if not is_image_name(row.cells[image_column])]
    blank_header = Row(-1, [""] * len(rows[0].cells))
    return max(candidates, key=lambda row: sum(map(bool, row.cells)), default=blank_header)
