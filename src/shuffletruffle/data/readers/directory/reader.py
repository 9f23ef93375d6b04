"""Listing a directory's images with their splits and labels, without decoding any."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from shuffletruffle.data.directory_walk import normalize_file_name, walk_directory
from shuffletruffle.data.loading import Sample, is_image_name
from shuffletruffle.data.readers.directory.image_index import ImageIndex
from shuffletruffle.data.readers.directory.label_table import CUB_SPLITS, LabelTable, open_label_table
from shuffletruffle.data.readers.directory.layout import Directory, Layout
from shuffletruffle.data.readers.directory.merging import annotate_images
from shuffletruffle.data.readers.image_data import UNSPLIT, DataSplit, Exclusion, ImageData, reject_unsupported_options
from shuffletruffle.data.readers.split_names import find_split
from shuffletruffle.data.tables import UnknownEncodingError, read_table
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import FROM_DIRECTORIES, DataOptions

PREDICTION_TABLES = re.compile("submission|prediction", re.IGNORECASE)  # Their labels are not ground truth.


@dataclass
class Listing:
    """The files below the directory `root`, keyed by their relative paths."""

    root: Directory
    images: dict[str, Path] = field(default_factory=dict)
    other_files: dict[str, Path] = field(default_factory=dict)


def list_directory(path: Path) -> Listing:
    """Walk `path`, and return its directory tree, its images and its other files."""
    listing = Listing(Directory(path, path.name))
    directories = {path: listing.root}
    for entry, is_directory in walk_directory(path):
        name = normalize_file_name("/".join(entry.parts[len(path.parts) :]))
        if is_directory:
            directories[entry] = Directory(entry, normalize_file_name(entry.name))
        elif is_image_name(name):
            if listing.images.setdefault(name, entry) != entry:
                raise UserError(f"two files are named {name}, in different Unicode forms. Rename one")
            directories[entry.parent].images.append(name)
        else:
            listing.other_files[name] = entry
    for directory in reversed(list(directories.values())[1:]):  # Children before their parents.
        parent = directories[directory.path.parent]
        siblings = parent.children if directory.images or directory.children else parent.empty_children
        siblings.insert(0, directory)
    return listing


def read_directory(listing: Listing, options: DataOptions, *, with_labels: bool = True) -> ImageData:
    """Give the images in `listing` their splits and labels, from directory names, tables and `options`."""
    tables, index = open_tables(listing, options)
    merged_labels = annotate_images(listing.root, tables, index, options, with_labels)
    layout = merged_labels.layout
    root = listing.root.path
    empty_classes = [normalize_file_name(str(directory.path.relative_to(root))) for directory in layout.empty_classes]
    return ImageData(
        root.resolve().name,
        "directory",
        create_splits(listing, layout),
        label_source="; ".join(merged_labels.sources) or None,
        class_ids=merged_labels.class_ids,
        exclusions=list_exclusions(listing, layout, tables),
        unused_tables=merged_labels.unused_tables,
        empty_classes=empty_classes,
    )


def create_splits(listing: Listing, layout: Layout) -> dict[str, DataSplit]:
    default_split = "train" if any(annotation.split for annotation in layout.annotations.values()) else UNSPLIT
    samples_by_split = defaultdict(list)
    for name, path in listing.images.items():
        if annotation := layout.annotations.get(name):
            samples_by_split[annotation.split or default_split].append(Sample(name, path, annotation.label))
    return {split: create_split(samples) for split, samples in samples_by_split.items()}


def create_split(samples: list[Sample]) -> DataSplit:
    return DataSplit(lambda: [sample.label for sample in samples], lambda: iter(samples))


def list_exclusions(listing: Listing, layout: Layout, tables: list[LabelTable]) -> list[Exclusion]:
    unassigned_images = [name for name in listing.images if name not in layout.annotations]
    exclusions = [Exclusion("image", "outside the splits", unassigned_images)]
    for table in tables:
        lines = [f"line {row.line_number}" for row in table.unmatched_rows]
        exclusions.append(Exclusion("row", f"no such image, in {table.path.name}", lines))
    table_paths = {table.path.resolve() for table in tables}
    other_files = [
        name for name, path in listing.other_files.items() if not tables or path.resolve() not in table_paths
    ]
    exclusions.append(Exclusion("file", "neither an image nor a table of these images", other_files))
    return [exclusion for exclusion in exclusions if exclusion.names]


def is_table_name(name: str) -> bool:
    """Return whether `name` is a CSV or TSV file, or a text file named for a split, such as Food-101's test.txt."""
    stem, _, suffix = name.casefold().rpartition(".")
    is_split_list = suffix == "txt" and (find_split(stem) is not None or name == CUB_SPLITS)
    return (suffix in ("csv", "tsv") or is_split_list) and not PREDICTION_TABLES.search(name)


def open_tables(listing: Listing, options: DataOptions) -> tuple[list[LabelTable], ImageIndex]:
    """Return the tables that refer to the images in `listing`, and the index that resolves their cells."""
    if options.labels == FROM_DIRECTORIES:
        paths = []
    elif options.labels:
        paths = [locate_table(options.labels, listing.root.path)]
    else:
        paths = [path for path in listing.other_files.values() if is_table_name(path.name)]
    index = ImageIndex(listing.images if paths else [])
    tables = []
    for path in paths:
        try:
            if table := open_label_table(path, index, options):
                tables.append(table)
        except UnknownEncodingError:
            if options.labels or can_refer_to_images(path, index):
                raise
    if options.labels and paths and not tables:
        raise UserError(f"no column of {paths[0]} names the images in {listing.root.path}")
    if not tables:
        reject_unsupported_options(options, "a directory without a table of its images", "labels")
    return tables, index


def can_refer_to_images(path: Path, index: ImageIndex) -> bool:
    """Return whether the ASCII cells of the table `path`, whose encoding is unknown, name any image."""
    cells = (cell for row in read_table(path, "latin-1") for cell in row.cells)
    return any(is_image_name(cell) or index.find_images(cell) for cell in cells)


def locate_table(name: str, root: Path) -> Path:
    """Resolve `name` against the data's `root` or the working directory. Only one of the two may exist."""
    paths = {path.resolve(): path for path in (Path(name), root / name) if path.is_file()}
    if len(paths) != 1:
        problem = f"could be {name} or {root / name}. Give its absolute path" if paths else "does not exist"
        raise UserError(f"the `--labels` file {name} {problem}")
    return next(iter(paths.values()))
