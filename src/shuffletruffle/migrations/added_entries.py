"""Extracting the entries that a user added to the tables of release 0.2.0, as the source of a plugin module."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from shuffletruffle.migrations.imports import RENAMED_IMPORTS

TABLE_NAMES = {"KINDS", "METRICS", "ACCURACY_METRICS"}
RENAMED_ATTRIBUTES = {"current": "current_profile", "both": "sizes", "training": "get_training_config"}
RENAMED_KIND_FIELDS = {"words": "description", "edit": "function"}


class UnmovableEditError(Exception):
    """The user changed or removed code of the release, and did not only add to it."""


def extract_table_entries(source: str, base_source: str, module_name: str) -> str:
    """Return a module with what `source` adds to the tables in `base_source`, and the definitions that this needs.

    A definition that the library still has is imported from `module_name`, for `rewrite_imports` to update.
    """
    statements, base_statements = parse_statements(source), parse_statements(base_source)
    tables = {name: node for node in statements for name in list_bound_names(node) & TABLE_NAMES}
    for base_node in base_statements:
        for name in list_bound_names(base_node) & tables.keys():
            remove_base_entries(tables[name], base_node)
    added = find_added_statements(statements, [node for node in base_statements if not is_table(node)])
    for child in (child for node in added for child in ast.walk(node)):
        if isinstance(child, ast.Call) and ast.unparse(child.func) == "Kind":
            for keyword in child.keywords:
                keyword.arg = keyword.arg and RENAMED_KIND_FIELDS.get(keyword.arg, keyword.arg)
    library_names = {name.rpartition(".")[2] for name in RENAMED_IMPORTS if name.rpartition(".")[0] == module_name}
    for index, node in enumerate(statements):
        if node not in added and (names := list_bound_names(node) & library_names):
            statements[index] = ast.ImportFrom(module_name, [ast.alias(name) for name in sorted(names)], 0)
    plugin = format_statements(select_dependencies(statements, added), source)
    return re.sub(r"\bKINDS\b", "PERTURBATION_KINDS", plugin)


def extract_stage_settings(source: str, base_source: str) -> str:
    """Return a module whose `create_settings` gives the settings of the stages that `source` adds to `base_source`."""
    statements, base_statements = parse_statements(source), parse_statements(base_source)
    function, base_function = find_plan_function(statements), find_plan_function(base_statements)
    *local_statements, settings, plans = function.body
    *base_local_statements, base_settings, base_plans = base_function.body
    find_added_statements(local_statements, base_local_statements)
    table = remove_base_entries(settings, base_settings)
    added_plans = remove_base_entries(plans, base_plans)
    for key, value in zip(added_plans.keys, added_plans.values, strict=True):
        match key, value:
            case ast.Constant(name), ast.Call(ast.Name("plan"), [ast.Constant(stage), values], []) if name == stage:
                table.keys.append(key)
                table.values.append(values)
            case _:
                raise UnmovableEditError
    result = ast.Return(table)
    function.body = select_dependencies([*local_statements, result], [result])
    function.name, function.args.args, function.returns = "create_settings", [ast.arg("study")], None
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute):
            node.attr = RENAMED_ATTRIBUTES.get(node.attr, node.attr)
        elif isinstance(node, ast.Name) and node.id == "folder_state":  # `create_settings` does not get it.
            raise UnmovableEditError
    added = find_added_statements(statements, [node for node in base_statements if node is not base_function])
    return format_statements(select_dependencies(statements, added), source)


def parse_statements(source: str) -> list[ast.stmt]:
    """Return the top-level statements of `source`, without its docstring."""
    module = ast.parse(source)
    return module.body[1:] if ast.get_docstring(module) else module.body


def find_plan_function(statements: list[ast.stmt]) -> ast.FunctionDef:
    for node in statements:
        if isinstance(node, ast.FunctionDef) and node.name == "study_plans" and len(node.body) > 2:
            return node
    raise UnmovableEditError


def is_table(node: ast.stmt) -> bool:
    return bool(list_bound_names(node) & TABLE_NAMES)


def is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def find_added_statements(statements: list[ast.stmt], base_statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return those of `statements` that `base_statements` lacks, which must all be among them. Imports are ignored."""
    dumps = {ast.dump(node): node for node in statements if not is_import(node)}
    base_dumps = {ast.dump(node) for node in base_statements if not is_import(node)}
    if not base_dumps <= dumps.keys():
        raise UnmovableEditError
    return [node for dump, node in dumps.items() if dump not in base_dumps]


def remove_base_entries(statement: ast.stmt, base_statement: ast.stmt) -> Any:
    """Remove the entries of `base_statement` from the list or dictionary in `statement`, and return that literal."""
    table, base_table = getattr(statement, "value", None), getattr(base_statement, "value", None)
    if isinstance(table, ast.List) and isinstance(base_table, ast.List):
        table.elts = [table.elts[index] for index in find_added_indices(table.elts, base_table.elts)]
    elif isinstance(table, ast.Dict) and isinstance(base_table, ast.Dict):
        indices = find_added_indices(split_dictionary(table), split_dictionary(base_table))
        table.keys, table.values = [table.keys[index] for index in indices], [table.values[index] for index in indices]
    else:
        raise UnmovableEditError
    return table


def split_dictionary(table: ast.Dict) -> list[ast.expr]:
    return [ast.Dict([key], [value]) for key, value in zip(table.keys, table.values, strict=True)]


def find_added_indices(entries: list[ast.expr], base_entries: list[ast.expr]) -> list[int]:
    dumps, base_dumps = list(map(ast.dump, entries)), set(map(ast.dump, base_entries))
    if not base_dumps <= set(dumps):
        raise UnmovableEditError
    return [index for index, dump in enumerate(dumps) if dump not in base_dumps]


def select_dependencies(statements: list[ast.stmt], roots: Iterable[ast.stmt]) -> list[ast.stmt]:
    """Return `roots` and those of `statements` that they need, in the order of `statements`."""
    selected = set(roots)
    while True:
        used_names = {child.id for node in selected for child in ast.walk(node) if isinstance(child, ast.Name)}
        needed = {node for node in statements if list_bound_names(node) & used_names}
        if needed <= selected:
            break
        selected |= needed
    for node in selected:
        if isinstance(node, ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used_names]
    return [node for node in statements if node in selected]


def list_bound_names(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    names = (child for target in targets for child in ast.walk(target) if isinstance(child, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def format_statements(statements: list[ast.stmt], source: str) -> str:
    """Return `statements` as a module. One that is unchanged keeps its comments and layout from `source`."""
    lines, original_dumps = source.split("\n"), set(map(ast.dump, ast.parse(source).body))
    blocks = ["\n".join(ast.unparse(node) for node in statements if is_import(node))]
    for node in statements:
        if is_import(node):
            continue
        if ast.dump(node) in original_dumps and not getattr(node, "decorator_list", None):
            blocks.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
        else:
            blocks.append(ast.unparse(node))
    return "\n\n\n".join(filter(None, blocks)) + "\n"
