"""The base class and field types of settings, with validation errors that name the key in the YAML file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from shuffletruffle.errors import UserError

Count = Annotated[int, Field(gt=0)]
Counts = Annotated[list[Count], Field(min_length=1)]
Width = Annotated[int, Field(gt=0, le=2**17)]
Widths = Annotated[list[Width], Field(min_length=1, max_length=256)]
Depth = Annotated[int, Field(gt=0, le=256)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

PARAMS_FILE = Path("params.yaml")


class Settings(BaseModel):
    """An immutable pydantic model that converts no types and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                require_known("key", key, cls.model_fields)
        return values

    @classmethod
    def read(cls, path: Path = PARAMS_FILE) -> Self:
        """Read and validate the YAML file `path`."""
        return cls.parse(read_yaml(path), path)

    @classmethod
    def parse(cls, values: Any, origin: Path = PARAMS_FILE) -> Self:
        """Validate `values`. The first problem is raised as a `UserError` that names the file `origin`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{origin}: {describe_validation_error(error)}") from error


def read_yaml(path: Path) -> Any:
    """Read `path` as YAML 1.2, as DVC does, so that `3e-4` is a number for both."""
    try:
        return YAML(typ="safe").load(path)
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def require(condition: object, message: str) -> None:
    """Raise `ValueError(message)` unless `condition` holds. In a validator, pydantic adds the key."""
    if not condition:
        raise ValueError(message)


def require_known(kind: str, name: object, valid_names: Iterable[str]) -> None:
    """Raise a `ValueError` unless `name` is among `valid_names`. `kind` says what it names, such as "profile"."""
    choices = list(valid_names)
    if name not in choices:
        raise ValueError(f"unknown {kind} {name!r}{suggest_matches(name, choices)}; choose from {', '.join(choices)}")


def suggest_matches(name: object, choices: Iterable[str], max_count: int = 1) -> str:
    """Return " (did you mean ...?)" with up to `max_count` of the `choices` that resemble `name`, or ""."""
    matches = get_close_matches(str(name), choices, max_count)
    return f" (did you mean {' or '.join(map(repr, matches))}?)" if matches else ""


def describe_validation_error(error: ValidationError) -> str:
    """Format the first problem in `error` as `dotted.key: message`."""
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r}"
    return f"{key}: {message}" if key else message


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix `key` to the message of any `ValueError` that the block raises."""
    try:
        yield
    except ValidationError as error:
        separator = "." if error.errors()[0]["loc"] else ": "
        raise ValueError(key + separator + describe_validation_error(error)) from error
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


def flatten_keys(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `values` under dotted keys that start with `prefix`, as `dvc exp run -S` writes them."""
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flattened |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened
