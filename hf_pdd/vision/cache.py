"""A one-time copy of the training images at a size that decodes faster."""

import hashlib
import io
import os
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, concatenate_datasets
from filelock import FileLock
from PIL import Image
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset
from tqdm.auto import tqdm

from ..data.store import FILE_TYPE, default_cache_dir, write_table
from ..workers import START_METHOD
from .decode import ImageFile, decode_image, read_bytes
from .encoded import read_files

QUALITY = 90
SHARD_ROWS = 2048


def resized_copy(files: Dataset, size: int, cache_dir: Path | None = None, workers: int = 0) -> Dataset:
    """Return `files`, row for row, with no shorter side above `size` pixels.

    The copy is written a shard at a time, so an interrupted call loses only the shards under way.
    """
    folder = (cache_dir or default_cache_dir()) / f"resized-{size}-q{QUALITY}-{_identity(files)}"
    folder.mkdir(parents=True, exist_ok=True)
    shards = {
        folder / f"{start:09d}.arrow": range(start, min(start + SHARD_ROWS, len(files)))
        for start in range(0, len(files), SHARD_ROWS)
    }
    # Other processes wait here, not at a barrier, which would time out.
    with FileLock(folder / "lock"):
        if missing := [(path, rows) for path, rows in shards.items() if not path.exists()]:
            writer = _ShardWriter(files.with_format("arrow"), missing, size)
            context = START_METHOD if workers else None
            done = len(files) - sum(len(rows) for _, rows in missing)
            with tqdm(desc=f"Resizing into {folder}", total=len(files), initial=done, unit="image") as bar:
                for count in DataLoader(writer, None, num_workers=workers, multiprocessing_context=context):
                    bar.update(count)
    return concatenate_datasets([Dataset.from_file(str(path)) for path in shards])


class _ShardWriter(TorchDataset[int]):
    """Writes a shard for each item, so that a `DataLoader` spreads the work."""

    def __init__(self, files: Dataset, shards: list[tuple[Path, range]], size: int) -> None:
        self.files, self.shards, self.size = files, shards, size

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> int:
        path, rows = self.shards[index]
        resized = [_resized(file, self.size) for file in read_files(self.files, rows)]
        write_table(pa.table({"image": pa.array(resized, FILE_TYPE)}), path)
        return len(rows)


def _resized(file: ImageFile | None, size: int) -> ImageFile | None:
    try:
        data = read_bytes(file)
        image = decode_image(data)
    except Exception:  # left as it is, for training to name and count
        return file
    if (scale := size / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
        image.info.clear()
        image.save(buffer := io.BytesIO(), "JPEG", quality=QUALITY)
        data = buffer.getvalue()
    return ImageFile(bytes=data, path=file and file["path"])


def _identity(files: Dataset) -> str:
    """Changes with the rows, and with the files that they point to."""
    digest = hashlib.sha256(files._fingerprint.encode())
    for chunk in files.data.column(0).chunks:
        if pa.types.is_struct(chunk.type):
            for path in chunk.field("path").filter(chunk.field("bytes").is_null()).drop_null().to_pylist():
                with suppress(OSError):
                    stat = os.stat(path)
                    digest.update(f"{stat.st_size} {stat.st_mtime_ns} ".encode())
    return digest.hexdigest()[:16]
