"""Reading CSV, TSV, JSON and workbook files as people save them."""

import bz2
import gzip
import json
import logging
import lzma
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from charset_normalizer import from_bytes
from datasets import Dataset
from python_calamine import CalamineError

from .columns import ANSWER_NAMES, LABEL_NAMES, SOURCE, TAG_NAMES, TEXT_NAMES, named
from .delimited import Records, split_records
from .options import DataOptions

logger = logging.getLogger(__name__)

_JSON, _WORKBOOKS = (".jsonl", ".ndjson", ".json"), (".xlsx", ".xlsm", ".xls", ".ods")
_COMPRESSED: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_TITLE_ROWS = 10
SUFFIXES = tuple(kind + packed for kind in (".csv", ".tsv", *_WORKBOOKS, *_JSON) for packed in ("", *_COMPRESSED))


def read_tables(paths: list[Path], options: DataOptions) -> Dataset:
    """Every cell is text as typed, a list of such, or `None` if it is empty: `NA` and `007` are labels too."""
    tables = [read_table(path, options) for path in paths]
    columns = tables[0].column_names
    for index, (path, table) in enumerate(zip(paths, tables, strict=True)):
        tables[index] = table = table.rename_columns([named(columns, [name]) or name for name in table.column_names])
        if len(set(table.column_names) & set(columns)) < min(3, len(columns)):
            raise ValueError(f"{path} has the columns {table.column_names[:-1]}, unlike {paths[0]}. Make them agree.")
    return Dataset(pa.concat_tables(tables, promote_options="default"), fingerprint="tables")


def read_table(path: Path, options: DataOptions) -> pa.Table:
    kind = (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if kind in _JSON:
        lines, columns = _from_objects(path, _json_rows(path, options))
    elif kind in _WORKBOOKS:
        sheets = _sheets(path)
        cells = sheets[_chosen(path, list(sheets), options.sheet)].to_numpy().tolist() if sheets else []
        lines, columns = _from_records(path, list(enumerate(cells, 1)), options)
    else:
        records = split_records(path, read_text(path, options.encoding), options.quotes)
        lines, columns = _from_records(path, records, options)
    if not lines:
        raise ValueError(f"{path} has no rows.")
    return pa.table({**columns, SOURCE: pa.array(f"{path.name}:{line}" for line in lines)})


def read_text(path: Path, encoding: str | None) -> str:
    try:
        with _COMPRESSED.get(path.suffix.lower(), Path).open(path, "rb") as file:
            data = file.read()
        if encoding:
            return data.decode(encoding).removeprefix("\ufeff")
    except (EOFError, LookupError, UnicodeError, gzip.BadGzipFile, lzma.LZMAError) as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None
    if (found := from_bytes(data, cp_isolation=_ENCODINGS).best()) is None:
        raise ValueError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252. Name its --encoding; utf-8 shows a stray byte."
        )
    if found.encoding == "cp1252":
        logger.info(f"Reading {path.name} as Windows-1252. If it is not, give --encoding.")
    return str(found).removeprefix("\ufeff")


def _from_records(path: Path, records: Records, options: DataOptions) -> tuple[list[int], dict[str, pa.Array]]:
    """Find the header, below any title rows, and turn the records after it into columns."""
    records = [record for record in records if any(map(str.strip, record[1]))]
    if not records:
        return [], {}
    top = [[cell.strip() for cell in cells] for _, cells in records[: _TITLE_ROWS + 1]]
    filled = [sum(map(bool, cells)) for cells in top]
    wide = [index for index, count in enumerate(filled) if count > 1] or [0]
    if sum(len(cells) > 1 for _, cells in records) <= len(records) / 2:
        wide = [0]  # One column, with a separator in some of its cells.
    known = [*options.named_columns, *LABEL_NAMES, *TAG_NAMES, *ANSWER_NAMES]
    start = next((index for index in wide if named(top[index], known)), wide[0])
    if options.columns:
        start, header = wide[0], options.columns
        numbered = top[start] == [str(number) for number in range(len(header))]  # as pandas saves a nameless table
        start += numbered or [cell.lower() for cell in top[start]] == [name.lower() for name in header]
        body = records[start:]
    else:
        header, body = top[start], [record for record in records[start + 1 :] if record[1] != records[start][1]]
        _refuse_data_as_header(path, header, body, options.named_columns)
    if titles := start - bool(options.columns and start > wide[0]):
        logger.info(f"Leaving out the {titles} title row{'s' * (titles > 1)} of {path.name}: {top[0][0][:40]!r}.")
    for line, cells in body:
        if len(cells) > len(header) and any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"{path} has {len(header)} columns, {header}, but line {line} has {len(cells)} cells. "
                "A cell that holds the separator needs double quotes around it."
            )
    columns: dict[str, pa.Array] = {}
    for at, name in enumerate(header):
        values = pa.array((cells[at].strip() or None if at < len(cells) else None for _, cells in body), pa.string())
        if name in columns:
            raise ValueError(f"The header of {path} must give each column its own name, but it reads {header}.")
        if name or values.null_count < len(values):
            columns[name or f"column {at + 1}"] = values
    return [line for line, _ in body], columns


