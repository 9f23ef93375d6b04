"""Resolving a model's settings through `extends`, `sized_as` and a profile's values for `auto`.

An *entry* is a model's settings under `models`. A *row* is what a profile supplies for that model's `auto` values.
`collect_layers` gathers both along their inheritance chains, and `resolve_auto` combines them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from shuffletruffle.params.base import flatten_keys, require, require_known

REFERENCE_KEYS = ("extends", "sized_as")
AUTO = "auto"
# A row has the settings of these groups without the group's name, as in `{epochs: 5, channels: [16, 32]}`.
UNPREFIXED_GROUPS = ("network", "augment", "curriculum", "schedule", "adam", "muon")


class Layer(NamedTuple):
    """The `values` under one `key` of params.yaml. In a list of layers, a later one takes precedence."""

    key: str
    values: dict[str, Any]


class Setting(NamedTuple):
    key: str  # The dotted key of the value in params.yaml.
    value: Any


@dataclass(frozen=True)
class ModelLayers:
    """The layers that make up one model's settings under one profile."""

    entries: list[Layer]  # Under `models`.
    rows: list[Layer]  # Under `profiles`.

    @property
    def settings(self) -> dict[str, Any]:
        return reduce(merge_settings, (layer.values for layer in self.entries), {})

    @property
    def row(self) -> dict[str, Any]:
        return reduce(merge_settings, (layer.values for layer in self.rows), {})

    def find_source(self, name: str) -> str | None:
        """Return the key in params.yaml that supplies the dotted setting `name`, or None for a default."""
        if name not in flatten_keys(self.settings):
            return None
        setting = find_setting(self.entries, name)
        if setting and setting.value == AUTO:
            setting = find_setting(self.rows, get_row_name(name))
        return setting.key if setting else None

    def list_overrides(self) -> list[tuple[Setting, Setting]]:
        """Return `(model_setting, row_setting)` wherever the model overrides a different value in a row."""
        rows = [layer for layer in self.rows if not layer.key.endswith(".defaults")]
        overrides = []
        for name, value in flatten_keys(self.settings).items():
            model_setting = find_setting(self.entries, name)
            row_setting = find_setting(rows, get_row_name(name))
            if model_setting and row_setting and value not in (AUTO, row_setting.value):
                overrides.append((model_setting, row_setting))
        return overrides


def collect_layers(
    name: str, models: Mapping[str, dict[str, Any]], profile: str, profiles: Mapping[str, Any]
) -> ModelLayers:
    """Return the layers of the model `name` under `profile`.

    Args:
        models: The unresolved entries, by name.
        profiles: By name, objects with the attributes `extends`, `sized_as`, `defaults` and `models`.
    """
    parents = {key: entry.get("extends") for key, entry in models.items()}
    lineage = list_ancestors("model", name, parents)
    entries = [
        Layer(f"models.{model}", {key: value for key, value in models[model].items() if key not in REFERENCE_KEYS})
        for model in lineage
    ]
    row_names = []
    for model in lineage:
        sizing_model = str(models[model].get("sized_as", model))
        row_names += list_ancestors("model", sizing_model, parents) if sizing_model in models else [sizing_model]
        row_names.append(model)
    return ModelLayers(entries, list_rows(profile, profiles, list(dict.fromkeys(row_names))))


def resolve_auto(settings: dict[str, Any], row: dict[str, Any], row_key: str) -> dict[str, Any]:
    """Return `settings` with each `auto` replaced by its value in `row`. Errors refer to `row` as `row_key`."""
    result = {}
    for name, value in settings.items():
        if value == AUTO:
            require(name in row, f"`{name}` is auto, but {row_key} gives it no value. Set it in one of the two")
            value = row[name]
        elif isinstance(value, dict) and name in UNPREFIXED_GROUPS:
            value = resolve_auto(value, row, row_key)
        elif isinstance(value, dict):
            group_row = row.get(name, {})
            require(isinstance(group_row, dict), f"{row_key}.{name} must hold settings")
            value = resolve_auto(value, group_row, f"{row_key}.{name}")
        result[name] = value
    return result


def check_row(settings: dict[str, Any], row: dict[str, Any]) -> None:
    """Raise a `ValueError` if `row` has a key that is not a setting in `settings`."""
    for name in row:
        require_known("setting", name, list_row_names(settings))


def list_row_names(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the keys that a row may have for a model with `settings`."""
    for name, value in settings.items():
        yield from value if name in UNPREFIXED_GROUPS and isinstance(value, dict) else [name]


def list_rows(name: str, profiles: Mapping[str, Any], row_names: list[str]) -> list[Layer]:
    """Return, for each ancestor of the profile `name` and then itself, its `defaults` and its rows `row_names`."""
    parents = {key: profile.extends or profile.sized_as for key, profile in profiles.items()}
    parents = {key: None if parent == key else parent for key, parent in parents.items()}
    layers = []
    for ancestor in list_ancestors("profile", name, parents):
        profile = profiles[ancestor]
        layers.append(Layer(f"profiles.{ancestor}.defaults", profile.defaults))
        for row in row_names:
            owner = ancestor if row in profile.models else profile.sized_as or ancestor
            if row in profiles[owner].models:
                layers.append(Layer(f"profiles.{owner}.models.{row}", profiles[owner].models[row]))
    return layers


def list_ancestors(kind: str, name: str, parents: Mapping[str, Any]) -> list[str]:
    """Return the ancestors of `name` in `parents` from the root down, ending with `name`. Errors name the `kind`."""
    ancestors = [name]
    while (parent := parents[ancestors[0]]) is not None:
        require_known(kind, parent, parents)
        require(parent not in ancestors, f"`extends` forms a cycle: {' extends '.join([*ancestors[::-1], parent])}")
        ancestors.insert(0, parent)
    return ancestors


def merge_settings(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """Merge `override` into `base` recursively. A network of a different `kind` replaces the one in `base`."""
    merged = dict(base)
    for name, value in override.items():
        inherited = base.get(name)
        are_groups = isinstance(value, dict) and isinstance(inherited, dict)
        if are_groups and inherited and value.get("kind", inherited.get("kind")) == inherited.get("kind"):
            value = merge_settings(inherited, value)
        merged[name] = value
    return merged


def find_setting(layers: list[Layer], name: str) -> Setting | None:
    """Return the dotted setting `name` from the last of `layers` that has it."""
    for layer in reversed(layers):
        if name in (values := flatten_keys(layer.values)):
            return Setting(f"{layer.key}.{name}", values[name])
    return None


def get_row_name(name: str) -> str:
    """Return the name in a row of the dotted setting `name`: "network.width" becomes "width"."""
    group, _, rest = name.partition(".")
    return rest if rest and group in UNPREFIXED_GROUPS else name
