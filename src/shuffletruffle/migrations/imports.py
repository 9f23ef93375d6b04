"""Updating the imports and method names in code that a user wrote for the library of release 0.2.0."""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import decode_source
from importlib.util import resolve_name as resolve_relative_name
from pkgutil import resolve_name

# What the kinds, sources, perturbations and metrics of release 0.2.0 could import, and where it is today.
RENAMED_IMPORTS = {
    f"shuffletruffle.{old}": f"shuffletruffle.{new}"
    for old, new in {
        "analysis.conditions.CLEAN": "analysis.perturbations.CLEAN",
        "analysis.conditions.Kind": "analysis.perturbations.PerturbationKind",
        "analysis.conditions.Pixels": "analysis.perturbations.Pixels",
        "analysis.conditions.shuffle": "analysis.perturbations.permute_patches",
        "analysis.metrics.class_accuracies": "analysis.metrics.compute_class_accuracies",
        "analysis.metrics.percent": "analysis.metrics.compute_percent",
        "analysis.predictions.Answers": "analysis.predictions.PredictionArrays",
        "data.dataset.require_room": "data.dataset.check_dataset_size",
        "data.download.Remote": "data.download.RemoteFile",
        "data.download.download_any": "data.download.download_from_mirrors",
        "files.atomic": "files.open_atomic",
        "models.convolution.Convolution": "models.winograd.WinogradConv2d",
        "models.foreign.Foreign": "models.external_network.ExternalNetwork",
        "models.layers.GlobalAverage": "models.layers.GlobalAvgPool",
        "models.layers.GlobalMaximum": "models.layers.GlobalMaxPool",
        "models.layers.LinearTokens": "models.layers.PatchEmbed",
        "models.layers.conv_unit": "models.layers.build_conv_block",
        "models.layers.halved": "models.layers.get_pooled_size",
        "models.layers.mlp": "models.layers.build_mlp",
        "models.layers.rising": "models.layers.compute_drop_path_rates",
        "models.transformer.learned_tokens": "models.transformer.create_learned_tokens",
        "params.base.Natural": "params.base.NonNegativeInt",
        "params.base.Share": "params.base.Fraction",
    }.items()
}
# A subclass that overrode one of these under its old name would be ignored without an error.
RENAMED_METHODS = {
    "adapt": "adapt_inputs",
    "bare": "without_pretrained_weights",
    "convolutions": "build_conv_layers",
    "create": "create_module",
    "rates": "get_dropout_rates",
    "tail": "build_fc_layers",
    "lay_out": "set_memory_format",
    "with_code_in": "with_stored_code",
}
# These are distinctive enough to be replaced wherever they occur.
RENAMED_IDENTIFIERS = {
    "for_classifier": "get_classifier_config",
    "further_tests": "extra_tests",
    "reads_folder": "reads_user_data",
}


def rewrite_imports(source: bytes, package: str, moved_modules: Mapping[str, str]) -> bytes:
    """Return `source` with absolute imports of the current names, each bound to its old name.

    Args:
        source: A module of the user's.
        package: The package that it was in, for its relative imports.
        moved_modules: The new name of each of the user's modules.
    """
    lines = source.splitlines(keepends=True)
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        statements = convert_import(node, package, moved_modules)
        if statements != [ast.unparse(node)]:
            prefix = lines[node.lineno - 1][: node.col_offset]
            suffix = lines[(node.end_lineno or node.lineno) - 1][node.end_col_offset :]
            separator = b"; " if prefix.strip() else b"\n" + prefix
            lines[node.lineno - 1 : node.end_lineno] = [prefix + separator.join(map(str.encode, statements)) + suffix]
    return b"".join(lines)


def convert_import(node: ast.ImportFrom, package: str, moved_modules: Mapping[str, str]) -> list[str]:
    """Return the statements that replace the import `node`, one for each module that its names are in today."""
    module = resolve_relative_name("." * node.level + (node.module or ""), package)
    names_by_module = defaultdict(list)
    for alias in node.names:
        path = f"{module}.{alias.name}"
        path = (
            RENAMED_IMPORTS.get(path) or moved_modules.get(path) or f"{moved_modules.get(module, module)}.{alias.name}"
        )
        new_module, _, name = path.rpartition(".")
        bound_name = alias.asname or alias.name
        names_by_module[new_module].append(name if name == bound_name else f"{name} as {bound_name}")
    return [f"from {name} import {', '.join(aliases)}" for name, aliases in names_by_module.items()]


def normalize_source(source: bytes) -> bytes:
    """Return the Python `source` in UTF-8 with LF line endings, and without a BOM or an encoding declaration."""
    return re.sub(r"\A((?:#.*\n)?)#.*coding[:=].*\n", r"\1", decode_source(source)).encode()


def rename_members(source: bytes) -> bytes:
    """Return `source` with the current names of the library's attributes, and of its settings classes' methods."""
    lines = source.splitlines(keepends=True)
    for node in filter(is_settings_class, ast.parse(source).body):
        for index in range(node.lineno, node.end_lineno or node.lineno):
            for old, new in RENAMED_METHODS.items():
                pattern = rf"(def |self\.|super\(\)\.){old}\(".encode()
                lines[index] = re.sub(pattern, rf"\1{new}(".encode(), lines[index])
    source = b"".join(lines)
    for old, new in RENAMED_IDENTIFIERS.items():
        source = re.sub(rf"\b{old}\b".encode(), new.encode(), source)
    return re.sub(rb"(\bencoder\(.*, )keep=", rb"\1query_count=", source)  # The argument of `Encoder.forward`.


def is_settings_class(node: ast.stmt) -> bool:
    """Unlike a torch module, a subclass of `Network` defines neither `__init__` nor `forward`."""
    if not (isinstance(node, ast.ClassDef) and node.bases):
        return False
    return not any(isinstance(child, ast.FunctionDef) and child.name in ("__init__", "forward") for child in node.body)


def list_missing_imports(source: bytes) -> list[str]:
    """Return the dotted names that `source` imports from shuffletruffle, and that the installed release lacks."""
    names = []
    with suppress(SyntaxError):  # The stage that runs the file reports that.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names += [f"{node.module}.{alias.name}".removesuffix(".*") for alias in node.names]
    return [name for name in names if name.startswith("shuffletruffle.") and not can_resolve(name)]


def can_resolve(name: str) -> bool:
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
