"""Finding the splits of a data set on the Hub or on disk."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
from datasets import Dataset, DatasetDict
from huggingface_hub.utils import HFValidationError, validate_repo_id

from . import tables

logger = logging.getLogger(__name__)

Sources = dict[str, Callable[[], Dataset]]
"""Each split's loader. A split that is not used is not read."""

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


def split_of(word: str) -> str | None:
    return next((split for split, names in _SPLIT_NAMES.items() if word.lower() in names), None)


def hub_id(dataset: str) -> str | None:
    """`dataset`, if it is not on this disk and has the form of a Hub id."""
    path = Path(dataset).expanduser()
    if path.exists() or path.suffix.lower() in (".parquet", *tables.SUFFIXES):
        return None
    try:
        validate_repo_id(dataset)
    except HFValidationError:
        return None
    return dataset


def find_splits(dataset: str, config: str | None, read_folder: Callable[[Path], Sources] | None = None) -> Sources:
    """`read_folder` reads a folder that has no Parquet files. Without it, CSV and JSON Lines files are looked for."""
    path = Path(dataset).expanduser()
    if hub_id(dataset):
        return _configured(dataset, config)
    if not path.exists():
        raise FileNotFoundError(f"{dataset} does not exist. Give a Hub id, a folder or a file.")
    if config:
        return _configured(str(path), config)
    if path.is_file():
        return {"train": partial(_read, [path])}
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return _loaded(datasets.load_from_disk(str(path)))
    if files := _files(path, (".parquet",)):
        return _by_split(path, files)
    if read_folder:
        return read_folder(path)
    if files := _files(path, tables.SUFFIXES[:-1]) or _files(path, tables.SUFFIXES):
        return _by_split(path, files)
    raise ValueError(f"{path} holds no Parquet, CSV or JSON Lines files.")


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


def _files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Look in `root`, or else one level down: never through a million images."""
    for pattern in ("*", f"*{os.sep}*"):
        if names := [name for name in glob.iglob(pattern, root_dir=root) if name.lower().endswith(suffixes)]:
            return [root / name for name in sorted(names)]
    return []


def _by_split(root: Path, files: list[Path]) -> Sources:
    groups: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall("[A-Za-z]+", str(file.relative_to(root).with_suffix("")))
        groups.setdefault(next(filter(None, map(split_of, words)), file.stem.partition("-")[0]), []).append(file)
    if not groups.keys() & _SPLIT_NAMES.keys():
        groups = {"train": files}
    for split in groups.keys() - _SPLIT_NAMES.keys():
        names = ", ".join(file.name for file in groups[split])
        logger.warning(f"Not training on {names}: to include a file, put 'train' in its name.")
    return {split: partial(_read, group) for split, group in groups.items()}


def _read(files: list[Path]) -> Dataset:
    if files[0].suffix.lower() in tables.SUFFIXES:
        return tables.read_tables(files)
    if files[0].suffix.lower() != ".parquet":
        raise ValueError(f"Cannot read {files[0]}. Give a folder, or a Parquet, CSV or JSON Lines file.")
    try:
        return Dataset.from_parquet([glob.escape(str(file.absolute())) for file in files])
    except (ValueError, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(f"Cannot read the Parquet files in {files[0].parent}: {error.__cause__ or error}") from error
