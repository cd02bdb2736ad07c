"""From a data set's raw splits to training and evaluation rows with class ids that agree."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from datasets import ClassLabel, Dataset

from .columns import ANSWER_NAMES, LABEL_NAMES, SOURCE, TAG_NAMES, find_column, named, with_flags_joined
from .folders import Media
from .labels import UNLABELLED, Answers, Classes, Column, Kind, distinct
from .options import DataOptions
from .sources import find_splits
from .split_names import Sources, split_of

logger = logging.getLogger(__name__)

HELD_OUT = 0.1
_CLASSES_SHOWN = 12


@dataclass(frozen=True)
class Split:
    name: str
    rows: Dataset
    labels: np.ndarray
    """As `Classes.encode` gives them."""
    numbers: np.ndarray
    """Each row's index in the split as it was read."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Split:
        if len(rows := np.sort(rows)) == len(self):
            return self
        return Split(self.name, self.rows.select(rows, keep_in_memory=True), self.labels[rows], self.numbers[rows])

    def sample(self, count: int) -> Split:
        return self if count >= len(self) else self.take(self.shuffled()[0][:count])

    def shuffled(self) -> tuple[np.ndarray, int]:
        """Row numbers in a random order that is the same in every run, and how many at its start cover all classes."""
        order = np.random.default_rng(0).permutation(len(self))
        rows, classes = memberships(self.labels[order])
        firsts = np.unique(rows[np.unique(classes, return_index=True)[1]])
        return np.concatenate([order[firsts], np.delete(order, firsts)]), len(firsts)

    def sources(self, rows: np.ndarray) -> list[str]:
        """Where to find each of `rows`: its file and line, its file, or its number."""
        if SOURCE in self.rows.column_names:
            return self.rows.select_columns(SOURCE)[rows][SOURCE]
        return [f"{self.name} row {number + 1}" for number in self.numbers[rows]]

    def without(self, unwanted: np.ndarray, why: str) -> Split:
        if unwanted.any():
            first = self.sources(np.flatnonzero(unwanted)[:1])[0]
            logger.warning(
                f"Leaving out {unwanted.sum():,} rows of the {self.name} split {why}; the first is {first}."
            )
        return self.take(np.flatnonzero(~unwanted))


@dataclass(frozen=True)
class Splits:
    train: Split
    eval: Split
    class_names: list[str]
    label_column: str

    def describe(self, inputs: list[str]) -> str:
        """What was understood, for the user to check before training."""
        sizes = class_sizes(self.train.labels, len(self.class_names))
        order = np.argsort(-sizes[: len(self.class_names)], kind="stable")
        parts = [f"{self.class_names[c][:40]!r} {sizes[c]:,}" for c in order]
        if len(parts) > _CLASSES_SHOWN:
            parts[_CLASSES_SHOWN - 4 : -4] = ["…"]
        source = "held out of train" if self.eval.name == "train" else f"the {self.eval.name} split"
        return (
            f"Rows: {len(self.train):,} to train on, and {len(self.eval):,} to evaluate on ({source}).\n"
            f"Columns: {', '.join(map(repr, inputs))} as the input, and {self.label_column!r} as the label."
        ) + f"\nClasses ({len(sizes):,}), with their training labels: {', '.join(parts)}." * bool(parts)


