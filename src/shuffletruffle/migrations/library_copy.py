"""Moving a user's additions from the copy of the library that releases up to 0.2.0 put in a project to `plugins/`."""

import ast
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from shuffletruffle.migrations.added_entries import (
    UnmovableEditError,
    extract_stage_settings,
    extract_table_entries,
)
from shuffletruffle.migrations.imports import normalize_source, rename_members, rewrite_imports
from shuffletruffle.workspace import LIBRARY_PATH

LIBRARY_PREFIX = f"{LIBRARY_PATH.as_posix()}/"
# A module in these directories is found by name, so an edited copy of a built-in one can be a plugin too.
PLUGIN_DIRECTORIES = {"models/kinds/": "kinds/", "data/sources/": "sources/"}
# The files that users added entries to, and the plugin that gets those entries.
ENTRY_FILES = {
    "analysis/conditions.py": "perturbations.py",
    "analysis/metrics.py": "metrics.py",
    "pipeline/study_plans.py": "stage_settings.py",
}


@dataclass
class PluginMigration:
    """Paths are relative to the project."""

    files: dict[str, bytes] = field(default_factory=dict)
    unmovable_names: list[str] = field(default_factory=list)  # Library files with edits that no plugin can hold.


def extract_plugins(base: dict[str, bytes], project: dict[str, bytes], stages: dict[str, bytes]) -> PluginMigration:
    """Return the plugins for what the user added to the library, and the user's `stages` with updated imports.

    `base` has the files of the release that the project was created from, and `project` its current files.
    """
    edited = {
        name: content
        for name, content in project.items()
        if name.startswith(LIBRARY_PREFIX) and "/." not in name and not has_same_code(content, base.get(name))
    }
    destinations = {name: path for name in edited if (path := get_plugin_path(name, is_built_in=name in base))}
    moved_modules = {
        get_module_name(name): get_module_name(path)
        for name, path in destinations.items()
        if name.removeprefix(LIBRARY_PREFIX) not in ENTRY_FILES
    }
    migration = PluginMigration(unmovable_names=[name for name in edited if name not in destinations])
    sources = edited | stages
    for name, path in (destinations | {name: name for name in stages}).items():
        try:
            if path in migration.files:
                raise UnmovableEditError
            migration.files[path] = convert_file(name, sources[name], base.get(name), moved_modules)
        except (UnmovableEditError, SyntaxError, UnicodeError):
            migration.unmovable_names.append(name)
    return migration


def convert_file(name: str, content: bytes, base_content: bytes | None, moved_modules: dict[str, str]) -> bytes:
    """Return the plugin for the file `name`. For `ENTRY_FILES`, that is what `content` adds to `base_content`."""
    if not name.endswith(".py"):
        return content
    content = normalize_source(content)
    relative_name = name.removeprefix(LIBRARY_PREFIX)
    if base_content and relative_name == "pipeline/study_plans.py":
        content = extract_stage_settings(content.decode(), base_content.decode()).encode()
    elif base_content and relative_name in ENTRY_FILES:
        content = extract_table_entries(content.decode(), base_content.decode(), get_module_name(name)).encode()
    return rewrite_imports(rename_members(content), get_module_name(str(PurePosixPath(name).parent)), moved_modules)


def get_plugin_path(name: str, *, is_built_in: bool) -> str | None:
    """Return where the library file `name` goes. None for a built-in file that no plugin can replace."""
    name = name.removeprefix(LIBRARY_PREFIX)
    for directory, plugin_directory in PLUGIN_DIRECTORIES.items():
        if name.startswith(directory) and name != f"{directory}__init__.py":
            return f"plugins/{plugin_directory}{name.removeprefix(directory)}"
    if name in ENTRY_FILES:
        return f"plugins/{ENTRY_FILES[name]}"
    if is_built_in:
        return None
    path = PurePosixPath(name)
    is_beside_entry_file = any(path.parent == PurePosixPath(entry_file).parent for entry_file in ENTRY_FILES)
    return f"plugins/{path.name if is_beside_entry_file else name}"  # The entries may read it by a relative path.


def get_module_name(path: str) -> str:
    return path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def has_same_code(content: bytes, base_content: bytes | None) -> bool:
    """Return whether two versions of a file differ in comments and layout at most."""
    if base_content is None:
        return False
    if content.replace(b"\r\n", b"\n") == base_content:
        return True
    try:
        return ast.dump(ast.parse(content)) == ast.dump(ast.parse(base_content))
    except SyntaxError:
        return False
