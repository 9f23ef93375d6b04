"""Deciding whether a saved model's code may run. By default, only the user's own code may."""

from pathlib import Path

from platformdirs import user_data_path

from shuffletruffle.code_hash import hash_file
from shuffletruffle.dvc_process import find_dvc_process
from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256, hash_json, list_files, write_text
from shuffletruffle.models.code_snapshot import ORIGINS
from shuffletruffle.workspace import find_project, get_project

TRUST_DIRECTORY = "shelf/.trusted"


def hash_code_directory(code_directory: Path) -> str:
    return hash_json({name: compute_sha256(file) for name, file in list_files(code_directory).items()})


def get_user_trust_directory() -> Path:
    """Return the directory that records, for all projects, the code that this user has run."""
    return user_data_path("shuffletruffle") / "trusted"


def mark_trusted(code_directory: Path, trust_directory: Path) -> None:
    """Record in `trust_directory` that the user ran `code_directory`, so that it loads after they edit its source."""
    if code_directory.exists():
        write_text(trust_directory / hash_code_directory(code_directory), "")


def is_trusted(code_directory: Path) -> bool:
    """Return whether `code_directory` is marked as trusted, or is equivalent to the current project's files."""
    if code_directory.is_symlink() or any(entry.is_symlink() for entry in code_directory.rglob("*")):
        return False  # A link could point to any code.
    checkout = find_project(Path.cwd())
    trust_directories = [get_user_trust_directory()]
    if checkout:
        trust_directories.append(get_project() / TRUST_DIRECTORY)
    if any((directory / hash_code_directory(code_directory)).exists() for directory in trust_directories):
        return True
    files = {name: file for name, file in list_files(code_directory).items() if name != ORIGINS}
    return checkout is not None and all(is_equivalent(file, checkout / name) for name, file in files.items())


def is_equivalent(file: Path, original: Path) -> bool:
    """Return whether `file` equals `original`, apart from comments and formatting."""
    return original.is_file() and hash_file(original) == hash_file(file)


def require_trusted(code_directory: Path) -> None:
    """Raise UserError unless `code_directory` is trusted."""
    if not is_trusted(code_directory):
        remedy = "If you trust it, add `--trust`, or `trust=True` in Python"
        if find_dvc_process():
            remedy = f"Train it from this project's code: `dvc repro -sf train@{code_directory.parent.name}`"
        names = ", ".join(list_files(code_directory))
        raise UserError(
            f"{code_directory.parent} would run code that is not from this project: {names}, "
            f"in {code_directory}. {remedy}"
        )
