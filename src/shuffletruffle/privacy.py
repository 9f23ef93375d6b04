"""Which files may show a user's images, and keeping such files out of git."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from shuffletruffle.workspace import read_git_output

REPORT_WITHOUT_IMAGES = "report_without_images.html"
ATTENTION_DIRECTORY = "attention"  # Its files are named after models, and so can match any pattern.
# An allowlist, so that a new kind of output is withheld until it is known to hold no pixels.
FILES_WITHOUT_IMAGES = [
    "*.json",
    "*.csv",
    "*.tex",
    "comparison.*",
    "confusion.png",
    "cost.*",
    "curve_*",
    "curves.*",
    "overview.*",
    "panel.svg",
    "patch_size*",
    "pca.*",
    "reliance.*",
    "training_*.pdf",
    REPORT_WITHOUT_IMAGES,
]


def may_show_images(name: str) -> bool:
    """Whether the output file `name` may contain a user's images."""
    path = PurePosixPath(name)
    return path.parent.name == ATTENTION_DIRECTORY or not any(map(path.match, FILES_WITHOUT_IMAGES))


def exclude_from_git(path: Path, names: Iterable[str] = (".",)) -> bool:
    """Make the repository that contains `path` ignore it, or only the files `names` below it.

    The patterns go to .git/info/exclude, which no checkout, stash or reset reverts. Returns whether any was added.
    """
    path = path.parent.resolve() / path.name
    directory = next(parent for parent in (path, *path.parents) if parent.is_dir() and not parent.is_symlink())
    repository_root = read_git_output(directory, "rev-parse", "--show-toplevel")
    if not repository_root:
        return False
    exclude_file = directory / read_git_output(directory, "rev-parse", "--git-path", "info/exclude")
    targets = [os.path.relpath(path / name, repository_root) for name in names]
    probe_path = path / "any-file" if path.is_dir() else path
    if read_git_output(directory, "check-ignore", "--no-index", str(probe_path)):
        return False
    return add_ignore_patterns(exclude_file, [target for target in targets if target != "."])


def add_ignore_patterns(ignore_file: Path, paths: list[str]) -> bool:
    """Append the relative `paths` to `ignore_file`, escaped as gitignore patterns. Returns whether any was new."""
    existing = set(ignore_file.read_bytes().splitlines()) if ignore_file.exists() else set()
    patterns = [os.fsencode("/" + glob.escape(path).replace("\\", "\\\\").replace(" ", "\\ ")) for path in paths]
    missing = [pattern for pattern in patterns if pattern not in existing]
    if missing:
        ignore_file.parent.mkdir(exist_ok=True)
        with ignore_file.open("ab") as file:
            file.write(b"\n".join([b"", b"# Your own images", *missing, b""]))
    return bool(missing)
