"""Changing one model's settings under one profile, as arguments of `dvc exp run -S`.

A value under `models` applies to every profile, and a profile passes its rows on to those that extend it. So a changed
setting becomes `auto`, the current profile's row gets the new value, and rows of other profiles preserve the old one.
"""

import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from pydantic import BaseModel

from shuffletruffle.errors import UserError
from shuffletruffle.params.base import flatten_keys, prefix_errors, require, require_known
from shuffletruffle.params.inheritance import (
    AUTO,
    ModelLayers,
    collect_layers,
    get_row_name,
    merge_settings,
    resolve_auto,
)
from shuffletruffle.pipeline.config import PipelineConfig, validate_training_config
from shuffletruffle.training.config import ModelSettings, TrainingConfig

MISSING = object()
# A key has no effect while its value here is zero. Unlike those in `DEPENDENT_SETTINGS`, it is still logged and hashed.
ENABLING_SETTINGS = {"schedule.start": "schedule.warmup", "augment.reflect": "augment.crop_padding"}


def override_settings(config: PipelineConfig, model_name: str, settings: dict[str, Any]) -> TrainingConfig:
    """Return the training config of `model_name` under `config.profile`, with `settings` applied.

    The keys of `settings` are relative to the model, such as `lr` or `augment.mix`.

    Raises:
        UserError: If the model or a setting is unknown, a value is invalid, or a setting would have no effect.
    """
    try:
        require_known("model", model_name, config.models)
        with prefix_errors(model_name):
            for name, value in flatten_keys(settings).items():
                require(value != AUTO, f"`{name}` needs a value, not {AUTO}")
            values = merge_settings(resolve_layers(config.get_layers(model_name)), expand_keys(settings))
            standalone = config.model_copy(update={"models": {model_name: values}})
            training = standalone.get_training_config(model_name)
            validate_training_config(training, config.current_profile)
            effective_values = training.model.model_dump()
            for name in flatten_keys(settings):
                is_enabled = name not in ENABLING_SETTINGS or get_value(effective_values, ENABLING_SETTINGS[name])
                is_effective = is_enabled and get_value(effective_values, name) is not MISSING
                require(is_effective, f"`{name}` has no effect with the model's other settings")
    except ValueError as error:
        raise UserError(str(error)) from error
    return training


def build_overrides(config: PipelineConfig, model_name: str, settings: dict[str, Any]) -> list[str]:
    """Return the `key=value` arguments of `-S` that apply `settings` to `model_name` under `config.profile`.

    No model changes under another profile. Under this one, the models that extend `model_name` inherit the change.
    A setting that has the requested value already needs no argument. `override_settings` describes the keys and errors.
    """
    expected_training = override_settings(config, model_name, settings)
    layers = config.get_layers(model_name)
    current_values = dump_settings(ModelSettings.model_validate(resolve_layers(layers)))
    changes = {
        name: value for name, value in flatten_keys(settings).items() if get_value(current_values, name) != value
    }
    editor = ParamsEditor(config)
    for name in dict.fromkeys(get_listed_prefix(layers.settings, name) for name in changes):
        if get_value(layers.settings, name) != AUTO:
            editor.set_value(f"models.{model_name}", editor.config.models[model_name], name, AUTO)

    for profile, model in list_profile_models(config):
        is_target = (profile, model) == (config.profile, model_name)
        if profile == config.profile and not is_target:
            continue
        try:
            previous_values = resolve_layers(collect_layers(model, config.models, profile, config.profiles))
        except ValueError:  # The model cannot be trained under this profile, so it has no values to preserve.
            continue
        expected_values = merge_settings(previous_values, expand_keys(changes if is_target else {}))
        # A setting that the model omitted had its default value, which is the same under every profile.
        editor.update_row(profile, model, expected_values, defaults=current_values)

    if editor.config.get_training_config(model_name) != expected_training:
        raise UserError(
            f"{model_name}: a profile cannot set {', '.join(changes)}. Edit `models` in params.yaml instead"
        )
    return editor.overrides


class ParamsEditor:
    """Edits a copy of `config`, and records each edit in `overrides`."""

    def __init__(self, config: PipelineConfig) -> None:
        self.config = config.model_copy(deep=True)
        self.overrides: list[str] = []

    def set_value(self, parent_key: str, parent: dict[str, Any], name: str, value: Any) -> None:
        """Set the dotted `name` to `value` in `parent`, which is the mapping under `parent_key` in params.yaml."""
        if value and isinstance(value, dict) and isinstance(get_value(parent, name), dict):
            for key, item in value.items():  # Hydra does not merge new keys into an existing mapping.
                self.set_value(parent_key, parent, f"{name}.{key}", item)
            return
        prefix = "++" if get_value(parent, name) is MISSING else ""
        self.overrides.append(f"{prefix}{parent_key}.{name}={format_value(value)}")
        parent |= merge_settings(parent, expand_keys({name: value}))

    def update_row(self, profile: str, model: str, expected_values: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Edit the row of `model` in `profile`, so that each `auto` resolves to `expected_values`, else `defaults`."""
        layers = collect_layers(model, self.config.models, profile, self.config.profiles)
        for name, value in flatten_keys(layers.settings).items():
            expected = get_value(expected_values, name, default=get_value(defaults, name))
            if value == AUTO and get_value(layers.row, get_row_name(name)) != expected:
                rows = self.config.profiles[profile].models
                self.set_value(f"profiles.{profile}.models", rows, f"{model}.{get_row_name(name)}", expected)


def list_profile_models(config: PipelineConfig) -> Iterator[tuple[str, str]]:
    """Yield each valid pair of a profile and a model in `config`, after the pairs that it inherits from."""
    layer_counts = {}
    for profile in config.profiles:
        for model in config.models:
            try:
                layers = collect_layers(model, config.models, profile, config.profiles)
            except ValueError:
                continue
            profile_depth = sum(layer.key.endswith(".defaults") for layer in layers.rows)
            layer_counts[profile, model] = (profile_depth, len(layers.entries), len(layers.rows))
    yield from sorted(layer_counts, key=layer_counts.__getitem__)


def resolve_layers(layers: ModelLayers) -> dict[str, Any]:
    return resolve_auto(layers.settings, layers.row, "the profile")


def dump_settings(settings: Any) -> Any:
    """Return `settings` as plain values. Unlike `model_dump`, this includes the fields that have no effect."""
    return {name: dump_settings(value) for name, value in settings} if isinstance(settings, BaseModel) else settings


def get_value(values: Any, name: str, default: Any = MISSING) -> Any:
    """Return the value under the dotted `name` in the nested `values`, or `default`."""
    for key in name.split("."):
        if not isinstance(values, dict) or key not in values:
            return default
        values = values[key]
    return values


def get_listed_prefix(values: dict[str, Any], name: str) -> str:
    """Return the dotted `name` up to its first key that is not a group in `values`, as `curriculum` is not if null."""
    key, _, rest = name.partition(".")
    return f"{key}.{get_listed_prefix(values[key], rest)}" if rest and isinstance(values.get(key), dict) else key


def expand_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with each dotted key expanded to nested dictionaries. It is the inverse of `flatten_keys`."""
    nested: dict[str, Any] = {}
    for name, value in flatten_keys(values).items():
        nested = merge_settings(nested, reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), value))
    return nested


def format_value(value: Any) -> str:
    """Format `value` in Hydra's override grammar, which `-S` uses."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(format_value, value)) + "]"
    is_bare_word = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z_]+", value)
    return value if is_bare_word else json.dumps(value, ensure_ascii=False)
