"""WebDataset shards: tar files in which consecutive members with one base name form a sample."""

import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from shuffletruffle.data.directory_walk import is_visible, normalize_file_name
from shuffletruffle.data.loading import Label, Sample, is_image_name
from shuffletruffle.data.readers.arrays import convert_label
from shuffletruffle.data.readers.columns import LABEL_HEADER, choose_column, match_header
from shuffletruffle.data.readers.image_data import DataSplit, ImageData, reject_unsupported_options
from shuffletruffle.errors import UserError
from shuffletruffle.params.data import DataOptions

MAX_MEMBER_BYTES = 2**30


class Member(NamedTuple):
    key: str
    extension: str
    content: bytes


def read_webdataset(name: str, shards: dict[str, list[Path]], options: DataOptions, with_labels: bool) -> ImageData:
    """Open the data set `name` from the tar files `shards`, by split.

    A column in `options` is a member's extension, or a field of the sample's `.json` member.
    """
    reject_unsupported_options(options, "WebDataset shards", "image_column", "label_column")

    def read_labels(paths: list[Path]) -> list[Label]:
        samples = list(read_samples(paths, options, with_labels, with_images=False))
        has_directories = len({sample.name.rpartition("/")[0] for sample in samples}) > len(paths)
        if with_labels and has_directories and all(sample.label is None for sample in samples):
            raise UserError(f"{paths[0]} holds directories of images and no labels. Unpack it, or pass `--no-labels`")
        return [sample.label for sample in samples]

    splits = {
        split: DataSplit(partial(read_labels, paths), partial(read_samples, paths, options, with_labels))
        for split, paths in shards.items()
    }
    return ImageData(name, "WebDataset shards", splits, f"member {options.label_column or 'cls, or field of json'}")


def read_samples(
    paths: list[Path], options: DataOptions, with_labels: bool, *, with_images: bool = True
) -> Iterator[Sample]:
    for path in paths:
        members = read_members(path, lambda name: with_images or not is_image_name(name))
        for key, group in groupby(members, key=lambda member: member.key):
            fields = {member.extension: member.content for member in group}
            origin = f"{path}, sample {key}"
            image = select_image(fields, options.image_column, origin)
            if image is not None:
                label = read_label(fields, options.label_column, origin) if with_labels else None
                yield Sample(f"{path.name}:{key}", image, label)


def select_image(fields: dict[str, bytes], column: str | int | None, origin: str) -> bytes | None:
    """Return the image among a sample's `fields`, which are keyed by extension. None if it has no image."""
    extensions = list(fields)
    candidates = [index for index, extension in enumerate(extensions) if is_image_name(f".{extension}")]
    if not candidates:
        if "cls" in fields:
            raise UserError(f"{origin} has a label and no adjacent image. Write the shard with sorted members")
        return None
    index = choose_column("image", column, candidates, extensions, origin)
    return None if index is None else fields[extensions[index]]


def read_label(fields: dict[str, bytes], column: str | int | None, origin: str) -> Label:
    try:
        if (extension := str(column or "cls")) in fields:
            text = fields[extension].decode().strip()
            return convert_label(int(text) if text.removeprefix("-").isdecimal() else text)
        metadata = dict(json.loads(fields.get("json", "{}")))
    except (ValueError, TypeError) as error:
        raise UserError(f"{origin}: its label is corrupt: {error}") from error
    names = [*metadata, *fields]
    candidates = [index for index, name in enumerate(metadata) if match_header(name, LABEL_HEADER)]
    index = choose_column("label", column, candidates, names, origin)
    return None if index is None else convert_label(metadata.get(names[index]))


def read_members(path: Path, needs_content: Callable[[str], bool]) -> Iterator[Member]:
    """Yield the visible files in the tar file `path`. The content is empty unless `needs_content(name)`."""
    try:
        with tarfile.open(path) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # tarfile would cache every header.
                directory, separator, name = normalize_file_name(member.name).rpartition("/")
                if member.size > MAX_MEMBER_BYTES:
                    raise UserError(f"{path}: {name} is larger than the limit, {MAX_MEMBER_BYTES // 2**30} GiB")
                if member.isfile() and is_visible(name) and (file := tar.extractfile(member)):
                    stem, _, extension = name.partition(".")
                    yield Member(directory + separator + stem, extension, file.read() if needs_content(name) else b"")
            assert tar.fileobj
            tar.fileobj.seek(tar.offset)
            # tarfile raises no error for a file that is truncated between two members.
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end-of-archive marker")
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a valid tar file: {str(error).splitlines()[0]}") from error
