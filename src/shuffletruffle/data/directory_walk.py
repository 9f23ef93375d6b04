"""Listing the input files below a directory, and hashing that listing to detect changes."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from shuffletruffle.files import MANIFEST_PATTERN, hash_json, read_json

NON_INPUT_WRITERS = ["audit", "model", "solver"]  # The files in these output manifests are never input data.
SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def hash_directory_state(root: Path) -> str:
    """Return a digest of the relative path, size and modification time of every input file in `root`."""
    if not root.is_dir():
        return hash_json(get_size_and_mtime(root))
    entries = [
        (path.relative_to(root).as_posix(), is_directory or get_size_and_mtime(path))
        for path, is_directory in walk_directory(root)
    ]
    return hash_json(entries)


def walk_directory(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[Path, bool]]:
    """Yield `(path, is_directory)` for each entry below `directory` by name, except hidden files and outputs.

    Symbolic links are followed, unless their target contains one of the resolved `ancestors`.
    """
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):
        return
    names = os.listdir(directory)  # noqa: PTH208
    output_names = list_output_files(directory)
    for name in sorted(names, key=normalize_file_name):
        if not is_visible(name) or name in output_names:
            continue
        path = directory / name
        if not path.is_dir():
            yield path, False
        elif not has_only_outputs(path):
            yield path, True
            yield from walk_directory(path, (*ancestors, resolved_directory))


def is_visible(name: str) -> bool:
    """Return whether the file `name` is neither hidden nor an operating system's metadata."""
    return not name.startswith(".") and name.lower() not in SYSTEM_FILE_NAMES


def normalize_file_name(name: str) -> str:
    """Return `name` with undecodable bytes escaped, and in NFC form, since macOS decomposes accented letters."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def list_output_files(directory: Path) -> set[str]:
    """Return the names in `directory` that the manifests of `NON_INPUT_WRITERS` list."""
    names: set[str] = set()
    for writer in NON_INPUT_WRITERS:
        manifest = directory / MANIFEST_PATTERN.replace("*", writer)
        if manifest.is_file():
            names.update(name.partition("/")[0] for name in read_json(manifest)["files"])
    return names


def has_only_outputs(directory: Path) -> bool:
    output_names = list_output_files(directory)
    return bool(output_names) and output_names >= set(filter(is_visible, os.listdir(directory)))  # noqa: PTH208


def get_size_and_mtime(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:  # The file is missing, or is a broken link.
        return None
    return status.st_size, status.st_mtime_ns
