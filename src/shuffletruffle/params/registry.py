"""Settings classes that are found by module name, among a project's plugins and then in the library."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from pydantic import BeforeValidator

from shuffletruffle.params.base import Settings, require, require_known
from shuffletruffle.plugins import import_plugin, list_plugin_names


def get_plugin_group(package: ModuleType) -> str:
    """Return the subdirectory of `plugins/` that extends `package`."""
    return package.__name__.rpartition(".")[2]


def list_module_names(package: ModuleType) -> list[str]:
    """Return the names of the modules in `package`, and of the plugins that extend it."""
    built_in_names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return sorted({*built_in_names, *list_plugin_names(get_plugin_group(package))})


def find_settings_class(package: ModuleType, key: str, name: object) -> type[Settings]:
    """Return the last class with the field `key` that the module `name` defines, as a plugin or in `package`."""
    require_known(key, name, list_module_names(package))
    plugin = import_plugin(f"{get_plugin_group(package)}.{name}")
    module = plugin or importlib.import_module(f"{package.__name__}.{name}")
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Settings)]
    matches = [cls for cls in classes if cls.__module__ == module.__name__ and key in cls.model_fields]
    require(matches, f"{module.__file__} defines no settings class with the field `{key}`")
    return matches[-1]


def create_subclass_validator(package: ModuleType, key: str) -> BeforeValidator:
    """Return a validator that parses a dictionary as the class that its entry `key` names in `package`."""

    def parse_subclass(values: Any) -> Any:
        if isinstance(values, dict):
            return find_settings_class(package, key, values.get(key)).model_validate(values)
        return values

    return BeforeValidator(parse_subclass)
