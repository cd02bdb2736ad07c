"""Finding the splits of a data set on the Hub or on disk."""

import glob
import hashlib
import logging
import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import datasets
from datasets import Dataset, DatasetDict
from filelock import FileLock
from huggingface_hub.utils import HFValidationError, validate_repo_id

from . import tables
from .folders import Media, folder_splits, unwrapped
from .listings import listed_splits
from .options import DataOptions
from .split_names import SPLIT_NAMES, Sources, split_in, split_of
from .store import default_cache_dir

logger = logging.getLogger(__name__)

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def hub_id(dataset: str) -> str | None:
    """`dataset`, if it is not on this disk and has the form of a Hub id."""
    if Path(dataset).expanduser().exists() or dataset.lower().endswith((".parquet", *tables.SUFFIXES, *ARCHIVES)):
        return None
    try:
        validate_repo_id(dataset)
    except HFValidationError:
        return None
    return dataset


def find_splits(dataset: str, options: DataOptions, media: Media | None = None, config: str | None = None) -> Sources:
    """`media` is the kind of file that a row stands for. Without it, the rows are those of tables."""
    path = Path(dataset).expanduser()
    if hub_id(dataset):
        return _configured(dataset, config)
    if not path.exists():
        raise FileNotFoundError(f"{dataset} does not exist. Give a Hub id, a folder or a file.")
    if config and path.is_file():
        raise ValueError(f"{dataset} is one file, and has no configurations. Remove --dataset_config.")
    if config:
        return _configured(str(path), config)
    if path.is_file() and not path.name.lower().endswith(ARCHIVES):
        if media and path.name.lower().endswith(tables.SUFFIXES):
            if listed := listed_splits(path.parent, [path], options, media):
                return {"train": next(iter(listed.values()))}
            raise ValueError(f"{path} lists no {media.column} files that lie beside it. For text, use a text recipe.")
        parts = {} if options.sheet else {split_in(name): name for name in tables.parts(path, options)}
        if "train" in parts and len(parts) > 1:
            return {
                split: partial(_read, [path], replace(options, sheet=name)) for split, name in parts.items() if split
            }
        return {"train": partial(_read, [path], options)}
    path = unwrapped(unpacked(path))
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _loaded(datasets.load_from_disk(str(path)))
    if not media:
        ends = (".parquet", *tables.SUFFIXES)
        near, below = _files(path, ends, (1,)), _files(path, ends, (2,))
        if not near + below:
            raise ValueError(f"{path} holds no Parquet, CSV, TSV, JSON or Excel files.")
        return _by_split(path, near + below, options)
    if files := _files(path, (".parquet",)):
        return _by_split(path, files, options)
    files = sorted({*_files(path, tables.SUFFIXES), *_files(path, ("metadata.csv", "metadata.jsonl"), depths=(2,))})
    listed = listed_splits(path, [file for file in files if file.parent == path or _lists(file)], options, media)
    return listed if "train" in listed else folder_splits(path, media) | listed


def unpacked(path: Path) -> Path:
    """A folder as it is, and for an archive its copy in the cache of `datasets`."""
    if path.is_dir():
        return path
    stamp = repr((path.resolve(), path.stat().st_size, path.stat().st_mtime_ns))
    folder = default_cache_dir() / f"archive-{hashlib.sha256(stamp.encode()).hexdigest()[:16]}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(unfinished := folder.with_suffix(".partial"), ignore_errors=True)
            try:
                if path.suffix.lower() == ".zip":
                    with zipfile.ZipFile(path) as zipped:
                        zipped.extractall(unfinished)
                else:
                    with tarfile.open(path) as tarred:
                        tarred.extractall(unfinished, filter="data")
            except (zipfile.BadZipFile, tarfile.TarError, EOFError, RuntimeError) as error:
                raise ValueError(f"Cannot unpack {path}: {error}. Unpack it yourself, and give the folder.") from None
            unfinished.replace(folder)
    return folder


