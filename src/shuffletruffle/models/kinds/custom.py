"""A network from the user's own file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PrivateAttr
from torch import nn

from shuffletruffle.code_hash import find_imported_files
from shuffletruffle.errors import report_user_code_errors
from shuffletruffle.files import open_atomic
from shuffletruffle.models.code_snapshot import (
    ImportScope,
    Origins,
    StoredSnapshot,
    capture_files,
    get_stored_name,
)
from shuffletruffle.models.external_network import ExternalNetwork, ModuleAdapter
from shuffletruffle.models.network import Built
from shuffletruffle.models.read_tracing import is_user_file, trace_reads
from shuffletruffle.params.base import require, require_known
from shuffletruffle.workspace import PACKAGE


class Custom(ExternalNetwork):
    """`target` is `file.py:function`. Called with `args`, it returns a module from images to [batch, features]."""

    family = "custom"
    runs_stored_code = True

    target: Annotated[str, Field(pattern=r"^.+\.py:\w+$")]
    args: dict[str, Any] = {}
    _base: Path = PrivateAttr(default_factory=Path.cwd)
    _snapshot: StoredSnapshot | None = PrivateAttr(None)  # Set for a saved model.
    _captured_files: dict[str, bytes] = PrivateAttr(default_factory=dict)

    @property
    def file(self) -> Path:
        return Path(os.path.normpath(self._base / self.target.rpartition(":")[0]))

    @property
    def root(self) -> Path:
        """The directory that the stored names are relative to."""
        is_outside = is_outside_path(self.target.rpartition(":")[0])
        return self.file.parent if is_outside else self._base

    @property
    def import_roots(self) -> list[Path]:
        return [self.file.parent, self._base] if self.file.is_relative_to(self._base) else [self.file.parent]

    @property
    def loads_weights(self) -> bool:
        return True

    def list_source_files(self) -> list[Path]:
        require(self.file.is_file(), f"{self.file} does not exist. A queued experiment has only the files in git")
        return find_imported_files([self.file], [*self.import_roots, self._base / "src"])

    def build(self, size: int) -> Built:
        if self._snapshot:
            return self.build_from_snapshot(self._snapshot, size)
        return self.build_and_capture(size)

    def build_from_snapshot(self, snapshot: StoredSnapshot, size: int) -> Built:
        self._captured_files = {name: file.read_bytes() for name, file in snapshot.files.items()}
        with snapshot.link_relative_paths(), snapshot.activate():
            network, width = super().build(size)
        if snapshot.origins.reads_in_forward:
            assert isinstance(network, ModuleAdapter)
            network.snapshot = snapshot
        return network, width

    def build_and_capture(self, size: int) -> Built:
        """Build the network, and keep the current contents of the files that it reads, for `store_code`."""
        sources = [file for file in self.list_source_files() if not file.is_relative_to(PACKAGE)]
        with trace_reads() as trace:
            with self.import_from_project() as import_roots:
                network, width = super().build(size)
            assert isinstance(network, ModuleAdapter)
            with self.import_from_project(), trace_reads() as forward_trace, torch.device("cpu"):
                network.run_dummy_forward(size)
        paths = {path: Path(os.path.abspath(path)) for path in trace.list_user_paths()}  # noqa: PTH100
        if any(file.is_relative_to(self._base / "src") for file in sources):
            import_roots.add(self._base / "src")
        origins = Origins(
            import_roots=sorted(
                get_stored_name(root, self.root) for root in import_roots - {self.file.parent, self.root}
            ),
            paths={path: get_stored_name(file, self.root) for path, file in paths.items() if file not in sources},
            reads_in_forward=bool(forward_trace.list_user_paths()),
        )
        files = {get_stored_name(file, self.root): file for file in (*sources, *paths.values())}
        self._captured_files = capture_files(files, origins)
        return network, width

    @contextmanager
    def import_from_project(self) -> Iterator[set[Path]]:
        """Let the block import the user's modules, and unload them afterwards.

        After the block, the yielded set contains the directories that they were imported from.
        """
        scope = ImportScope(self.import_roots, set())
        known_modules = set(sys.modules)
        import_roots: set[Path] = set()
        with scope.activate():
            try:
                yield import_roots
            finally:
                for name in sys.modules.keys() - known_modules:
                    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
                    if file.suffix == ".py" and file != self.file and file.is_file() and is_user_file(file):
                        scope.names.add(name.partition(".")[0])
                        depth = name.count(".") + (file.name == "__init__.py")
                        import_roots.update(Path(os.path.abspath(file)).parents[depth : depth + 1])  # noqa: PTH100

    def store_code(self, directory: Path, size: int) -> None:
        for name, content in self._captured_files.items():
            with open_atomic(directory / name) as file:
                file.write(content)

    def with_stored_code(self, directory: Path) -> Self:
        name, _, function = self.target.rpartition(":")
        target = f"{Path(name).name}:{function}" if is_outside_path(name) else self.target
        stored = self.model_copy(update={"target": target})
        stored._base = directory
        stored._snapshot = StoredSnapshot(directory, stored.file)
        return stored

    def create_module(self, size: int) -> nn.Module:
        name = self.target.rpartition(":")[2]
        functions = {key: value for key, value in vars(self.execute_file()).items() if callable(value)}
        require_known("function", name, functions)
        with report_user_code_errors(self.file):
            return functions[name](**self.args)

    def execute_file(self) -> ModuleType:
        require(self.file.is_file(), f"{self.file} does not exist")
        spec = spec_from_file_location(f"shuffletruffle_custom_{self.file.stem}", self.file)
        assert spec
        module = sys.modules[spec.name] = module_from_spec(spec)
        with report_user_code_errors(self.file):
            exec(compile(self.file.read_bytes(), self.file, "exec"), vars(module))
        return module


def is_outside_path(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts
