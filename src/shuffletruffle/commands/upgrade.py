"""The `upgrade` command, which makes a project use the installed release and keeps the user's additions."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from shuffletruffle.commands.dvc_runner import lock_pipeline
from shuffletruffle.commands.merging import (
    FileContents,
    merge_projects,
    read_release,
    select_merge_base,
)
from shuffletruffle.commands.project import TEMPLATE_PATHS, get_template_directory, list_project_files, read_template
from shuffletruffle.errors import UserError
from shuffletruffle.files import copy_files, open_atomic, write_text
from shuffletruffle.migrations.imports import list_missing_imports
from shuffletruffle.migrations.library_copy import LIBRARY_PREFIX, extract_plugins
from shuffletruffle.migrations.params import OUTDATED_COMMENTS, is_release_0_1_0, migrate_params
from shuffletruffle.params.base import PARAMS_FILE, read_yaml
from shuffletruffle.params.editing import edit_yaml
from shuffletruffle.signals import defer_signals
from shuffletruffle.workspace import LIBRARY_PATH, PACKAGE, PIN_FILE, find_project

MERGED_PREFIXES = ("dvc.yaml", "stages/")
USER_PREFIXES = ("networks/", "plugins/")
IGNORE_FILES = [".gitignore", ".dvcignore"]
Changes = dict[str, bytes | None]  # The new content by relative path. None deletes the file.


def upgrade_project(*, force: bool = False) -> None:
    """Upgrade the project that contains the working directory. Without `force`, a conflict changes nothing."""
    project = find_project(Path.cwd()) or Path.cwd()
    params_files = [project / PARAMS_FILE, *project.glob(f"*/{PARAMS_FILE}")]
    old_params_files = [file for file in params_files if is_release_0_1_0(read_yaml(file))]
    changes = plan_changes(project, force=force) if is_created_by_init(project) else {}
    if not (old_params_files or changes):
        print("There is nothing to upgrade.")
        return
    backup = project / ".before-upgrade" / time.strftime("%Y%m%d-%H%M%S")
    with lock_pipeline(project):
        replaced_files = [*old_params_files, *(project / name for name in changes)]
        copy_files({file.relative_to(project).as_posix(): file for file in replaced_files if file.exists()}, backup)
        for file in old_params_files:
            convert_params_file(file)
        with defer_signals():
            apply_changes(project, changes)
    print(f"The previous files are in {backup}.")


def is_created_by_init(project: Path) -> bool:
    """Return False for a clone of this repository, which gets its code from git."""
    pyproject = project / "pyproject.toml"
    is_clone = pyproject.is_file() and b'\nname = "shuffletruffle"' in pyproject.read_bytes()
    return find_project(project) == project and project / LIBRARY_PATH != PACKAGE and not is_clone


def plan_changes(project: Path, *, force: bool) -> Changes:
    """Return the changes to `project`. With `force`, the release's version of a conflicting file is taken."""
    files = list_project_files(project, [*TEMPLATE_PATHS, PIN_FILE.name, LIBRARY_PATH.as_posix()])
    current = {name: file.read_bytes() for name, file in files.items() if is_upgrade_input(name)}
    release = read_template()
    earlier_releases = map(read_release, sorted(get_template_directory().glob("releases/*.tar.xz")))
    base = select_merge_base(current, [*earlier_releases, select_merged_files(release)])

    merged, conflicts = merge_projects(*map(select_merged_files, (base, current, release)))
    own_stages = {name: content for name, content in merged.items() if name not in release}
    migration = extract_plugins(base, current, own_stages)
    upgraded = release | {name: current[name] for name in release.keys() & current.keys()}
    upgraded |= merged | migration.files | {PIN_FILE.name: release[PIN_FILE.name]}
    upgraded |= {name: merge_ignore_file(upgraded[name], release[name]) for name in IGNORE_FILES}

    problems = [f"{name}: your edits conflict with this release's" for name in conflicts]
    problems += [f"{name}: your edits cannot be moved to plugins/" for name in migration.unmovable_names]
    for name, content in migration.files.items():
        if name not in own_stages and (project / name).exists() and (project / name).read_bytes() != content:
            problems.append(f"{name} exists, and one of your additions to the library would replace it")
    user_code = {name: content for name, content in current.items() if name.startswith(USER_PREFIXES)}
    problems += list_broken_references(user_code | upgraded, release)
    report_problems(problems, force=force)

    replaced_names = {*upgraded, *(name for name in current if name.startswith((*MERGED_PREFIXES, LIBRARY_PREFIX)))}
    return {name: upgraded.get(name) for name in sorted(replaced_names) if upgraded.get(name) != current.get(name)}


def list_broken_references(files: FileContents, release: FileContents) -> list[str]:
    """Describe each of `files` that differs from `release` and refers to something that the installed release lacks."""
    problems = []
    for name, content in files.items():
        if name.endswith(".py") and content != release.get(name) and (missing := list_missing_imports(content)):
            problems.append(f"{name} imports {', '.join(missing)}, which this release does not have")
    if bytes(LIBRARY_PATH) in files["dvc.yaml"]:
        problems.append(f"dvc.yaml names {LIBRARY_PATH}, which is deleted. Depend on {PIN_FILE} or plugins instead")
    return problems


def report_problems(problems: list[str], *, force: bool) -> None:
    """Fail if there are `problems`, or with `force`, print them."""
    if problems and not force:
        raise UserError(
            "\n  ".join(["the project cannot be upgraded automatically, so nothing was changed:", *problems])
            + "\n`shuffletruffle upgrade --force` upgrades it nevertheless, and keeps your files in .before-upgrade/"
        )
    for problem in problems:
        print(f"Unresolved: {problem}.")


def is_upgrade_input(name: str) -> bool:
    """Return False for the data files of a user's networks and plugins, which may be large."""
    return not name.startswith(USER_PREFIXES) or name.endswith((".py", "/README.md"))


def select_merged_files(contents: FileContents) -> FileContents:
    return {name: content for name, content in contents.items() if name.startswith(MERGED_PREFIXES)}


def merge_ignore_file(current: bytes, release: bytes) -> bytes:
    """Return `current` with the patterns of `release` that it lacks."""
    lines = current.splitlines()
    missing_lines = [line for line in release.splitlines() if line not in lines]
    return b"\n".join([*lines, *missing_lines, b""]) if missing_lines else current


def apply_changes(project: Path, changes: Changes) -> None:
    """Write `changes` to `project`. The library copy is deleted last, so an interrupted upgrade can be repeated."""
    for name, content in changes.items():
        if content is not None:
            with open_atomic(project / name) as file:
                file.write(content)
            print(f"Wrote {name}.")
        elif not name.startswith(LIBRARY_PREFIX):
            (project / name).unlink()
            print(f"Deleted {name}.")
    if any(name.startswith(LIBRARY_PREFIX) for name in changes):
        library = project / LIBRARY_PATH
        library.unlink() if library.is_symlink() else shutil.rmtree(library)
        with suppress(OSError):  # It holds modules of the user's.
            library.parent.rmdir()
        print(f"Deleted {LIBRARY_PREFIX}. The project now uses the installed package, which {PIN_FILE} pins.")


def convert_params_file(file: Path) -> None:
    """Rewrite `file`, a params.yaml of release 0.1.0, in the current format."""
    try:
        with edit_yaml(file) as document:
            migrate_params(document)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} is not valid for release 0.1.0 either, and was not changed: {error!r}") from error
    for old, new in OUTDATED_COMMENTS.items():
        write_text(file, file.read_text(encoding="utf-8").replace(old, new))
    print(f"Converted {file}.")
