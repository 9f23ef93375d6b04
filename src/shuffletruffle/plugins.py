"""Importing a project's own kinds, sources, perturbations, metrics and stage settings from its `plugins/`.

That directory is the Python package `plugins`, so its modules can import each other. docs/extending.md has the layout.
"""

import importlib
import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from shuffletruffle.code_hash import find_imported_files
from shuffletruffle.errors import report_user_code_errors
from shuffletruffle.files import list_files
from shuffletruffle.workspace import find_project

PLUGINS = "plugins"
directory_override: ContextVar[Path | None] = ContextVar("directory_override", default=None)


@contextmanager
def use_plugin_directory(directory: Path) -> Iterator[None]:
    """Take plugins from `directory`, instead of from the project that contains the working directory."""
    token = directory_override.set(directory)
    try:
        yield
    finally:
        directory_override.reset(token)


def find_plugin_directory() -> Path | None:
    """Return the `plugins/` of the pipeline that contains the working directory, or None outside a project."""
    if directory := directory_override.get():
        return directory
    pipelines = (path for path in (Path.cwd(), *Path.cwd().parents) if (path / "dvc.yaml").is_file())
    return next(pipelines) / PLUGINS if find_project(Path.cwd()) else None


def list_plugin_names(group: str) -> list[str]:
    """Return the names of the modules in the subdirectory `group`, such as "kinds"."""
    directory = find_plugin_directory()
    return [module.name for module in pkgutil.iter_modules([directory / group])] if directory else []


def find_plugin_file(name: str) -> Path | None:
    """Return the source file of the plugin with the dotted `name`, such as "kinds.linear", if there is one."""
    if directory := find_plugin_directory():
        path = directory.joinpath(*name.split("."))
        return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)
    return None


def find_plugin_inputs(source_files: list[Path]) -> list[Path]:
    """Return the files that the plugins among `source_files` may use without importing them by name.

    These are the packages' `__init__.py` and all data files. Those under `sources/` count only for a source.
    """
    directory = find_plugin_directory()
    if not (directory and any(file.is_relative_to(directory) for file in source_files)):
        return []
    has_source = any(file.is_relative_to(directory / "sources") for file in source_files)
    return [
        file
        for name, file in list_files(directory).items()
        if (file.name == "__init__.py" or file.suffix not in (".py", ".pyc", ".md"))
        and not any(segment.startswith(".") for segment in name.split("/"))
        and (has_source or not name.startswith("sources/"))
    ]


def find_used_files(entry_files: list[Path], project: Path, excluded_paths: Collection[Path] = ()) -> list[Path]:
    """Return `entry_files`, all that they import from the library or `project`, and the inputs of such plugins."""
    roots = get_import_roots(project)
    files = find_imported_files(entry_files, roots, excluded_paths)
    plugin_inputs = find_plugin_inputs(files)
    return find_imported_files([*files, *plugin_inputs], roots, excluded_paths) if plugin_inputs else files


def get_import_roots(project: Path) -> list[Path]:
    """Return the directories of `project` that its stages and plugins import from."""
    return [project / "src", project]


def import_plugin(name: str) -> ModuleType | None:
    """Import the plugin with the dotted `name`, or return None if the project has no such file."""
    directory = find_plugin_directory()
    if not (directory and find_plugin_file(name)):
        return None
    with report_user_code_errors(directory):
        register_package(directory)
        return importlib.import_module(f"{PLUGINS}.{name}")


def register_package(directory: Path) -> None:
    """Make `directory` the package `plugins`, replacing that of another project, and let it import its project."""
    if list(getattr(sys.modules.get(PLUGINS), "__path__", [])) == [str(directory)]:
        return
    for module_name in [name for name in sys.modules if name.partition(".")[0] == PLUGINS]:
        del sys.modules[module_name]
    sys.path += [str(root) for root in get_import_roots(directory.parent) if str(root) not in sys.path]
    init_file = directory / "__init__.py"
    loader = SourceFileLoader(PLUGINS, str(init_file)) if init_file.is_file() else None
    spec = ModuleSpec(PLUGINS, loader, origin=str(init_file) if loader else None, is_package=True)
    spec.submodule_search_locations = [str(directory)]
    spec.has_location = loader is not None
    package = sys.modules[PLUGINS] = module_from_spec(spec)
    if loader:
        loader.exec_module(package)
