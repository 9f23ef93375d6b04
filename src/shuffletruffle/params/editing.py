"""Changing a YAML file while keeping its comments and layout."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from shuffletruffle.files import write_text


def create_yaml(*, indent_sequences: bool = False) -> YAML:
    """Return a round-trip parser that formats as `dvc exp run -S` does or, with `indent_sequences`, as dvc.yaml."""
    yaml = YAML()
    yaml.preserve_quotes = True
    if indent_sequences:
        yaml.width = 1000
        yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


@contextmanager
def edit_yaml(path: Path, *, indent_sequences: bool = False) -> Iterator[Any]:
    """Yield the document in `path`, and write it back unless the block raises an exception."""
    yaml = create_yaml(indent_sequences=indent_sequences)
    document = yaml.load(path)
    yield document
    text = io.StringIO()
    yaml.dump(document, text)
    write_text(path, text.getvalue())
