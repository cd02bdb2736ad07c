"""From a data set's raw splits to training and evaluation rows with class ids that agree."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, Value

from .flags import did_you_mean
from .options import Options
from .sources import Sources, find_splits, split_of

logger = logging.getLogger(__name__)

HELD_OUT = 0.1
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target", "intent", "sentiment", "topic")
_MOST_RATINGS = 10  # a few values such as 4.5 are classes; more are regression
_UNLABELLED = -1


@dataclass(frozen=True)
class Split:
    rows: Dataset
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Split":
        rows = np.sort(rows)
        return self if len(rows) == len(self) else Split(self.rows.select(rows), self.labels[rows])

    def sample(self, count: int) -> "Split":
        return self if count >= len(self) else self.take(self.shuffled()[:count])

    def shuffled(self) -> np.ndarray:
        """Row numbers in a random order that starts with one row of each class, and is the same in every run."""
        order = np.random.default_rng(0).permutation(len(self))
        firsts = np.unique(self.labels[order], return_index=True)[1]
        return np.concatenate([order[np.sort(firsts)], np.delete(order, firsts)])


@dataclass(frozen=True)
class Splits:
    train: Split
    eval: Split
    class_names: list[str]
    label_column: str


def load_splits(options: Options, read_folder: Callable[[Path], Sources] | None = None) -> Splits:
    sources = find_splits(str(options.dataset), options.dataset_config, read_folder)
    if "train" not in sources:
        raise ValueError(f"{options.dataset} has no train split, only {', '.join(sources)}.")
    rows = sources["train"]()
    column = find_column(rows, options.label_column, "label_column", _LABEL_COLUMNS, _class_label_columns(rows))
    names, ids = _read_labels(rows, column)
    train = _labelled(Split(rows, ids), "train")
    if len(np.unique(train.labels)) < 2:
        raise ValueError(
            f"Training needs at least two classes, and {options.dataset} has {names or 'no labels'}. "
            "Images need one folder for each class."
        )

    if options.eval_dataset:
        sources = find_splits(options.eval_dataset, None, read_folder)
    evaluation = _find_eval_split(sources, column, names, options)
    if evaluation is None:
        order = train.shuffled()
        kept = max(len(np.unique(train.labels)), len(train) - math.ceil(HELD_OUT * len(train)))
        if kept == len(train):
            raise ValueError(f"Every row has its own {column!r}, so none can be held out. Check --label_column.")
        train, evaluation = train.take(order[:kept]), train.take(order[kept:])
        logger.warning(f"There is no labelled validation or test split: holding out {len(evaluation):,} train rows.")
    train = train.sample(min(math.ceil(options.train_fraction * len(train)), options.max_train_samples or len(train)))
    return Splits(train, evaluation.sample(options.max_eval_samples or len(evaluation)), distinct(names), column)


def find_column(rows: Dataset, given: str | None, flag: str, usual: Sequence[str], fitting: Sequence[str]) -> str:
    """The column that the user named, else one with a usual name, else the only one of a fitting type."""
    columns = rows.column_names
    if given:
        if given not in columns:
            raise ValueError(f"There is no column {given!r}, only {columns}.{did_you_mean(given, columns)}")
        return given
    if named := [column for name in usual for column in columns if column.lower() == name]:
        return named[0]
    if len(fitting) == 1:
        return fitting[0]
    raise ValueError(f"Say with --{flag} which of the columns {columns} to use.")


def distinct(names: list[str]) -> list[str]:
    """Add the class id to a name that several classes share, since `label2id` could hold only one of them."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def _class_label_columns(rows: Dataset) -> list[str]:
    return [name for name, feature in rows.features.items() if isinstance(feature, ClassLabel)]


def _read_labels(rows: Dataset, column: str) -> tuple[list[str], np.ndarray]:
    """Return the split's own class names, and each row's place among them. No other column is decoded."""
    feature = rows.features[column]
    values = rows.select_columns(column).with_format("arrow")[:].column(0).combine_chunks()
    if isinstance(feature, ClassLabel):
        return list(feature.names), values.fill_null(_UNLABELLED).to_numpy()
    if isinstance(feature, Value) and feature.dtype == "null":
        return [], np.full(len(rows), _UNLABELLED)
    if not isinstance(feature, Value) or feature.dtype.startswith("float"):
        raise ValueError(f"The column {column!r} holds {feature}, and a recipe needs one class for each row.")
    encoded = values.dictionary_encode()
    # An accent can be one character or two; either way it is the same class.
    found = [unicodedata.normalize("NFC", str(value)) for value in encoded.dictionary.to_pylist()]
    if found and all(name.startswith("[") and name.endswith("]") for name in found):
        raise ValueError(f"The column {column!r} holds lists such as {found[0]}, and a recipe needs one class a row.")
    if sum(bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name)) for name in found) > max(_MOST_RATINGS, len(found) / 2):
        raise ValueError(f"The column {column!r} holds real numbers such as {found[0]}, and a recipe needs classes.")
    if found == ["-1"]:  # the Hub's mark for a split whose labels are withheld
        return [], np.full(len(rows), _UNLABELLED)
    names = sorted(set(found), key=lambda name: (int(name), name) if name.isdecimal() else (math.inf, name))
    return names, _renumber(encoded.indices.fill_null(_UNLABELLED).to_numpy(), found, names)


def _renumber(ids: np.ndarray, old_names: list[str], new_names: list[str]) -> np.ndarray:
    if old_names == new_names:
        return ids.astype(np.int64)
    places = {name: index for index, name in enumerate(new_names)}
    # The last entry serves _UNLABELLED.
    return np.array([*(places.get(name, _UNLABELLED) for name in old_names), _UNLABELLED])[ids]


def _labelled(split: Split, name: str) -> Split:
    missing = np.flatnonzero(split.labels == _UNLABELLED)
    if 0 < len(missing) < len(split):
        logger.warning(
            f"Leaving out {len(missing):,} rows of the {name} split that have no label; the first is row "
            f"{missing[0] + 1}."
        )
        return split.take(np.flatnonzero(split.labels != _UNLABELLED))
    return split


def _find_eval_split(sources: Sources, column: str, names: list[str], options: Options) -> Split | None:
    candidates = ["validation", "test", *(["train"] if options.eval_dataset else [])]
    if wanted := options.eval_split:
        candidates = [wanted if wanted in sources else split_of(wanted) or wanted]
    for name in filter(sources.__contains__, candidates):
        rows = sources[name]()
        own_names, ids = _read_labels(rows, column) if column in rows.column_names else ([], np.array([_UNLABELLED]))
        if (ids == _UNLABELLED).all():
            logger.warning(f"The {name} split has no labels (no column {column!r}, or no class folders).")
            continue
        if unknown := sorted({own_names[index] for index in np.unique(ids[ids != _UNLABELLED])} - set(names)):
            raise ValueError(
                f"The {name} split has classes that the train split lacks: {unknown[:5]}."
                f"{did_you_mean(unknown[0], names)} Rename or remove them."
            )
        return _labelled(Split(rows, _renumber(ids, own_names, names)), name)
    if options.eval_split or options.eval_dataset:
        raise ValueError(f"Found no labelled rows in {' or '.join(candidates)}. The splits are {', '.join(sources)}.")
    return None
