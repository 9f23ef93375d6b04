"""The snapshot of a custom network's code and data files in a saved model, and running it in isolation."""

import builtins
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

import safetensors.torch

from shuffletruffle.files import list_files, read_json
from shuffletruffle.params.base import Settings, require

ORIGINS = ".origins.json"
PROCESS_STATE_LOCK = threading.RLock()
PATH_READERS = [
    (builtins, "open"),
    (io, "open"),
    (os, "stat"),
    (safetensors, "safe_open"),
    (safetensors.torch, "safe_open"),
]


class Origins(Settings):
    """How the code finds its files. All values are paths relative to the snapshot."""

    import_roots: list[str] = []
    paths: dict[str, str] = {}  # The stored name for each path that the code reads.
    reads_in_forward: bool = False


def get_stored_name(path: Path, root: Path) -> str:
    """Return the name of `path` in a snapshot of the directory `root`."""
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else f"external{path}"


def capture_files(files: dict[str, Path], origins: Origins) -> dict[str, bytes]:
    """Return the contents of a snapshot, by stored name: `files`, and `origins` unless that is the default."""
    contents = {name: file.read_bytes() for name, file in files.items()}
    if origins != Origins():
        contents[ORIGINS] = json.dumps(origins.model_dump(), indent=2).encode()
    return contents


def list_top_level_modules(files: Iterable[Path], roots: Sequence[Path]) -> set[str]:
    """Return the top-level names under which the Python `files` can be imported from `roots`."""
    return {
        file.relative_to(root).parts[0].removesuffix(".py")
        for file in files
        for root in roots
        if file.suffix == ".py" and file.is_relative_to(root)
    }


class ImportScope:
    """Imports the modules `names` from `roots` alone, and leaves the process's own modules of those names intact."""

    def __init__(self, roots: list[Path], names: set[str]) -> None:
        self.roots = list(map(str, roots))
        self.names = names
        self.modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self.roots) if name in self.names else None

    def pop_modules(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self.names}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the scope to imports within the block. Its modules are hidden afterwards, until the next block."""
        with (
            PROCESS_STATE_LOCK,
            patch.object(sys, "path", [*self.roots, *sys.path]),
            patch.object(sys, "dont_write_bytecode", True),
        ):
            hidden_modules = self.pop_modules()
            sys.modules.update(self.modules)
            sys.meta_path.insert(0, self)
            try:
                yield
            finally:
                sys.meta_path.remove(self)
                self.modules = self.pop_modules()
                sys.modules.update(hidden_modules)


class StoredSnapshot:
    """The `code` directory of a saved model, whose network is defined in `entry_file`."""

    def __init__(self, directory: Path, entry_file: Path) -> None:
        self.directory = directory
        self.entry_file = entry_file
        self.files = list_files(directory)
        self.origins = Origins.model_validate(read_json(self.files[ORIGINS]) if ORIGINS in self.files else {})
        names = [*self.origins.import_roots, *self.origins.paths.values()]
        is_contained = all((directory / name).resolve().is_relative_to(directory.resolve()) for name in names)
        require(is_contained, f"{ORIGINS} names a path outside {directory}")

    @cached_property
    def imports(self) -> ImportScope:
        roots = [self.entry_file.parent, self.directory, *(self.directory / name for name in self.origins.import_roots)]
        other_files = (file for file in self.files.values() if file != self.entry_file)
        return ImportScope(roots, list_top_level_modules(other_files, roots))

    def __deepcopy__(self, _: object) -> "StoredSnapshot":
        return self

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Redirect imports, and reads of the original paths, to the stored copies."""
        with self.imports.activate(), ExitStack() as patches:
            if self.origins.paths:
                for module, name in PATH_READERS:
                    patches.enter_context(patch.object(module, name, self.redirect_reader(getattr(module, name))))
            yield

    def redirect_reader(self, reader: Callable[..., Any]) -> Callable[..., Any]:
        def read_stored_copy(*arguments: Any, **keywords: Any) -> Any:
            path = arguments[0] if arguments else None
            if isinstance(path, str | Path) and (name := self.origins.paths.get(os.path.normpath(path))):
                arguments = str(self.directory / name), *arguments[1:]
            return reader(*arguments, **keywords)

        return read_stored_copy

    @contextmanager
    def link_relative_paths(self) -> Iterator[None]:
        """Enter a temporary directory with links to the stored copies, for native readers that cannot be patched."""
        paths = {path: name for path, name in self.origins.paths.items() if not path.startswith(("/", "../"))}
        if not paths:
            yield
            return
        with PROCESS_STATE_LOCK, TemporaryDirectory() as working_directory, chdir(working_directory):
            for path, name in paths.items():
                link = Path(working_directory, path).resolve()
                require(link.is_relative_to(Path.cwd()), f"{ORIGINS} has the invalid path {path!r}")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.directory / name)
            yield
