"""Merging the splits and labels from tables with those from directory names."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shuffletruffle.data.readers.directory.image_index import ImageIndex, find_enclosing_split
from shuffletruffle.data.readers.directory.label_table import Labels, LabelTable
from shuffletruffle.data.readers.directory.layout import Annotation, Directory, Layout, read_layout
from shuffletruffle.data.readers.split_names import is_generic
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import FROM_DIRECTORIES, DataOptions

NUMBERED_BATCH = re.compile(r"(?:.*[\W_])?(?:batch|chunk|fold|part|shard)[\W_]*\d+", re.IGNORECASE)


class TableEntry(NamedTuple):
    """The annotation that one row of a table gives to one image."""

    image: str
    annotation: Annotation
    table: Path
    line_number: int

    @property
    def location(self) -> str:
        return f"{self.table}, line {self.line_number}"


@dataclass
class MergedLabels:
    layout: Layout
    sources: list[str] = field(default_factory=list)  # Where the labels came from.
    unused_tables: list[str] = field(default_factory=list)
    class_ids: dict[str, str] = field(default_factory=dict)


def annotate_images(
    root: Directory, tables: list[LabelTable], index: ImageIndex, options: DataOptions, with_labels: bool
) -> MergedLabels:
    """Return the split and label of each image below `root`, from its directories and from `tables`.

    Class directories take precedence over `tables`, unless `options` names a table or its label column.
    """
    layout_error = None
    try:
        merged = MergedLabels(read_layout(root))
    except UserError as error:  # A table may resolve an ambiguous layout, so the error is raised later if none does.
        merged = MergedLabels(create_unlabelled_layout(root))
        layout_error = error
    classes = find_class_directories(merged.layout)
    is_explicit = options.labels is not None or options.label_column is not None
    accept_any_header = is_explicit or not (classes or any(table.has_label_header for table in tables))
    entries: list[TableEntry] = []
    for table in tables:
        needs_labels = with_labels and (
            is_explicit or table.has_label_header or has_unlabelled_image(table, index, merged.layout, classes)
        )
        labels = table.read_labels(classes, accept_any_header=accept_any_header) if needs_labels else None
        entries += read_entries(table, labels, index, root.path)
        if labels:
            merged.sources.append(f"{table.path.name}, column {labels.column_name}")
            merged.class_ids |= labels.class_ids
        elif table.list_other_columns():
            merged.unused_tables.append(table.path.name)
    if layout_error and with_labels and not merged.sources:
        raise layout_error

    directories_take_precedence = bool(classes) and not is_explicit
    table_classes = {entry.annotation.label for entry in entries} - {None}
    if not directories_take_precedence and not table_classes <= classes:
        merged.layout = create_unlabelled_layout(root)
    if merged.layout.classes:
        merged.sources.insert(0, "directory names")
    annotations = merged.layout.annotations
    entries = [entry for entry in entries if entry.image in annotations]
    if directories_take_precedence:
        class_names = match_directories(entries, annotations, classes)
        merged.class_ids |= {directory: label for label, directory in class_names.items() if label.isdecimal()}
    else:
        class_names = merge_case_variants(entries)
    apply_entries(entries, annotations, class_names)
    return merged


def find_class_directories(layout: Layout) -> set[str]:
    """Return the classes in `layout`, except names such as "images" and "batch_1". Empty if fewer than two."""
    classes = {name for name in layout.classes if not (is_generic(name) or NUMBERED_BATCH.fullmatch(name))}
    return classes if len(classes) > 1 else set()


def create_unlabelled_layout(root: Directory) -> Layout:
    return Layout({image: Annotation(find_enclosing_split(image), None) for image in root.walk_images()})


def has_unlabelled_image(table: LabelTable, index: ImageIndex, layout: Layout, classes: set[str]) -> bool:
    images = (image for cell in table.get_column(table.image_column) for image in index.find_images(cell))
    return any(layout.annotations[image].label not in classes for image in images if image in layout.annotations)


def read_entries(table: LabelTable, labels: Labels | None, index: ImageIndex, root: Path) -> Iterator[TableEntry]:
    prefix = "".join(f"{name}/" for name in table.path.parts[len(root.parts) : -1])
    values = labels.values if labels else [None] * len(table.rows)
    for (line_number, cells), split, label in zip(table.rows, table.read_splits(), values, strict=True):
        images = index.find_images(cells[table.image_column])
        if len(images) > 1:  # Prefer those below the table's directory, then those in the row's split and class.
            expected_split = split or find_enclosing_split(f"{table.path.stem}/")
            images = [image for image in images if image.startswith(prefix)] or images
            images = [image for image in images if find_enclosing_split(image) == expected_split] or images
            images = [image for image in images if image.split("/")[-2:-1] == [label]] or images
        if len(images) == 1:
            yield TableEntry(images[0], Annotation(split, label), table.path, line_number)
        elif labels or split:
            raise UserError(
                f"{table.path}, line {line_number}: {cells[table.image_column]!r} could be {images[0]} or {images[1]}. "
                "Write its path instead"
            )


def apply_entries(entries: list[TableEntry], annotations: dict[str, Annotation], class_names: dict[str, str]) -> None:
    """Update `annotations` from `entries`, whose labels `class_names` maps to classes. Conflicting entries raise."""
    first_values: dict[tuple[str, str], tuple[str, TableEntry]] = {}
    for entry in entries:
        split, label = entry.annotation
        label = label and class_names.get(label, label)
        for kind, value in (("class", label), ("split", split)):
            if not value:
                continue
            first_value, first_entry = first_values.setdefault((entry.image, kind), (value, entry))
            if first_value != value:
                raise UserError(
                    f"{entry.image} has the {kind} {first_value!r} in {first_entry.location}, and {value!r} in "
                    f"{entry.location}. Remove a row, or choose one table with `--labels`"
                )
        previous = annotations[entry.image]
        annotations[entry.image] = Annotation(split or previous.split, label or previous.label)


def merge_case_variants(entries: list[TableEntry]) -> dict[str, str]:
    """Map labels that differ only in case to their most common spelling. Single letters stay distinct."""
    counts = Counter(label for entry in entries if (label := entry.annotation.label) and len(label) > 1)
    most_common_spellings = {label.casefold(): label for label, _ in reversed(counts.most_common())}
    return {label: most_common_spellings[label.casefold()] for label in counts}


def match_directories(
    entries: list[TableEntry], annotations: dict[str, Annotation], classes: set[str]
) -> dict[str, str]:
    """Map each label in `entries` to the class directory of its images, such as "0" to "cat"."""
    directories: dict[str, str] = {}
    for entry in entries:
        directory = annotations[entry.image].label
        label = entry.annotation.label
        if not (directory and label):
            continue
        expected_directory = directories.setdefault(label, label if label in classes else directory)
        if directory != expected_directory:
            raise UserError(
                f"{entry.location} gives {entry.image} the class {label!r}, which its directory contradicts. "
                f"Pass `--labels {entry.table}` or `--labels {FROM_DIRECTORIES}`"
            )
    return directories
