"""Writing an output directory atomically, replacing only the files that its own manifest lists."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shuffletruffle.errors import UserError
from shuffletruffle.files import (
    MANIFEST_PATTERN,
    compute_sha256,
    generate_staging_path,
    list_files,
    read_json,
    remove_abandoned_staging,
    write_json,
)
from shuffletruffle.migrations.outputs import list_legacy_files
from shuffletruffle.signals import defer_signals

Checksums = dict[str, str]  # SHA-256 by path, relative to the output directory.


@dataclass(frozen=True)
class OutputDirectory:
    """The directory `path`, in which a manifest lists the files that `writer` wrote.

    `writer` names a kind of output, such as "audit". It owns a listed file for as long as the checksum matches.
    """

    path: Path
    writer: str

    @property
    def manifest_name(self) -> str:
        return MANIFEST_PATTERN.replace("*", self.writer)

    def read_manifest(self) -> Checksums:
        """Return the checksums in the manifest or, without one, those of an older release's output."""
        manifest = self.path / self.manifest_name
        if manifest.exists():
            return dict(read_json(manifest)["files"])
        return {name: compute_sha256(self.path / name) for name in list_legacy_files(self.path, self.writer)}

    def list_owned_files(self) -> Checksums:
        """Return the manifest's entries that are unmodified, and are not reached through `..` or a symlink."""
        root = self.path.resolve()
        return {
            name: checksum
            for name, checksum in self.read_manifest().items()
            if (root / name).resolve() == root / name and has_checksum(root / name, checksum)
        }

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise a `UserError` if the files `names` could not be written. Call it before any expensive work."""
        ancestor = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise UserError(f"cannot write {self.path}: {ancestor} is not a writable directory")
        owned = self.list_owned_files()
        self.reject_conflicts(name for name in names if name not in owned)
        if owned and not (self.path / self.manifest_name).exists():
            # A legacy output has no manifest. Adding one stops image readers from taking its files as inputs.
            write_json(self.path / self.manifest_name, {"files": owned})

    def reject_conflicts(self, names: Iterable[str]) -> None:
        for name in names:
            if conflict := self.find_conflict(name):
                raise UserError(
                    f"{conflict} exists, and was modified or not written by this command. "
                    "Nothing was changed. Move it, or choose another output directory"
                )

    def find_conflict(self, name: str) -> Path | None:
        """Return the existing path, if any, that prevents creating the file `name`."""
        for parent in Path(name).parents:
            if is_non_directory(self.path / parent):
                return self.path / parent
        return self.path / name if os.path.lexists(self.path / name) else None

    @contextmanager
    def write(self, *, keep_previous: bool = False, with_manifest: bool = True) -> Iterator[Path]:
        """Yield an empty staging directory, whose files replace the previous run's if the block succeeds.

        With `keep_previous`, the previous run's files stay unless the new run has a file of the same name.
        Without `with_manifest`, no manifest is written, so a later run does not own the new files.
        """
        self.check_writable([])
        root = self.path.resolve()
        # If `root` cannot be renamed, the staging directory goes inside it instead of next to it.
        sibling = root if can_rename(root) else root / self.writer
        remove_abandoned_staging(sibling)
        staging = generate_staging_path(sibling)
        staging.mkdir(parents=True)
        try:
            yield staging
            self.commit_files(staging, keep_previous, with_manifest)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def commit_files(self, staging: Path, keep_previous: bool, with_manifest: bool) -> None:
        """Move the files in `staging` into the output directory, by one rename if it holds no other files."""
        root = self.path.resolve()
        owned = self.list_owned_files()
        staged = {}
        for name, file in list_files(staging).items():
            checksum = compute_sha256(file)
            if name not in owned and has_checksum(root / name, checksum):
                file.unlink()  # An identical existing file is not a conflict, and is not added to the manifest.
            else:
                staged[name] = checksum
        self.reject_conflicts(name for name in staged if name not in owned)
        retained = {name: owned[name] for name in owned.keys() - staged.keys()} if keep_previous else {}
        obsolete = owned.keys() - retained.keys()
        if with_manifest:
            write_json(staging / self.manifest_name, {"files": dict(sorted((retained | staged).items()))})
        with defer_signals():
            if staging.parent != root and contains_only(root, {*obsolete, self.manifest_name}):
                replace_directory(root, staging)
            else:
                replace_files(root, staging, obsolete, [self.manifest_name, *staged] if with_manifest else staged)


def has_checksum(path: Path, checksum: str) -> bool:
    return path.is_file() and compute_sha256(path) == checksum


def is_non_directory(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def can_rename(directory: Path) -> bool:
    if not directory.exists():
        return True
    return os.access(directory.parent, os.W_OK) and not (directory.is_mount() or Path.cwd().is_relative_to(directory))


def contains_only(directory: Path, names: set[str]) -> bool:
    expected = {directory / path for name in names for path in (Path(name), *Path(name).parents)}
    return all(path in expected for path in directory.rglob("*"))


def replace_directory(directory: Path, staging: Path) -> None:
    if not directory.exists():
        staging.rename(directory)
        return
    shutil.copymode(directory, staging)
    previous = directory.rename(generate_staging_path(directory))
    staging.rename(directory)
    shutil.rmtree(previous)


def replace_files(directory: Path, staging: Path, obsolete: Iterable[str], names: Iterable[str]) -> None:
    """Move `names` from `staging` into `directory` one by one. `obsolete` is deleted first, so two runs never mix."""
    for name in obsolete:
        (directory / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (directory / parent).rmdir()
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(directory / name)
