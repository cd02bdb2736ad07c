"""Reading folders of images, one folder a class.

`datasets`' own `imagefolder` takes a class named `train` or `test_tube` for a split and drops the others.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, Features, Image, Value

from .store import IMAGE_TYPE, default_cache_dir, write_table

logger = logging.getLogger(__name__)

# HEIC is listed although Pillow needs a plug-in for it: such files must be named as unreadable, not passed over.
_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)


def folder_splits(root: Path, split_of: Callable[[str], str | None]) -> dict[str, Callable[[], Dataset]]:
    """Find the splits of `root/SPLIT/CLASS/` or `root/CLASS/`. Each is listed only when it is called.

    `split_of` gives the split that a folder's name stands for, if any.
    """
    folders = _subfolders(root)
    # A name such as seg_train counts only on a folder of folders: test_tube is a class.
    splits = {
        split: folder
        for folder in folders
        for word in re.findall("[A-Za-z]+", folder.name)
        if (split := split_of(word)) and _holds_classes(folder)
    }
    splits |= {split: folder for folder in folders if (split := split_of(folder.name))}
    only_splits = len(splits) == len(folders)
    # A class may be called "train" too, but it holds images, not folders of them.
    if "train" in splits and (only_splits or _holds_classes(splits["train"])):
        others = {folder.name: folder for folder in folders if folder not in splits.values()}
        return {split: partial(_read_split, folder) for split, folder in (others | splits).items()}
    return {"train": partial(_read_split, root)}


def _read_split(folder: Path) -> Dataset:
    """Images lying directly in a split with no class folders have no label."""
    classes = {sub.name: paths for sub in _subfolders(folder) if (paths := _sorted_images(sub))}
    if classes and _has_images(folder):
        logger.warning(f"Leaving out the images directly in {folder}: they are in no class folder.")
    groups: list[tuple[str | None, pa.Array]] = list(classes.items()) or [(None, _sorted_images(folder))]
    paths = pa.concat_arrays([group for _, group in groups])
    if not len(paths):
        raise ValueError(f"{folder} holds no Parquet files and no images. Expected train/CLASS/*.jpg or CLASS/*.jpg.")
    labels = pa.concat_arrays([pa.repeat(pa.scalar(name, pa.string()), len(group)) for name, group in groups])
    images = pa.StructArray.from_arrays([pa.nulls(len(paths), pa.binary()), paths], fields=list(IMAGE_TYPE))
    schema = Features({"image": Image(), "label": Value("string")}).arrow_schema

    digest = hashlib.sha256(os.fsencode(folder.absolute()))
    digest.update(paths.buffers()[2])
    index = default_cache_dir() / f"folder-{digest.hexdigest()[:16]}.arrow"
    if not index.exists():
        write_table(pa.table([images, labels], schema=schema), index)
    return Dataset.from_file(str(index))


def _visible(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir")))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _visible(folder) if entry.is_dir())


def _holds_classes(folder: Path) -> bool:
    return not _has_images(folder) and bool(_subfolders(folder))


def _has_images(folder: Path) -> bool:
    return any(entry.name.lower().endswith(_EXTENSIONS) for entry in _visible(folder))


def _sorted_images(folder: Path) -> pa.Array:
    return pa.array(sorted(_images(str(folder.absolute()))), pa.string())


def _images(folder: str) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path)
        elif entry.name.lower().endswith(_EXTENSIONS):
            yield entry.path
