"""A three-way merge of this release into a project's pipeline files, which preserves the user's edits.

The merge base is the release that the project was created from. releases/ has the files of each release.
"""

import io
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shuffletruffle.params.editing import create_yaml

FileContents = dict[str, bytes]  # File contents by path, relative to the project.
MISSING: Any = object()


class MergeConflictError(Exception):
    """The user and the release changed the same lines, key or file in different ways."""


def read_release(archive: Path) -> FileContents:
    """Return the files in `archive`, a tar file in releases/."""
    with tarfile.open(archive) as tar:
        return {member.name: file.read() for member in tar if (file := tar.extractfile(member))}


def select_merge_base(project: FileContents, releases: list[FileContents]) -> FileContents:
    """Return the one of `releases` that has the most files identical to those in `project`."""
    return max(releases, key=lambda release: len(release.items() & project.items()))


def merge_projects(base: FileContents, project: FileContents, release: FileContents) -> tuple[FileContents, list[str]]:
    """Merge the changes from `base` to `release` into `project`.

    Returns the merged files and the names of those that conflict. A conflicting file gets its content from `release`.
    """
    merged = {}
    conflicts = []
    for name in sorted({*base, *project, *release}):
        try:
            content = merge_file(name, base.get(name), project.get(name), release.get(name))
        except MergeConflictError:
            conflicts.append(name)
            content = release.get(name)
        if content is not None:
            merged[name] = content
    return merged, conflicts


def merge_file(name: str, base: bytes | None, user: bytes | None, release: bytes | None) -> bytes | None:
    """Merge three versions of the file `name`. None denotes an absent file."""
    if user is None or normalize_newlines(user) in (base, release):
        return release
    if base == release:
        return user
    if base is None or release is None:
        raise MergeConflictError
    merge = merge_yaml if name.endswith(".yaml") else merge_lines
    return merge(base, normalize_newlines(user), release)


def normalize_newlines(content: bytes) -> bytes:
    """Return `content` with CRLF line endings converted to LF."""
    return content.replace(b"\r\n", b"\n")


def merge_lines(base: bytes, user: bytes, release: bytes) -> bytes:
    with TemporaryDirectory() as directory:
        for name, content in {"user": user, "base": base, "release": release}.items():
            Path(directory, name).write_bytes(content)
        command = ["git", "merge-file", "--stdout", "user", "base", "release"]
        result = subprocess.run(command, cwd=directory, capture_output=True)
    if result.returncode:
        raise MergeConflictError
    return result.stdout


def merge_yaml(base: bytes, user: bytes, release: bytes) -> bytes:
    """Merge by key, so that formatting causes no conflict. The comments come from `release`."""
    yaml = create_yaml(indent_sequences=True)
    output = io.BytesIO()
    yaml.dump(merge_values(yaml.load(base), yaml.load(user), yaml.load(release)), output)
    return output.getvalue()


def merge_values(base: Any, user: Any, release: Any) -> Any:
    """Merge parsed YAML recursively. A list merges only if `user` removed no item. `release` may be modified."""
    if user in (base, release):
        return release
    if base == release:
        return user
    if all(isinstance(value, list) for value in (base, user, release)) and all(item in user for item in base):
        return [*release, *(item for item in user if item not in base and item not in release)]
    if not all(isinstance(value, dict) for value in (base, user, release)):
        raise MergeConflictError
    for key in dict.fromkeys([*release, *user]):
        value = merge_values(base.get(key, MISSING), user.get(key, MISSING), release.get(key, MISSING))
        if value is MISSING:
            release.pop(key, None)
        else:
            release[key] = value
    return release