def _refuse_data_as_header(path: Path, header: list[str], body: Records, given: list[str]) -> None:
    if named(header, (*LABEL_NAMES, *TAG_NAMES, *TEXT_NAMES, *(name for name in given if name[:1].isalpha()))):
        return
    if len(header) == 1 and " " in header[0]:
        raise ValueError(
            f"Is {header[0][:30]!r} the header of {path}? If so, give --text_column; if not, --columns text."
        )
    for at, name in enumerate(header):
        if name and (re.fullmatch(r"-?[\d.]+", name) or any(cells[at : at + 1] == [name] for _, cells in body)):
            example = ["text", *(f"text{number}" for number in range(2, len(header)))][: len(header) - 1]
            example.insert(at, "label")
            raise ValueError(
                f"{path} seems to have no header: its first row, {[cell[:30] for cell in header]}, reads like data. "
                f"Name the columns in order, as in --columns {' '.join(example)}."
            )


def parts(path: Path, options: DataOptions) -> list[str]:
    """The names of a workbook's sheets, or of a JSON object's arrays."""
    if path.suffix.lower() == ".json":
        objects = _json_objects(path, read_text(path, options.encoding))
        return list(_arrays(objects[0][1])) if len(objects) == 1 else []
    return list(_sheets(path)) if path.suffix.lower() in _WORKBOOKS else []


def _chosen(path: Path, names: list[str], wanted: str | None) -> str:
    if (wanted not in names) if wanted else len(names) > 1:
        raise ValueError(f"{path} has the sheets {names}. Choose one with --sheet.")
    return wanted or names[0]


def _sheets(path: Path) -> dict[str, pd.DataFrame]:
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise ValueError(f"Cannot read {path} as a workbook: {error}.") from None
    return {str(name): cells for name, cells in sheets.items() if not cells.empty}


def _json_objects(path: Path, text: str) -> list[tuple[int, Any]]:
    decoder, objects, at, line = json.JSONDecoder(), [], 0, 1
    while found := re.compile(r"\S").search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {error.lineno} of {path} is not valid JSON: {error.msg}.") from None
        objects.append((line, value))
        line += text.count("\n", found.start(), at)
    return objects


def _arrays(whole: Any) -> dict[str, list]:
    """The arrays of rows in a JSON object."""
    values = whole.items() if isinstance(whole, dict) else ()
    return {name: value for name, value in values if isinstance(value, list) and value and isinstance(value[0], dict)}


def _json_rows(path: Path, options: DataOptions) -> Iterable[tuple[int, Any]]:
    """Each object with its line or, in an array, its place."""
    if len(objects := _json_objects(path, read_text(path, options.encoding))) != 1:
        return objects
    if arrays := _arrays(whole := objects[0][1]):
        whole = arrays[_chosen(path, list(arrays), options.sheet)]
    elif isinstance(whole, dict) and {"columns", "data"} <= whole.keys():
        whole = [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    elif isinstance(whole, dict) and whole and all(isinstance(value, dict | list) for value in whole.values()):
        # pandas saves a table by column or by row number.
        by_row = all(name.isdecimal() for name in whole)
        whole = list(whole.values()) if by_row else pd.DataFrame(whole, dtype=object).to_dict("records")
    return enumerate(whole if isinstance(whole, list) else [whole], 1)


def _from_objects(path: Path, objects: Iterable[tuple[int, Any]]) -> tuple[list[int], dict[str, pa.Array]]:
    rows: list[tuple[int, dict[str, Any]]] = []
    names: dict[str, str] = {}
    for line, row in objects:
        if not isinstance(row, dict):
            raise ValueError(f"Entry {line} of {path} is not a JSON object: {str(row)[:60]!r}.")
        if row:
            rows.append((line, {names.setdefault(key.strip().lower(), key.strip()): v for key, v in row.items()}))
    columns = {}
    for name in names.values():
        values = [row.get(name) for _, row in rows]
        if any(isinstance(value, list) for value in values):
            lists = (value if isinstance(value, list | None) else [value] for value in values)
            columns[name] = pa.array([v and [*map(_as_text, v)] for v in lists], pa.list_(pa.string()))
        else:
            columns[name] = pa.array(map(_as_text, values), pa.string())
    return [line for line, _ in rows], columns


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="replace").decode().strip() or None  # JSON can hold half of an emoji
    return None if value is None or value != value else json.dumps(value, ensure_ascii=False)
