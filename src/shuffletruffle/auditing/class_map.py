"""Reading the user's map from the data's classes to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from shuffletruffle.data.readers.split_names import split_words
from shuffletruffle.data.tables import read_table
from shuffletruffle.errors import UserError
from shuffletruffle.params.base import read_yaml, suggest_matches

ClassMap = dict[str, list[str]]  # From a class of the data to the model's classes that count as correct for it.
ClassMapSource = str | PathLike[str] | Mapping[Any, Any]
HEADER_WORDS = {"folder", "directory", "class", "label", "name", "category", "data", "dataset", "source", "from"}


def normalize_name(name: str) -> str:
    """Return `name` in lowercase, with each run of whitespace, hyphens and underscores replaced by one space."""
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip(" .")


def read_class_map(source: ClassMapSource, data_classes: list[str], encoding: str | None) -> ClassMap:
    """Read `source`: a dictionary, a JSON or YAML file, or a table in `encoding`. Keys must be `data_classes`."""
    classes_by_alias = {normalize_name(name): name for name in data_classes} | {name: name for name in data_classes}
    source_name = "the class map" if isinstance(source, Mapping) else source
    class_map: ClassMap = defaultdict(list)
    for index, (name, targets) in enumerate(read_entries(source, encoding)):
        data_class = classes_by_alias.get(name) or classes_by_alias.get(normalize_name(name))
        is_header = index == 0 and is_table(source) and (not name or HEADER_WORDS.intersection(split_words(name)))
        if data_class is None and is_header:
            continue
        if data_class is None:
            raise UserError(
                f"{source_name}: {name!r} is not a class of the data{suggest_matches(name, data_classes)}. "
                "Each entry has the data's class first, and then the model's. A header must start with `label`"
            )
        if not targets:
            raise UserError(f"{source_name}: {name!r} is mapped to no class")
        class_map[data_class] += targets
    return dict(class_map)


def is_table(source: ClassMapSource) -> bool:
    return not isinstance(source, Mapping) and Path(source).suffix.lower() not in (".json", ".yaml", ".yml")


def read_entries(source: ClassMapSource, encoding: str | None) -> list[tuple[str, list[str]]]:
    """Return each entry of `source` as a class of the data and a list of the model's classes."""
    if isinstance(source, Mapping):
        return list_mapping_entries(source)
    path = Path(source)
    if not path.is_file():
        raise UserError(f"the `--classes` file {source} does not exist")
    if is_table(source):
        return [(name, list(filter(None, targets))) for _, (name, *targets) in read_table(path, encoding)]
    mapping = read_yaml(path)
    if not isinstance(mapping, Mapping):
        raise UserError(f"{source} must map each class of the data to a class of the model, or to a list of them")
    return list_mapping_entries(mapping)


def list_mapping_entries(mapping: Mapping[Any, Any]) -> list[tuple[str, list[str]]]:
    return [
        (str(name), list(map(str, targets)) if isinstance(targets, list | tuple) else [str(targets)])
        for name, targets in mapping.items()
    ]
