"""Reading CSV and TSV files with any common delimiter and encoding, for label tables and class maps."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from shuffletruffle.errors import UserError

DELIMITERS = "\t;|,"  # A tie goes to the earlier one, which is less likely to occur inside a cell.
SAMPLE_ROW_COUNT = 1000
MAX_TABLE_BYTES = 256 * 2**20
WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
# Decoding as Windows-1252 never fails. Text in another encoding shows as runs of accented letters, or rare symbols.
MOJIBAKE = re.compile(r"[^\0-\x7f]{3}|(?<![A-Za-z])[^\0-\x7f]{2}(?![A-Za-z])|[ƒ†‡ˆ˜¤¦¨¬¯¸]|[A-Za-z][¹³±¿][A-Za-z]")  # noqa: RUF001


class UnknownEncodingError(UserError):
    """The encoding of a table could not be detected."""


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_table(path: Path, encoding: str | None = None) -> list[Row]:
    """Return the non-blank rows of `path`, padded to equal length, with cells stripped and in NFC form.

    The delimiter is detected, and so is the encoding unless `encoding` is set.
    """
    text = read_text(path, encoding)
    if declaration := re.match(r"sep=(.)\s*?[\r\n]", text):  # Excel's syntax for declaring the delimiter.
        delimiter = declaration[1]
        text = text[declaration.end() - 1 :]  # The line break stays, so that line numbers are correct.
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: count_aligned_rows(text, candidate))
    try:
        rows = list(parse_rows(text, delimiter))
    except csv.Error as error:
        raise UserError(
            f"{path} is not a CSV or TSV table: {error}. Save it again, or move it out of the data directory"
        ) from error
    column_count = max((len(row.cells) for row in rows), default=0)
    return [Row(line_number, cells + [""] * (column_count - len(cells))) for line_number, cells in rows]


def read_text(path: Path, encoding: str | None) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than the limit for tables, {MAX_TABLE_BYTES // 2**20} MiB")
    content = path.read_bytes()
    if content.startswith(WORKBOOK_SIGNATURES):
        raise UserError(f"{path} is a workbook. Save it as CSV")
    if encoding:
        try:
            return content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise UserError(f"cannot read {path} with `--encoding {encoding}`: {error}") from error
    match = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=9).best()
    if match is None or (match.encoding == "cp1252" and MOJIBAKE.search(str(match))):
        raise UnknownEncodingError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252. Pass `--encoding`, such as shift_jis or cp1251"
        )
    return str(match)


def count_aligned_rows(text: str, delimiter: str) -> int:
    """Return how many of the first lines of `text` have the most common nonzero number of `delimiter`s."""
    lines = islice(io.StringIO(text, newline=None), SAMPLE_ROW_COUNT)
    delimiter_counts = (re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines)  # Outside quotes.
    return max(Counter(filter(None, delimiter_counts)).values(), default=0)


def parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    has_unpaired_quote = text.count('"') % 2 == 1
    for cells in reader:
        if has_unpaired_quote and any("\n" in cell for cell in cells):
            raise csv.Error(f"a quotation mark before line {reader.line_num} is never closed")
        normalized_cells = [unicodedata.normalize("NFC", cell).strip() for cell in cells]
        if any(normalized_cells):
            yield Row(reader.line_num, normalized_cells)
