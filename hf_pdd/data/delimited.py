"""Cutting CSV and TSV text into records."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .columns import LABEL_NAMES, named

Records = list[tuple[int, list[str]]]
"""Each record's first line, from 1, and its cells."""

_QUOTED = re.compile(r'(?=.*(,|""))"([^"]|"")*"')
# A cell that runs over this many lines, each of which would do for a row, may well have a stray quote.
_SUSPECT_LINES = 4


def split_records(path: Path, text: str, quotes: str | None) -> Records:
    """`quotes` is as for `DataOptions`. By default they enclose cells, unless the text reads only without that."""
    csv.field_size_limit(2**31 - 1)
    if declared := re.match(r'"?sep=(.)"?[\r\n]', text):  # Excel's
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = max("\t,;|" if ".tsv" in path.suffixes else ",;\t|", key=lambda sign: _evenness(text, sign))
    if '"' not in text or quotes == "none":
        return list(_records(text, separator, csv.QUOTE_NONE))
    # The lines are a table as they stand, and no writer has put the header in quotes.
    plain = quotes is None and _is_rectangle(text, separator)
    enclosed: Records = []
    try:
        enclosed.extend(_records(text, separator, csv.QUOTE_MINIMAL))
    except csv.Error as error:
        if not plain:
            line = enclosed[-1][0] if enclosed else 0
            raise ValueError(
                f"In {path}, a cell after line {line} starts with a quote but does not end "
                f"with one ({error}). Enclose that cell in quotes and double those inside it, or use --quotes none."
            ) from None
        return list(_records(text, separator, csv.QUOTE_NONE))
    if plain and separator == "\t":
        whole = {cell for _, cells in enclosed for cell in cells}
        # Rows that a stray quote has swallowed show by their labels, which other rows have too.
        if (
            inner := {piece for cell in whole if "\n" in cell for piece in re.split("[\t\n]", cell)}
        ) and not inner & whole:
            return enclosed
        typed = list(_records(text, separator, csv.QUOTE_NONE))
        # A writer encloses cells with a quote, which it doubles, or a comma. A file that does otherwise is typed.
        if not all(_QUOTED.fullmatch(cell) for _, cells in typed for cell in cells if '"' in cell):
            return typed
    for line, cells in enclosed if plain else ():
        if sum(cell.count("\n") for cell in cells) >= _SUSPECT_LINES - 1:
            raise ValueError(
                f"In {path}, the quote on line {line} either opens a cell of several lines, or is stray and swallows "
                "the rows after it. Use --quotes csv for the first, or --quotes none for the second."
            )
    return enclosed


def _records(text: str, separator: str, quoting: int, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    options: dict = {"quoting": quoting, "strict": strict, "skipinitialspace": separator != "\t"}
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")  # a StringIO would take four bytes a character
    reader, line = csv.reader(lines, delimiter=separator, **options), 1
    for cells in reader:
        if any(cells):
            yield line, cells
        line = reader.line_num + 1


def _evenness(text: str, separator: str) -> int:
    """How many of the first records have the same number of cells, above one. A usual header breaks a tie."""
    records = [cells for _, cells in islice(_records(text[: 2**16], separator, csv.QUOTE_MINIMAL, False), 99)]
    counts = Counter(len(cells) for cells in records if len(cells) > 1)
    return max(counts.values(), default=0) + bool(counts and named(records[0], LABEL_NAMES))


def _is_rectangle(text: str, separator: str) -> bool:
    records = (cells for _, cells in _records(text, separator, csv.QUOTE_NONE))
    header = next((cells for cells in records if len(cells) > 1), None)
    if header is None or all(cell.startswith('"') for cell in header if cell):
        return False
    return all(len(cells) == len(header) for cells in records)
