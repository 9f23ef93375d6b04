"""Formatting names, lists and settings for the report's text."""

from collections.abc import Mapping, Sequence
from typing import Any

from shuffletruffle.analysis.statistics import Estimate
from shuffletruffle.models.external.imagenet import WORDNET_ID, get_readable_name


def join_items(items: Sequence[str], max_count: int | None = None) -> str:
    """Return `items` as "a, b and c". More than `max_count` are abbreviated to three and a count."""
    *leading, last = [*items[:3], f"{len(items) - 3} others"] if max_count and len(items) > max_count else items
    return f"{', '.join(leading)} and {last}" if leading else last


def format_count(count: float, noun: str, plural: str | None = None) -> str:
    """Return `count` with `noun`, or with its `plural`, which by default ends in "s"."""
    return f"{round(count, 1):,.12g} {noun if count == 1 else plural or f'{noun}s'}"


def format_interval(estimate: Estimate) -> str:
    """Return the interval of `estimate`, with enough decimals to show a bound's sign."""
    digits = 1 if min(abs(estimate.low), abs(estimate.high)) >= 0.05 else 3
    return f"95% CI {estimate.low:z.{digits}f} to {estimate.high:z.{digits}f}"


def format_value(value: Any) -> str:
    """Return the setting `value` as a person would write it."""
    match value:
        case None:
            return "unset"
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return f"{value:.0f}" if float(value).is_integer() else f"{value:g}"
        case Mapping():
            return ", ".join(f"{key} {format_value(item)}" for key, item in value.items())
        case list() | tuple():
            return ", ".join(map(format_value, value))
    return str(value)


def format_class_name(name: str) -> str:
    """Return `name`, or its first synonym if it has one of ImageNet's WordNet ids."""
    return get_readable_name(name) if WORDNET_ID.search(name) else name
