"""The files that a project consists of, and creating a new project from the template."""

import os
from pathlib import Path

from shuffletruffle.errors import UserError
from shuffletruffle.files import FileMap, open_atomic
from shuffletruffle.outputs import OutputDirectory
from shuffletruffle.pipeline.package_pin import format_pin
from shuffletruffle.workspace import LIBRARY_PATH, PACKAGE, PIN_FILE, find_project, read_git_output

# pyproject.toml puts these paths of the repository under template/ in a wheel.
TEMPLATE_PATHS = [
    ".dvc/.gitignore",
    ".dvc/config",
    ".dvcignore",
    ".gitattributes",
    ".gitignore",
    "dvc.yaml",
    "images/README.md",
    "networks",
    "params.yaml",
    "plugins",
    "stages",
]
# What DVC, the stages and the commands write or delete later.
GENERATED_PATHS = [
    *(f"data/{name}" for name in ("raw", "split", "shuffled", "models")),
    *(".checkpoints", ".dvc", "demo", "dvc.lock", "dvc_plots", "logs", "metrics", "plans", "plots", "shelf"),
]


def require_project_root() -> Path:
    """Return the working directory, which must be the root of a project."""
    if find_project(Path.cwd()) != Path.cwd():
        raise UserError("run this from the root directory of a project. `shuffletruffle init DIR` creates one")
    return Path.cwd()


def get_template_directory() -> Path:
    """Return the directory with `TEMPLATE_PATHS`: that of the wheel, or else the root of the repository."""
    return PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]


def read_template() -> dict[str, bytes]:
    """Return the files of a new project, by relative path. Its stages depend on the pin instead of on the library."""
    files = list_project_files(get_template_directory(), TEMPLATE_PATHS)
    contents = {name: file.read_bytes() for name, file in files.items()}
    contents["dvc.yaml"] = contents["dvc.yaml"].replace(bytes(LIBRARY_PATH), bytes(PIN_FILE))
    return contents | {PIN_FILE.name: format_pin()}


def init_project(directory: Path) -> None:
    """Create a project in `directory`, unless a path that the pipeline needs exists there already."""
    for name in (*TEMPLATE_PATHS, str(PIN_FILE), str(LIBRARY_PATH), *GENERATED_PATHS):
        if os.path.lexists(directory / name):
            raise UserError(f"{directory / name} exists already, and the pipeline needs that path. Nothing was changed")
    with OutputDirectory(directory, "init").write(with_manifest=False) as staging:
        for name, content in read_template().items():
            with open_atomic(staging / name) as file:
                file.write(content)
    is_in_repository = read_git_output(directory, "rev-parse", "--git-dir")
    if not is_in_repository or read_git_output(directory, "check-ignore", "dvc.yaml"):
        read_git_output(directory, "init")
    print(
        f"Created a project in {directory.resolve()}. Run `dvc repro` there, and commit it to git before `dvc exp run`."
    )


def list_project_files(root: Path, names: list[str]) -> FileMap:
    """Return the files that `names` denote in the directory `root`, or contain. Links are followed."""
    files = [root / name for name in names if (root / name).is_file()]
    for name in names:
        for directory, _, file_names in (root / name).walk(follow_symlinks=True):
            files += [directory / file_name for file_name in file_names if directory.name != "__pycache__"]
    return {file.relative_to(root).as_posix(): file for file in files}
