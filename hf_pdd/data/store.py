"""Tables kept on disk and memory-mapped, so that processes and workers share one copy."""

from pathlib import Path

import datasets
import pyarrow as pa

from ..files import atomic_write

FILE_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def default_cache_dir() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE, "hf_pdd")


def write_table(table: pa.Table, path: Path) -> None:
    """Write a file that `Dataset.from_file` reads."""
    with atomic_write(path) as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
