"""Images or recordings whose labels are in a table: the Hub's `metadata.csv`, or Kaggle's `train.csv`."""

import logging
import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from .columns import LABEL_NAMES, SOURCE, named
from .folders import Media, file_cells, files_under
from .options import DataOptions
from .split_names import Sources, split_in
from .tables import read_table

logger = logging.getLogger(__name__)


class FileIndex:
    """Finds a file under `root` by its path, its name, or its name without the extension."""

    def __init__(self, root: Path, media: Media) -> None:
        self.root, self.by_name = root, defaultdict(list)
        for path in sorted(files_under(root, media)):
            name = os.path.basename(path)
            self.by_name[name].append(path)
            self.by_name[os.path.splitext(name)[0]].append(path)

    def find(self, cell: str | None, table: Path, split: str) -> list[str]:
        """The best matches for a cell of `table`."""
        cell = (cell or "").replace("\\", "/")
        found = self.by_name.get(cell.rpartition("/")[2], [])
        if len(found) > 1:
            beside, tail = os.path.normpath(table.parent / cell), os.sep + os.path.normpath(cell)
            found = [path for path in found if path == beside] or [p for p in found if p.endswith(tail)] or found
            found = [path for path in found if path.startswith(f"{table.parent}{os.sep}")] or found
            found = [p for p in found if split_in(os.path.relpath(os.path.dirname(p), self.root)) == split] or found
        return found


def listed_splits(root: Path, tables: list[Path], options: DataOptions, media: Media) -> Sources:
    """The splits that `tables` list. Empty if none of them gives labels to the files under `root`."""
    root, tables = root.absolute(), [path.absolute() for path in tables if "submission" not in path.name.lower()]
    index, parts = FileIndex(root, media) if tables else None, defaultdict(list)
    for path in tables:
        assert index is not None
        split = split_in(str(path.relative_to(root))) or "train"
        try:
            table = read_table(path, options)
        except ValueError as error:
            if _is_meant(path, options):
                raise
            logger.warning(f"Leaving out {path.name}: {error}")
            continue
        if (listed := _with_files(table, path, split, index, options, media)) is not None:
            parts[split].append(listed)
        else:
            logger.warning(f"Leaving out {path.name}: it gives no labels to these {media.column} files.")
    joined = {split: pa.concat_tables(each, promote_options="default") for split, each in parts.items()}
    return {split: partial(Dataset, table, fingerprint="listed") for split, table in joined.items()}


def _is_meant(table: Path, options: DataOptions) -> bool:
    """Whether the table's name says that it holds the labels."""
    return table.name.startswith("metadata.") or bool(split_in(table.name)) or table.name in str(options.dataset)


def _with_files(
    table: pa.Table, path: Path, split: str, index: FileIndex, options: DataOptions, media: Media
) -> pa.Table | None:
    """`table`, with the files in place of the column that names them."""
    names = [name for name in table.column_names if name != SOURCE and table[name].type == pa.string()]
    label = named(names, [options.label_column] if options.label_column else LABEL_NAMES)

    def distinct_matches(name: str) -> tuple[int, bool]:
        cells = table[name][:200].to_pylist()
        return len({cell for cell in cells if index.find(cell, path, split)}), "." in (cells[0] or "")

    given = named(names, [getattr(options, f"{media.column}_column", None) or "file_name"])
    column = given or max((name for name in names if name != label), key=distinct_matches, default=None)
    if column is None or len(names) < 2 or (not given and 2 * distinct_matches(column)[0] <= min(len(table), 200)):
        return None
    cells = table[column].to_pylist()
    found = [index.find(cell, path, split) for cell in cells]
    spread = len({os.path.dirname(paths[0]) for paths in found if paths}) > 1
    if label is None and spread and not _is_meant(path, options):
        return None  # facts about files that lie in class folders
    for source, cell, paths in zip(table[SOURCE].to_pylist(), cells, found, strict=True):
        if len(paths) > 1:
            raise ValueError(f"{source} names {cell}, which could be {paths[0]} or {paths[1]}. Give its whole path.")
    logger.info(f"Reading the labels from {path.name}, whose columns are {names}.")
    # A file that is not there stays listed, and is named when it cannot be read.
    files = pa.array(
        each[0] if each else str(path.parent / (cell or "?")) for cell, each in zip(cells, found, strict=True)
    )
    table = table.drop_columns([name for name in {column, SOURCE, media.column} if name in table.column_names])
    table = table.rename_columns(["label"]) if label is None and table.num_columns == 1 else table
    return table.append_column(media.column, file_cells(files)).append_column(SOURCE, files)
