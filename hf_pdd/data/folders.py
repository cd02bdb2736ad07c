"""Reading images or recordings from folders, one folder a class.

`datasets`' own `imagefolder` takes a class named `train` or `test_tube` for a split and drops the others.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from datasets import Dataset, DatasetInfo

from .columns import SOURCE
from .split_names import Sources, split_in, split_of
from .store import FILE_TYPE, default_cache_dir, write_table

logger = logging.getLogger(__name__)


class Media(NamedTuple):
    """A kind of file, and the column that holds it."""

    column: str
    extensions: tuple[str, ...]


# HEIC is listed although Pillow needs a plug-in for it: such files must be named as unreadable, not passed over.
_PICTURES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".heic",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
IMAGES = Media("image", _PICTURES)
AUDIO = Media("audio", (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff", ".opus"))
_CONTENTS = re.compile(r"[ _-]?(images?|imgs?|audio|files|data|set)$", re.IGNORECASE)


def folder_splits(root: Path, media: Media) -> Sources:
    """Find the splits of `root/SPLIT/CLASS/` or `root/CLASS/`. Each is listed only when it is called."""
    folders = subfolders(root)
    if not folders:
        return {"train": partial(_read_split, root, media)}
    # A name such as seg_train counts only on a folder of folders: test_tube is a class.
    splits = {split: each for each in folders if (split := split_in(each.name)) and _holds_folders(each, media)}
    splits |= {split: each for each in folders if (split := split_of(_CONTENTS.sub("", each.name)))}
    # A class may be called "train" too, but it holds files, not folders of them.
    if "train" in splits and (len(splits) == len(folders) or _holds_folders(splits["train"], media)):
        others = {folder.name: folder for folder in folders if folder not in splits.values()}
        return {split: partial(_read_split, folder, media) for split, folder in (others | splits).items()}
    return {"train": partial(_read_split, root, media)}


def unwrapped(folder: Path) -> Path:
    """Archives often hold one folder, which holds everything."""
    entries = list(_visible(folder))
    only = Path(entries[0].path) if len(entries) == 1 and entries[0].is_dir() else None
    return unwrapped(only) if only and not split_of(only.name) else folder


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _visible(folder) if entry.is_dir())


def files_under(folder: Path | str, media: Media) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from files_under(entry.path, media)
        elif entry.name.lower().endswith(media.extensions):
            yield entry.path


def file_cells(paths: pa.Array) -> pa.Array:
    """As `datasets` stores an image or a recording that stays on disk."""
    return pa.StructArray.from_arrays([pa.nulls(len(paths), pa.binary()), paths], fields=list(FILE_TYPE))


def _read_split(folder: Path, media: Media) -> Dataset:
    """Files lying directly in a split with no class folders have no label."""
    while len(inside := subfolders(folder)) == 1 and not _has_files(folder, media):
        if (
            not _holds_folders(inside[0], media)
            and inside[0].name != folder.name
            and _CONTENTS.sub("", inside[0].name)
        ):
            break  # the split's only class
        folder = inside[0]
    classes = {sub.name: paths for sub in subfolders(folder) if (paths := _sorted_files(sub, media))}
    if classes and _has_files(folder, media):
        logger.warning(f"Leaving out the files directly in {folder}: they are in no class folder.")
    groups: list[tuple[str | None, pa.Array]] = list(classes.items()) or [(None, _sorted_files(folder, media))]
    paths = pa.concat_arrays([group for _, group in groups])
    if not len(paths):
        example = f"CLASS/*{media.extensions[0]}"
        raise ValueError(
            f"{folder} holds no Parquet and no {media.column} files. Expected train/{example} or {example}."
        )
    labels = pa.concat_arrays([pa.repeat(pa.scalar(name, pa.string()), len(group)) for name, group in groups])
    digest = hashlib.sha256(os.fsencode(folder.absolute()))
    digest.update(paths.buffers()[2])
    index = default_cache_dir() / f"files-{digest.hexdigest()[:16]}.arrow"
    if not index.exists():
        write_table(pa.table({media.column: file_cells(paths), "label": labels, SOURCE: paths}), index)
    return Dataset.from_file(str(index), DatasetInfo(builder_name="class_folders"))


def _visible(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir")))


def _holds_folders(folder: Path, media: Media) -> bool:
    return not _has_files(folder, media) and bool(subfolders(folder))


def _has_files(folder: Path, media: Media) -> bool:
    return any(entry.name.lower().endswith(media.extensions) for entry in _visible(folder))


def _sorted_files(folder: Path, media: Media) -> pa.Array:
    return pa.array(sorted(files_under(folder.absolute(), media)), pa.string())
