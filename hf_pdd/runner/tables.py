"""Reading CSV and JSON Lines files as people save them."""

import io
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
from datasets import Dataset

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def read_tables(paths: list[Path]) -> Dataset:
    """Every cell is text, as typed, or `None` if it is empty: `NA` and `007` are labels like any other."""
    frames = []
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
        frame = _read_csv(path, text) if path.suffix.lower() in (".csv", ".tsv") else _read_json_lines(path, text)
        frames.append(frame.map(lambda cell: cell.strip() or None, na_action="ignore").dropna(how="all"))
        if frames[-1].empty:
            raise ValueError(f"{path} has no rows.")
    return Dataset.from_pandas(pd.concat(frames).astype("string"), preserve_index=False)


def _read_csv(path: Path, text: str) -> pd.DataFrame:
    header = text.lstrip().partition("\n")[0]
    separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t|", key=header.count)
    try:
        # With header=None a row with too many cells is an error; otherwise pandas takes its first for an index.
        rows = pd.read_csv(io.StringIO(text), sep=separator, header=None, dtype=str, keep_default_na=False)
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(
            f"Cannot read {path} as a table separated by {separator!r}: {str(error).strip()}. The first line must "
            "name the columns, and a cell that holds the separator needs double quotes around it."
        ) from None
    _refuse_swallowed_rows(path, rows.fillna(""), separator)
    filled = rows.fillna("").ne("")
    rows = rows.loc[filled.any(axis=1), filled.any(axis=0)]
    names = [name.strip() or f"column {number}" for number, name in enumerate(rows[:1].to_numpy().flat, 1)]
    if len(set(names)) < len(names):
        raise ValueError(f"The first line of {path} must give each column its own name, but it reads {names}.")
    return rows[1:].set_axis(names, axis=1) if names else rows


def _refuse_swallowed_rows(path: Path, rows: pd.DataFrame, separator: str) -> None:
    """A stray quote runs on to the next one. Its cell then holds, for each line, another column's value."""
    for name, column in rows.items():
        cells = column[column.str.contains("\n", regex=False) & column.str.contains(separator, regex=False)]
        others = set(rows.drop(columns=name).to_numpy().flat) - {""} if len(cells) else set()
        for cell in cells:
            if sum(piece in others for piece in re.split(f"[\n{separator}]", cell)) >= cell.count("\n"):
                raise ValueError(
                    f"In {path}, the quote that opens {cell[:40]!r} is not closed on its line, and swallows the rows "
                    "after it. Put quotes around that whole cell, and double the quotes inside it."
                )


def _read_json_lines(path: Path, text: str) -> pd.DataFrame:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records.append({key: _as_text(value) for key, value in json.loads(line).items()})
            except (ValueError, AttributeError):
                raise ValueError(
                    f"Line {number} of {path} is not a JSON object: {line[:60]!r}. JSON Lines has one object a line."
                ) from None
    return pd.DataFrame(records, dtype=object)


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
