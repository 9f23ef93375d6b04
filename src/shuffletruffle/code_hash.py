"""Finding the files that a module imports, and hashing them regardless of comments and formatting."""

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from shuffletruffle.errors import UserError
from shuffletruffle.files import compute_sha256, hash_json
from shuffletruffle.workspace import PACKAGE

DIGEST_LENGTH = 12


def find_imported_files(entry_files: Iterable[Path], roots: list[Path], excluded: Collection[Path] = ()) -> list[Path]:
    """Return `entry_files` and their transitive imports from the library or `roots`, skipping paths in `excluded`."""
    visited = set()
    pending = list(entry_files)
    while pending:
        file = pending.pop()
        if file not in visited and not any(map(file.is_relative_to, excluded)):
            visited.add(file)
            if file.suffix == ".py":
                pending += find_direct_imports(file, tuple(roots), file.read_bytes())
    return sorted(visited)


@cache
def find_direct_imports(file: Path, roots: tuple[Path, ...], source: bytes) -> list[Path]:
    """Return the files that `file` imports. Its `source` is a parameter so that an edit invalidates the cache."""
    imports = []
    for node in walk_executed_nodes(parse_source(file, source)):
        if isinstance(node, ast.Import):
            imports += [path for alias in node.names for path in resolve_absolute_import(alias.name, roots)]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
            if node.level:
                imports += resolve_relative_import(file, node.level, names)
            else:
                imports += [path for name in names for path in resolve_absolute_import(name, roots)]
    return imports


def resolve_absolute_import(name: str, roots: Iterable[Path]) -> list[Path]:
    """Return the files that importing `name` executes: the library's, wherever it is installed, or those in `roots`."""
    search_path = [PACKAGE.parent] if name.partition(".")[0] == PACKAGE.name else roots
    return [path for root in search_path for path in find_module_files(root, name)]


def resolve_relative_import(file: Path, level: int, names: list[str]) -> list[Path]:
    """Return the files that `file` executes by importing `names` from the package `level` directories above it."""
    if level > len(file.parents):
        return []
    package = file.parents[level - 1]
    module_files = [path for name in names for path in find_module_files(package, name)]
    return [*module_files, *filter(Path.is_file, [package / "__init__.py"])]


def find_imported_packages(file: Path) -> set[str]:
    """Return the top-level package names in the absolute imports of `file`."""
    names = []
    for node in walk_executed_nodes(parse_source(file, file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def walk_executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skips the body of `if TYPE_CHECKING`."""
    yield node
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            children: Iterable[ast.AST] = node.orelse
        case _:
            children = ast.iter_child_nodes(node)
    for child in children:
        yield from walk_executed_nodes(child)


def find_module_files(root: Path, name: str) -> Iterator[Path]:
    """Yield the files under `root` of the dotted module `name` and of its parent packages, which an import executes."""
    for segment in filter(None, name.split(".")):
        root /= segment
        yield from filter(Path.is_file, (root / "__init__.py", root.with_name(f"{segment}.py")))


@cache
def parse_source(file: Path, source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}") from error


def hash_file(file: Path, *, ignore_docstrings: bool = False) -> str:
    """Return a digest of the syntax tree of a Python `file`, or of the bytes of any other."""
    if file.suffix != ".py":
        return compute_sha256(file)[:DIGEST_LENGTH]
    return hash_source(file, file.read_bytes(), ignore_docstrings)


@cache
def hash_source(file: Path, source: bytes, ignore_docstrings: bool) -> str:
    def serialize_node(node: Any) -> Any:
        """Omit empty fields and `is_lazy`, so that every Python version gives the same value."""
        match node:
            case ast.Constant(value):
                return repr(value)
            case ast.AST():
                fields = {name: serialize_node(value) for name, value in ast.iter_fields(node) if name != "is_lazy"}
                return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]
            case list():
                return [serialize_node(item) for item in node if not (ignore_docstrings and is_docstring(item))]
        return node

    return hash_json(serialize_node(parse_source(file, source)))[:DIGEST_LENGTH]


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
