"""Choosing the image, label and split columns of a table, a parquet file or a Hugging Face data set."""

import re
from collections.abc import Sequence

from shuffletruffle.data.readers.split_names import find_split, parse_split, split_words
from shuffletruffle.errors import UserError

LABEL_HEADER = r"(?:label|class|cls|category|target|y|species|breed|diagnosis|dx)(?:s|es|name|id|idx|index)?"
POSSIBLE_SPLIT_HEADER = r"set|part|subset|partition|dataset|usage|phase"  # Only if their cells name splits.
BOOLEANS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(["false", "no", "0", "0.0"], False)


def match_header(name: str, pattern: str) -> bool:
    """Return whether the column `name` matches `pattern`, ignoring case, digits and separators."""
    return re.fullmatch(pattern, "".join(split_words(name))) is not None


def is_split_header(name: str) -> bool:
    """Return whether the column `name` is "split", or a flag such as "is_valid"."""
    first_word, *other_words = split_words(name) or [""]
    if first_word == "is":
        return parse_split(" ".join(other_words)) is not None
    return first_word == "split" and not other_words


def choose_column(
    role: str, requested_column: str | int | None, candidates: Sequence[int], header: Sequence[str], origin: str
) -> int | None:
    """Return the index in `header` of `requested_column`, or else of the only one of `candidates`, or None.

    Args:
        role: "image", "label" or "split". Errors name the option `--ROLE-column`.
        requested_column: That option's value: a header, or a position that starts at 1.
        origin: The name of the data, for errors.
    """
    if requested_column is None:
        if len(candidates) > 1:
            names = ", ".join(header[index] or str(index + 1) for index in candidates)
            raise UserError(f"{origin}: ambiguous {role} column (candidates: {names}). Pass `--{role}-column`")
        return next(iter(candidates), None)
    if str(requested_column) in header:
        return header.index(str(requested_column))
    if str(requested_column).isdecimal() and 1 <= int(requested_column) <= len(header):
        return int(requested_column) - 1
    names = ", ".join(name or str(index + 1) for index, name in enumerate(header))
    raise UserError(f"{origin} has no column {requested_column!r} for `--{role}-column`. Its columns are {names}")


def parse_split_cell(cell: str, column_name: str) -> str | None:
    """Return the split that `cell` names. It may be a boolean if `column_name` is a flag such as "is_valid"."""
    flagged_split = find_split(column_name)
    flag = BOOLEANS.get(cell.casefold())
    if flagged_split and flag is not None:
        return flagged_split if flag else ("test" if flagged_split == "train" else "train")
    return find_split(cell)