def _lists(file: Path) -> bool:
    """Whether a table in a subfolder may list files. In a class folder it is clutter."""
    return file.name.startswith("metadata.") or bool(split_in(f"{file.parent.name} {file.name}"))


def _configured(dataset: str, config: str | None) -> Sources:
    """The splits of a data set with a card. Asked for one split, `load_dataset` would still fetch and convert all."""

    def load(split: str) -> Dataset:
        with _hub_errors(dataset):
            # Given files, `datasets` sets the card's features aside, so they are passed on too.
            only = {"data_files": {split: list(files[split])}, "features": builder.info.features}
            return datasets.load_dataset(dataset, config, split=split, verification_mode="no_checks", **only)

    with _hub_errors(dataset):
        builder = datasets.load_dataset_builder(dataset, config)
    files = builder.config.data_files
    return _named({str(split): partial(load, str(split)) for split in files})


@contextmanager
def _hub_errors(dataset: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not hub_id(dataset):
            raise
        raise ValueError(
            f"{dataset} is not a local path, and loading it from the Hub failed: {error}\nIf it is gated, accept its "
            f"terms at https://huggingface.co/datasets/{dataset} and run `hf auth login`. "
            "To use a local copy, give its path as --dataset."
        ) from error


def _loaded(data: Dataset | DatasetDict) -> Sources:
    splits = data if isinstance(data, DatasetDict) else {"train": data}
    return _named({name: partial(splits.__getitem__, name) for name in splits})


def _named(sources: Sources) -> Sources:
    """A split keeps an unusual name only where its usual one is taken."""
    return {
        name if split_of(name) in (None, *sources) else str(split_of(name)): load for name, load in sources.items()
    }


def _files(root: Path, suffixes: tuple[str, ...], depths: tuple[int, ...] = (1, 2)) -> list[Path]:
    """Look in `root`, or else one level down: never through a million images."""
    for depth in depths:
        found = (
            Path(root, name)
            for name in glob.iglob(os.sep.join("*" * depth), root_dir=root)
            if name.lower().endswith(suffixes)
        )
        if files := sorted(file for file in found if not file.name.startswith("~$")):  # Excel's lock files
            return files
    return []


def _by_split(root: Path, files: list[Path], options: DataOptions) -> Sources:
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(split_in(str(file.relative_to(root))) or file.stem.partition("-")[0], []).append(file)
    if not groups.keys() & SPLIT_NAMES.keys():
        groups = {"train": files}
    for split in groups.keys() - SPLIT_NAMES.keys():
        names = ", ".join(file.name for file in groups[split])
        logger.warning(f"Not training on {names}: to include a file, put 'train' in its name.")
    return {split: partial(_read_best, group, options) for split, group in groups.items()}


def _read_best(files: list[Path], options: DataOptions) -> Dataset:
    """A split's files may be copies of one another in other folders or formats, and JSON files are often settings."""

    def rank(file: Path) -> tuple[bool, bool, int]:
        return file.suffix.lower() != ".parquet", file.suffix.lower() == ".json", len(file.parts)

    best = min(map(rank, files))
    used, others = ([file for file in files if (rank(file) == best) == wanted] for wanted in (True, False))
    if others or 1 < len(used) <= 10:
        left_out = f", and leaving out {', '.join(file.name for file in others[:10])}" * bool(others)
        logger.warning(f"Reading {', '.join(file.name for file in used[:10])} as one split{left_out}.")
    return _read(used, options)


def _read(files: list[Path], options: DataOptions) -> Dataset:
    if files[0].name.lower().endswith((*tables.SUFFIXES, ".txt")):
        return tables.read_tables(files, options)
    if files[0].suffix.lower() != ".parquet":
        raise ValueError(f"Cannot read {files[0]}. Give a folder, an archive, or a Parquet, CSV, JSON or Excel file.")
    try:
        return Dataset.from_parquet([glob.escape(str(file.absolute())) for file in files])
    except (ValueError, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(f"Cannot read the Parquet files in {files[0].parent}: {error.__cause__ or error}") from error
