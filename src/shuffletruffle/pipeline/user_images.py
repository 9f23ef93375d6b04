"""Excluding a user's images from git, and detecting changes to them that DVC would miss."""

import os
from pathlib import Path

from dvc.repo import Repo

from shuffletruffle.data.directory_walk import hash_directory_state, walk_directory
from shuffletruffle.errors import UserError
from shuffletruffle.pipeline.freshness import find_unwatched_files
from shuffletruffle.privacy import add_ignore_patterns, exclude_from_git
from shuffletruffle.workspace import get_workspace, is_temporary_copy


def exclude_images_from_git(path: str) -> None:
    """Make git ignore the images at `path`. Otherwise `dvc exp run` commits them as a dep, and so does `git add -A`."""
    pipeline = Path.cwd()
    dep_path = Path(os.path.normpath(pipeline / path))
    workspace_path = Path(os.path.normpath(get_workspace() / path))  # Differs from `dep_path` in a temporary copy.
    if get_workspace().is_relative_to(workspace_path.resolve()):
        raise UserError(
            f"params.yaml: folder.path: {path!r} contains the project itself. Set it to a directory with only images"
        )
    if not workspace_path.exists():
        return
    if is_temporary_copy() and not dep_path.exists():
        dep_path.mkdir(parents=True)  # DVC requires the dep to exist, although the images are read from the workspace.
    if exclude_from_git(dep_path) and dep_path.is_relative_to(pipeline):
        add_ignore_patterns(Path(".gitignore"), [dep_path.relative_to(pipeline).as_posix()])  # For other clones.
    exclude_with_link_targets(workspace_path)


def exclude_with_link_targets(root: Path) -> None:
    """Make git ignore `root`, its target if it is a symlink, and the targets of the symlinked directories in it."""
    _, linked_directories = list_files_and_links(root)
    for path in dict.fromkeys([root, root.resolve(), *map(Path.resolve, linked_directories)]):
        exclude_from_git(path)


def hash_unwatched_images(repo: Repo, path: str) -> str | None:
    """Return a digest of the images at `path`, or None if `repo` hashes them all as part of that dep.

    DVC misses images in a temporary copy, and those in a symlinked directory, a nested repository or .dvcignore.
    """
    root = get_workspace() / path
    if not root.exists():
        raise UserError(f"params.yaml: folder.path names {root}, which does not exist on this machine")
    if not is_temporary_copy():
        files, linked_directories = list_files_and_links(root)
        if not (linked_directories or find_unwatched_files(repo, files, [root])):
            return None
    return hash_directory_state(root)


def list_files_and_links(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the files and the symlinked directories under `root`. Both are empty unless it is a directory."""
    entries = list(walk_directory(root)) if root.is_dir() else []
    files = [path for path, is_directory in entries if not is_directory]
    linked_directories = [path for path, is_directory in entries if is_directory and path.is_symlink()]
    return files, linked_directories