def memberships(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and the class ids that they hold, in pairs."""
    rows = np.arange(len(labels))
    if labels.dtype == object:
        rows, labels = np.repeat(rows, [len(ids) for ids in labels]), np.concatenate([rows[:0], *labels])
    return rows[labels >= 0], labels[labels >= 0]


def class_sizes(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(memberships(labels)[1], minlength=classes)


def load_splits(
    options: DataOptions,
    media: Media | None = None,
    kind: Kind = "single_label",
    usable: Callable[[Split, str], Split] = lambda split, label_column: split,
) -> Splits:
    """`media` is for data sets of files. `usable` may leave out rows whose input is missing."""
    _refuse_idle_options(options)
    sources = find_splits(str(options.dataset), options, media, options.dataset_config)
    if "train" not in sources:
        raise ValueError(f"{options.dataset} has no train split, only {', '.join(sources)}.")
    rows = sources["train"]()
    by_flags = (
        kind == "multi_label" and not options.label_column and not named(rows.column_names, (*LABEL_NAMES, "tags"))
    )
    rows = with_flags_joined(rows, "labels") if by_flags else rows
    typed = [n for n, feature in rows.features.items() if isinstance(getattr(feature, "feature", feature), ClassLabel)]
    usual = {"token": TAG_NAMES, "completion": ANSWER_NAMES}.get(kind, (*LABEL_NAMES, "tags"))
    name = find_column(rows, options.label_column, "label_column", usual, typed)
    column = Column.read(rows, name, kind)
    exact = rows.info.builder_name == "class_folders"
    classes = Answers(options.no_label) if kind == "completion" else Classes(column, name, options, exact, kind)

    def labelled(rows: Dataset, split: str) -> Split | None:
        rows = with_flags_joined(rows, "labels") if by_flags and split != "train" else rows
        own = named(rows.column_names, [name])
        if own is None:
            return None
        labels = classes.encode(column if split == "train" else Column.read(rows, own, kind), split)
        missing = np.array([ids is None for ids in labels]) if labels.dtype == object else labels == UNLABELLED
        found = Split(split, rows, labels, np.arange(len(rows)))
        return None if missing.all() else usable(found.without(missing, "that have no label"), own)

    train = labelled(rows, "train")
    present = list(np.unique(memberships(train.labels)[1])) if train else []
    if train is None or len(present) < 2 - (kind == "completion"):
        found = f"only {classes.names[present[0]]!r}" if present else "no labels"
        raise ValueError(
            f"Training needs at least two classes, and the training rows of {options.dataset} have {found}."
            + " Files need one folder for each class, or a table that lists them with their labels." * bool(media)
        )
    if options.eval_dataset:
        # One workbook's training sheet is not its evaluation sheet.
        same = options.eval_dataset == options.dataset
        sources = find_splits(options.eval_dataset, replace(options, sheet=None) if same else options, media)
        sources = {"eval_dataset" if split == "train" else split: load for split, load in sources.items()}
    if (evaluation := _find_eval_split(sources, labelled, name, options)) is None:
        order, needed = train.shuffled()
        if (kept := max(needed, len(train) - math.ceil(HELD_OUT * len(train)))) == len(train):
            raise ValueError(f"Every row has its own {name!r}, so none can be held out. Check --label_column.")
        train, evaluation = train.take(order[:kept]), train.take(order[kept:])
    train = train.sample(min(math.ceil(options.train_fraction * len(train)), options.max_train_samples or len(train)))
    return Splits(train, evaluation.sample(options.max_eval_samples or len(evaluation)), distinct(classes.names), name)


def _refuse_idle_options(options: DataOptions) -> None:
    files = [name.lower() for name in (options.dataset, options.eval_dataset) if name]
    for flag, kinds in {
        "sheet": (".csv", ".tsv", ".jsonl", ".parquet"),
        "columns": (".json", ".jsonl", ".parquet"),
    }.items():
        if getattr(options, flag) and all(name.endswith(kinds) for name in files):
            raise ValueError(f"--{flag} does not apply to {options.dataset}. Remove it.")


def _find_eval_split(
    sources: Sources, labelled: Callable[[Dataset, str], Split | None], column: str, options: DataOptions
) -> Split | None:
    candidates = ["validation", "test", "eval_dataset"]
    if wanted := options.eval_split:
        wanted = "eval_dataset" if options.eval_dataset and wanted == "train" else wanted
        candidates = [wanted if wanted in sources else split_of(wanted) or wanted]
    for name in filter(sources.__contains__, candidates):
        if split := labelled(sources[name](), "whole train" if name == "train" else name):
            return split
        logger.warning(f"The {name} split has no labels (no column {column!r}, or no class folders).")
    if options.eval_split or options.eval_dataset:
        raise ValueError(f"Found no labelled rows in {' or '.join(candidates)}. The splits are {', '.join(sources)}.")
    return None
