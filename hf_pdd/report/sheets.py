"""CSV files that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from ..files import atomic_write

DOUBTFUL_NAME, PREDICTIONS_NAME, CLASSES_NAME = "doubtful_rows.csv", "predictions.csv", "class_scores.csv"


def write_rows(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file).writerows(map(_cell, row) for row in rows)


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    # Excel needs the byte order mark to read UTF-8.
    with atomic_write(path) as binary, io.TextIOWrapper(binary, "utf-8-sig", newline="") as file:
        write_rows(file, [header])
        write_rows(file, rows)


def read_sheet(path: Path) -> list[list[str]]:
    """The header and the rows; nothing if there is no such file."""
    if not path.is_file():
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return list(csv.reader(file))


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, float):
        return f"{value:.4f}"
    formula = (
        isinstance(value, str) and re.match(r"\s*[=+\-@＝＋－＠]|[\t\r]", value) and not re.fullmatch(r"-\d+", value)
    )
    return f"'{value}" if formula else value
