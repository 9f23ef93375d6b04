"""Detecting the format of the data at a path or glob pattern, and opening it with that format's reader."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

from shuffletruffle.data.readers.directory.reader import list_directory, read_directory
from shuffletruffle.data.readers.huggingface import is_huggingface_directory, load_from_disk, read_huggingface
from shuffletruffle.data.readers.image_data import UNSPLIT, ImageData, format_examples
from shuffletruffle.data.readers.npz import read_npz
from shuffletruffle.data.readers.split_names import find_split
from shuffletruffle.data.readers.webdataset import read_webdataset
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

FORMATS_BY_SUFFIX = {".npz": "npz", ".parquet": "parquet", ".tar": "tar", ".tar.gz": "tar", ".tgz": "tar"}
FILE_FORMS = (
    "a directory of images, an .npz file, or parquet files or WebDataset tar shards (a file, directory or glob)"
)
BRACE_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
MAX_SHARD_COUNT = 100_000


class UnknownDataError(UserError):
    """No reader supports the data. The caller appends the formats that it accepts to the message."""


def open_path(path: Path, options: DataOptions, *, with_labels: bool = True) -> ImageData:
    """Open the directory, file or glob pattern `path` with `options`. `with_labels=False` skips label columns."""
    if path.is_dir():
        return open_directory(path, options, with_labels)
    files = [path] if path.exists() else expand_pattern(str(path))
    if not files:
        raise UnknownDataError(f"{path} does not exist")
    root = Path(os.path.commonpath([file.parent for file in files]))
    return open_files(files, root, path, options, with_labels)


def open_directory(path: Path, options: DataOptions, with_labels: bool) -> ImageData:
    if is_huggingface_directory(path):
        return read_huggingface(path.resolve().name, load_from_disk(path), options, with_labels)
    listing = list_directory(path)
    data_files = [file for file in listing.other_files.values() if get_format(file)]
    if not listing.images and data_files:
        return open_files(data_files, path, path.resolve(), options, with_labels)
    if not listing.images:
        examples = f", only {format_examples(listing.other_files)}" if listing.other_files else ""
        raise UnknownDataError(f"{path} holds no images{examples}")
    if any(get_format(file) == "parquet" for file in data_files) and len(listing.images) == 1:
        raise UserError(f"{path} holds both an image and parquet files. Give the parquet files' directory or a glob")
    return read_directory(listing, options, with_labels=with_labels)


def open_files(files: list[Path], root: Path, path: Path, options: DataOptions, with_labels: bool) -> ImageData:
    """Open `files`, which the user's `path` expanded to. Split names are searched only below `root`."""
    formats = set(map(get_format, files))
    if formats == {"npz"} and len(files) == 1:
        return read_npz(files[0], options, with_labels)
    if formats == {"tar"}:
        return read_webdataset(path.name, group_shards(files, root), options, with_labels)
    if formats == {"parquet"}:
        # The benchmarks import this module on Python 3.12 without pyarrow.
        from shuffletruffle.data.readers.parquet import read_parquet

        return read_parquet(path.name, group_shards(files, root), options, with_labels)
    raise UnknownDataError(
        f"{path} is not one data set of a known format: {format_examples(file.name for file in files)}"
    )


def get_format(file: Path) -> str | None:
    return next((name for suffix, name in FORMATS_BY_SUFFIX.items() if file.name.lower().endswith(suffix)), None)


def expand_pattern(pattern: str) -> list[Path]:
    """Return the files that the glob `pattern` matches. In a range, as in `val-{000..063}.tar`, all must exist."""
    if not (match := BRACE_RANGE.search(pattern)):
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207
    numbers = range(int(match[1]), int(match[2]) + 1)
    if len(numbers) > MAX_SHARD_COUNT:
        raise UserError(f"{pattern} names more than {MAX_SHARD_COUNT:,} shards, which is the limit")
    paths = [Path(pattern.replace(match[0], str(number).zfill(len(match[1])))) for number in numbers]
    for path in paths:
        if not path.is_file():
            raise UserError(f"the shard {path} does not exist")
    return paths


def group_shards(paths: list[Path], root: Path) -> dict[str, list[Path]]:
    """Group `paths` by the split in the file name, or else in the nearest directory name below `root`."""
    groups = defaultdict(list)
    for path in paths:
        names = reversed(path.relative_to(root).with_suffix("").parts)
        groups[next(filter(None, map(find_split, names)), UNSPLIT)].append(path)
    if UNSPLIT in groups and len(groups) > 1:
        groups["other"] = groups.pop(UNSPLIT)
    for split, shards in groups.items():
        directories = sorted({shard.parent for shard in shards})
        if len(directories) > 1 and split != UNSPLIT:
            raise UserError(f"the {split} split is in both {directories[0]} and {directories[1]}. Give one")
    return dict(groups)
