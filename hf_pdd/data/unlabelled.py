"""Rows or files to be labelled."""

from pathlib import Path

import pyarrow as pa
from datasets import Dataset, concatenate_datasets

from . import tables
from .columns import SOURCE
from .folders import Media, file_cells, files_under
from .options import DataOptions
from .sources import ARCHIVES, find_splits, unpacked


def read_unlabelled(options: DataOptions, media: Media | None = None) -> Dataset:
    """All that `options.dataset` holds: a table's rows, a text file's lines, one file, or a folder's files."""
    path = Path(str(options.dataset)).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a file or a folder.")
    if media and (path.is_dir() or path.name.lower().endswith((*media.extensions, *ARCHIVES))):
        single = path.name.lower().endswith(media.extensions) and path.is_file()
        if files := pa.array([str(path)] if single else sorted(files_under(unpacked(path), media)), pa.string()):
            return Dataset(pa.table({media.column: file_cells(files), SOURCE: files}), fingerprint="files")
    if not media and path.suffix.lower() == ".txt" and not options.columns:
        lines = enumerate(tables.read_text(path, options.encoding).split("\n"), 1)
        if not (texts := {f"{path.name}:{number}": line.strip() for number, line in lines if line.strip()}):
            raise ValueError(f"{path} has no rows.")
        name = getattr(options, "text_column", None) or "text"
        return Dataset.from_dict({name: list(texts.values()), SOURCE: list(texts)})
    return concatenate_datasets([load() for load in find_splits(str(path), options, media).values()])
