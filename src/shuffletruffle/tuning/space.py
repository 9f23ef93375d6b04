"""The search space: parsing `--param NAME=VALUES`, and validating it against a model's settings."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from shuffletruffle.errors import UserError
from shuffletruffle.params.base import flatten_keys, require
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.overrides import build_overrides, override_settings
from shuffletruffle.training.config import TrainingConfig

if TYPE_CHECKING:
    from optuna import Trial

SYNTAX = "NAME=LOW:HIGH, NAME=LOW:HIGH:log, NAME=LOW:HIGH:STEP or NAME=A,B,C"


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high` inclusive. They are integers, at intervals of `step`, if both bounds are."""

    low: float
    high: float
    is_log: bool = False
    step: int = 1

    def __str__(self) -> str:
        suffix = ":log" if self.is_log else f":{self.step}" if self.step > 1 else ""
        return f"{self.low}:{self.high}{suffix}"

    @property
    def boundary_values(self) -> list[Any]:
        return [self.low, self.high]

    def suggest_value(self, trial: "Trial", name: str) -> Any:
        """Return the value of the setting `name` in `trial`, which is sampled on the first call."""
        if isinstance(self.low, int) and isinstance(self.high, int):
            return trial.suggest_int(name, self.low, self.high, step=self.step, log=self.is_log)
        return trial.suggest_float(name, self.low, self.high, log=self.is_log)


@dataclass(frozen=True)
class Choices:
    """Categorical values. All count as boundary values, since they have no order."""

    boundary_values: list[Any]

    def __str__(self) -> str:
        return ",".join(map(json.dumps, self.boundary_values))

    def suggest_value(self, trial: "Trial", name: str) -> Any:
        """Return the value of the setting `name` in `trial`, which is sampled on the first call."""
        encoded_values = [json.dumps(value) for value in self.boundary_values]  # Optuna cannot store a list.
        return json.loads(trial.suggest_categorical(name, encoded_values))


SearchSpace = dict[str, Interval | Choices]  # By dotted setting, in alphabetical order.


def parse_space(arguments: list[str]) -> SearchSpace:
    """Parse the `arguments` of `--param`."""
    space: SearchSpace = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        try:
            require(name and text, f"expected {SYNTAX}")
            require(name not in space, f"`{name}` has a range already")
            is_interval = re.match(r"[-+.\d][^,]*:[^,]*$", text)
            space[name] = parse_interval(text) if is_interval else parse_choices(text)
        except ValueError as error:
            raise UserError(f"--param {argument}: {error}") from error
    return dict(sorted(space.items()))


def parse_interval(text: str) -> Interval:
    low_text, high_text, *options = text.split(":", 2)
    low = parse_number(low_text)
    high = parse_number(high_text)
    require(low < high, f"LOW must be below HIGH, but {low} is not below {high}")
    if not options:
        return Interval(low, high)
    if options == ["log"]:
        require(low > 0, f"a log range needs a positive LOW, not {low}")
        return Interval(low, high, is_log=True)
    step = int(options[0]) if options[0].isdecimal() else 0
    require(step, f"the third field must be `log` or a positive integer STEP, not {options[0]!r}")
    require(isinstance(high - low, int), "a STEP needs integer bounds. List other values as A,B,C")
    require((high - low) % step == 0, f"HIGH - LOW must be a multiple of the STEP {step}")
    return Interval(low, high, step=step)


def parse_number(text: str) -> float:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise ValueError(f"the bound {text!r} is not a finite number")


def parse_choices(text: str) -> Choices:
    try:
        values = YAML(typ="safe").load(f"[{text}]")
        encoded_values = {json.dumps(value, allow_nan=False) for value in values}
    except (YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"expected {SYNTAX}") from error
    require(values, f"expected {SYNTAX}")
    require(len(encoded_values) == len(values), "a value is listed twice")
    return Choices(values)


def build_boundary_configs(config: PipelineConfig, model_name: str, space: SearchSpace) -> list[TrainingConfig]:
    """Return training configs of `model_name` in `config` that cover every bound and choice of `space`.

    Settings constrain each other, so each value is combined with the first values of the others, and with their last.

    Raises:
        UserError: If a value is invalid in both combinations.
    """
    corners = [{name: values.boundary_values[index] for name, values in space.items()} for index in (0, -1)]
    configs: dict[str, TrainingConfig] = {}
    for name, values in space.items():
        for value in values.boundary_values:
            errors = []
            for settings in (corner | {name: value} for corner in corners):
                try:
                    if (key := json.dumps(settings)) not in configs:
                        build_overrides(config, model_name, settings)  # Raises if `-S` cannot express the settings.
                        configs[key] = override_settings(config, model_name, settings)
                except UserError as error:
                    errors.append(f"with {format_settings(settings)}: {error}")
            if len(errors) == len(corners):
                raise UserError(f"--param is invalid {errors[0]}")
    return list(configs.values())


def format_settings(settings: dict[str, Any]) -> str:
    """Return `settings` as `name=value` pairs, with floats rounded to four significant digits."""
    values = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in settings.items()}
    return ", ".join(f"{name}={value}" for name, value in values.items())


def match_setting_types(space: SearchSpace, configs: list[TrainingConfig]) -> SearchSpace:
    """Return `space` with float bounds for the settings that are floats in `configs`, so that 0:1 is continuous."""
    space = dict(space)
    for config in configs:
        for name, value in flatten_keys(config.model.model_dump()).items():
            interval = space.get(name)
            if isinstance(interval, Interval) and isinstance(value, float) and interval.step == 1:
                space[name] = replace(interval, low=float(interval.low), high=float(interval.high))
    return space
