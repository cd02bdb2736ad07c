"""Telling which column is which."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa
from datasets import Dataset, Value

from ..suggest import did_you_mean

SOURCE = "__source__"
"""A column that readers add: each row's file and line."""
LABEL_NAMES = ("label", "labels", "fine_label", "class", "category", "target", "intent", "sentiment", "topic")
TAG_NAMES = ("ner_tags", "tags", "labels", "label")
TEXT_NAMES = ("text", "sentence", "content", "review", "message", "utterance", "prompt", "question", "input")
ANSWER_NAMES = ("completion", "answer", "response", "output", "target", "label")
YES, NO = {"1", "1.0", "true"}, {"0", "0.0", "false"}
_QUOTED_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_ID_NAME = re.compile(r"(^|[_ #])(id|idx|index|uuid|key)$", re.IGNORECASE)


def names_of(rows: Dataset) -> list[str]:
    return [name for name in rows.column_names if name != SOURCE]


def named(columns: Sequence[str], usual: Sequence[str]) -> str | None:
    return next((column for name in usual for column in columns if column.lower() == name.lower()), None)


def find_column(rows: Dataset, given: str | None, flag: str, usual: Sequence[str], fitting: Sequence[str]) -> str:
    """The column that the user named, else one with a usual name, else the only one of a fitting type."""
    columns = names_of(rows)
    if given:
        if not (found := given if given in columns else named(columns, [given])):
            raise ValueError(f"There is no column {given!r}, only {columns}.{did_you_mean(given, columns)}")
        return found
    if found := named(columns, usual) or (fitting[0] if len(fitting) == 1 else None):
        return found
    raise ValueError(
        f"Say with --{flag} which of the columns {columns} to use."
        + " If those are a row of data, name the columns with --columns." * (SOURCE in rows.column_names)
    )


def text_columns(rows: Dataset, given: Sequence[str | None], label_column: str | None) -> list[str]:
    """The columns that `given` names. `None` stands for the one that holds words."""
    strings = [n for n in names_of(rows) if isinstance(kind := rows.features[n], Value) and "string" in kind.dtype]
    sample = rows.select_columns(strings)[:1000] if strings else {}

    def has_words(name: str) -> bool:
        cells = list(filter(None, sample[name]))
        return 2 * sum(any(map(str.isalpha, cell)) for cell in cells) > len(cells) and not _ID_NAME.search(name)

    fitting = [name for name in strings if name not in (label_column, *given) and has_words(name)]
    if None in given and not fitting and not named(strings, TEXT_NAMES):
        raise ValueError(
            f"None of the columns {names_of(rows)} holds text beside the labels. If one does, name it in "
            "--text_column. If they are a row of data, name the columns with --columns."
        )
    columns = [find_column(rows, name, "text_column", TEXT_NAMES, fitting) for name in given]
    if wrong := [column for column in columns if column not in strings or column == label_column]:
        raise ValueError(
            f"The column {wrong[0]!r} holds labels, or no text. Choose from {fitting} with --text_column."
        )
    if rows.data.column(columns[0]).null_count == rows.data.num_rows:
        raise ValueError(f"The column {columns[0]!r} is empty. Name the one with the text in --text_column.")
    return columns


def file_column(rows: Dataset, given: str | None, kind: str) -> Dataset:
    """The column of `rows` that holds each "image" or "audio" file."""
    fitting = [field.name for field in rows.data.schema if str(field.type).startswith(("struct<bytes", "binary"))]
    if not fitting:
        raise ValueError(f"None of the columns {names_of(rows)} holds {kind} files. For text, use a text recipe.")
    # A table's column of file names has given way to the files.
    given = None if SOURCE in rows.column_names else given
    column = find_column(rows, given, f"{kind}_column", (kind, "img"), fitting)
    if column not in fitting:
        raise ValueError(f"The column {column!r} holds no {kind} files. Choose from {fitting} with --{kind}_column.")
    return rows.select_columns(column)


def split_cells(cells: pa.Array, separators: str) -> pa.Array:
    """Lists that were saved as text: joined by `separators`, or printed by Python, NumPy or JSON."""

    def split(cell: str) -> list[str]:
        if cell[:1] + cell[-1:] == "[]" and (quoted := _QUOTED_ITEM.findall(cell)):
            with suppress(SyntaxError, ValueError):
                return [ast.literal_eval(item) for item in quoted]
        numbers = re.fullmatch(r"\[([-\d.,\s]*)\]", cell)
        pieces = re.split(r"[\s,]+", numbers[1]) if numbers else re.split(separators, cell)
        return [piece.strip() for piece in pieces if piece.strip()]

    return pa.array([split(cell or "") for cell in cells.cast(pa.string()).to_pylist()], pa.list_(pa.string()))


def with_flags_joined(rows: Dataset, name: str) -> Dataset:
    """For a table with a column of 0 and 1 for each label: add `name`, a list of those that a row has."""
    plain = [column for column in names_of(rows) if isinstance(rows.features[column], Value)]
    table = rows.select_columns(plain).with_format("arrow")[:] if plain else {}
    flags = {n: table[n].cast(pa.string()).fill_null("0").to_pylist() for n in plain}
    flags = {n: cells for n, cells in flags.items() if {cell.lower() for cell in cells} <= YES | NO}
    if len(flags) < 2:
        return rows
    held = [
        [n for n, cell in zip(flags, row, strict=True) if cell.lower() in YES]
        for row in zip(*flags.values(), strict=True)
    ]
    return rows.add_column(name, pa.array(held, pa.list_(pa.string())))
