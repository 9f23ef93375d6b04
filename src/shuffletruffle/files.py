"""Atomic file writes, directory listings and checksums."""

import glob
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from shuffletruffle.errors import UserError

CORRUPTION_ADVICE = (
    "`dvc checkout --force` restores a stage's outputs, and `shuffletruffle remove` deletes a stored model"
)
MANIFEST_PATTERN = ".shuffletruffle-*.json"  # See `OutputDirectory`.
STAGING_EXPIRY_SECONDS = 3600
MAX_STAGING_PREFIX_LENGTH = 50  # Keeps a staging name within the file system's limit.
FileMap = dict[str, Path]  # A directory's content, wherever it is stored: the file for each relative POSIX path.


def generate_staging_path(path: Path) -> Path:
    """Return a unique hidden path in the same directory as `path`. Nothing is created."""
    return path.with_name(f".{path.name[:MAX_STAGING_PREFIX_LENGTH]}.{uuid.uuid4().hex[:8]}.partial")


def remove_abandoned_staging(path: Path) -> None:
    """Delete the staging directories of `path` that killed processes left behind."""
    pattern = f".{glob.escape(path.name[:MAX_STAGING_PREFIX_LENGTH])}.{'[0-9a-f]' * 8}.partial"
    for staging in path.parent.glob(pattern):
        with suppress(OSError):
            if time.time() > staging.stat().st_mtime + STAGING_EXPIRY_SECONDS:
                shutil.rmtree(staging)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a binary file that appears at `path` complete or not at all, even after a kill or on a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = generate_staging_path(path)
    try:
        with staging.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        staging.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON. NaN and infinity are errors."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the JSON value in `path`, or raise a `UserError` if it cannot be parsed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is corrupt: {error}. {CORRUPTION_ADVICE}") from error


def require_supported_format(path: Path, version: object, max_version: int) -> None:
    """Raise a `UserError` unless the format `version` of the file `path` is from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise UserError(
            f"{path} has format {version}, and this release reads up to {max_version}. Upgrade shuffletruffle"
        )


def list_files(directory: Path) -> FileMap:
    """Return the files below `directory` in sorted order, except output manifests."""
    files = (file for file in sorted(directory.rglob("*")) if file.is_file() and not file.match(MANIFEST_PATTERN))
    return {file.relative_to(directory).as_posix(): file for file in files}


def copy_files(files: FileMap, directory: Path) -> None:
    """Copy each of `files` atomically to its relative path below `directory`."""
    for name, source in files.items():
        with source.open("rb") as source_file, open_atomic(directory / name) as target_file:
            shutil.copyfileobj(source_file, target_file)


def compute_checksum(path: Path, algorithm: str) -> str:
    """Return the hex digest of the file `path` under the hashlib `algorithm`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 hex digest of the file `path`."""
    return compute_checksum(path, "sha256")


def hash_json(value: Any) -> str:
    """Return the SHA-256 hex digest of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
