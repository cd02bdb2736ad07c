"""From a column of labels, spelt as people spell them, to class names and ids."""

import logging
import math
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset

from ..suggest import did_you_mean
from .columns import NO, YES, split_cells
from .options import DataOptions

logger = logging.getLogger(__name__)

Kind = Literal["single_label", "multi_label", "token", "completion"]
UNLABELLED = -1
_MOST_RATINGS = 10  # a few values such as 4.5 are classes; more are regression
_SEPARATORS = "[,;|]"
_EXACT = "If each is a class of its own, add --exact_labels."


@dataclass(frozen=True)
class Column:
    """A split's labels as they are spelt: the distinct values, and for each label its place among them, or -1."""

    values: list[str]
    indices: np.ndarray
    offsets: np.ndarray | None
    """Where a row has several labels, the bounds of each row's."""
    missing: np.ndarray
    declared: bool
    """The values are a `ClassLabel`'s names, so they need no cleaning and their order holds."""

    @classmethod
    def read(cls, rows: Dataset, name: str, kind: Kind) -> Column:
        """No other column is decoded."""
        feature, cells = rows.features[name], rows.select_columns(name).with_format("arrow")[:][0].combine_chunks()
        missing, offsets = cells.is_null().to_numpy(zero_copy_only=False), None
        lists = isinstance(cells, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        if kind in ("single_label", "completion") and lists:
            raise ValueError(
                f"The column {name!r} holds lists. Use multi_label_classification or token_classification."
            )
        if kind in ("multi_label", "token"):
            if not lists:
                cells = split_cells(cells, r"\s+" if kind == "token" else _SEPARATORS)
                missing = missing & (kind == "token" or missing.all())
            offsets = np.r_[0, np.cumsum(pc.list_value_length(cells).fill_null(0))]
            feature, cells = getattr(feature, "feature", feature), cells.flatten()
        if isinstance(feature, ClassLabel):
            return cls(list(feature.names), cells.cast(pa.int64()).fill_null(-1).to_numpy(), offsets, missing, True)
        if pa.types.is_nested(cells.type):
            raise ValueError(f"The column {name!r} holds {feature}, not labels. Check --label_column.")
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        coded = (cells.cast(pa.string()) if pa.types.is_null(cells.type) else cells).dictionary_encode()
        values = [str(value) for value in coded.dictionary.to_pylist()]
        indices = coded.indices.fill_null(-1).to_numpy()
        if kind == "multi_label" and offsets is not None and values and {v.lower() for v in values} <= YES | NO:
            (width, *others) = np.unique(np.diff(offsets)[~missing])
            if not others and width == 1:
                raise ValueError(
                    f"The column {name!r} holds one yes or no. For a column a label, remove --label_column."
                )
            if not others:  # A 0 or a 1 for each label, which is then known by its place.
                held = np.array([value.lower() in YES for value in values])[indices]
                values, indices = [str(at) for at in range(width)], np.where(held, np.arange(len(held)) % width, -1)
                return cls(values, indices, offsets, missing, True)
        return cls(values, indices, offsets, missing, False)

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.indices[self.indices >= 0], minlength=len(self.values))
        return dict(zip(self.values, counts.tolist(), strict=True))


class Classes:
    """The classes of the train split. `exact` is for names that somebody chose one by one, such as folders'."""

    def __init__(self, column: Column, name: str, options: DataOptions, exact: bool, kind: Kind) -> None:
        self.kind = kind
        self.exact = exact or options.exact_labels or column.declared
        self.unlabelled = {"", *([self._key(options.no_label)] if options.no_label else [])}
        if column.declared:
            self.names = column.values
            return
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for value, count in column.counts().items():
            spellings[self._key(value)][_tidy(value, self.exact)] += count
        sizes = {key: counts.total() for key, counts in spellings.items() if key not in self.unlabelled}
        if not self.exact:
            if all(re.fullmatch(r"-?\d+|nan", key) for key in sizes):  # an empty cell among numbers
                self.unlabelled.add("nan")
                sizes.pop("nan", None)
            self.unlabelled |= _minus_one(sizes)
            sizes = {key: size for key, size in sizes.items() if key not in self.unlabelled}
            _refuse_doubtful_classes(name, sizes, column.offsets is None)
        usual = {key: spellings[key].most_common(1)[0][0] for key in sizes}
        if merged := [
            f"{other!r} as {usual[key]!r}" for key in sizes for other in spellings[key] if other != usual[key]
        ]:
            more = f", and {len(merged) - 5} more" if len(merged) > 5 else ""
            logger.warning(f"Reading the label {', '.join(merged[:5])}{more}. {_EXACT}")
        self.names = sorted(
            usual.values(), key=lambda name: (int(name), name) if name.isdecimal() else (math.inf, name)
        )

    def encode(self, column: Column, split: str) -> np.ndarray:
        """Each row's class id or, where a row has several, an array of them. `UNLABELLED` or `None` if it has none."""
        ids = column.indices.astype(np.int64)
        if column.values == ["-1"] and split != "train":  # the Hub's mark for a split whose labels are withheld
            ids = np.full_like(ids, UNLABELLED)
        elif column.values != self.names or len(self.unlabelled) > 1:
            places = {self._key(name): index for index, name in enumerate(self.names)}
            places |= dict.fromkeys(self.unlabelled, UNLABELLED)
            if unknown := sorted(v for v, count in column.counts().items() if count and self._key(v) not in places):
                raise ValueError(
                    f"The {split} split has classes that the train split lacks: {unknown[:5]}."
                    f"{did_you_mean(unknown[0], self.names)} Rename or remove them."
                )
            ids = np.array([*(places.get(self._key(value), UNLABELLED) for value in column.values), UNLABELLED])[ids]
        if column.offsets is None:
            return ids
        if self.kind == "multi_label":  # a label that a row repeats, in any spelling, counts once
            owners = np.repeat(np.arange(len(column.missing)), np.diff(column.offsets))
            first = np.unique(owners * (len(self.names) + 1) + ids, return_index=True)[1]
            ids[np.bincount(first, minlength=len(ids)) == 0] = UNLABELLED
        rows = np.fromiter(np.split(ids, column.offsets[1:-1]), object, len(column.missing))
        rows[column.missing] = None
        return rows

    def _key(self, value: str) -> str:
        """Equal for two spellings of one label. A single letter keeps its case: `a` and `A` may be two classes."""
        value = _tidy(value, self.exact)
        return value if self.exact or len(value) == 1 else re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", " ", value.casefold())


@dataclass
class Answers:
    """Stands for `Classes` where the labels are texts. All answered rows are of one class, which has no name."""

    no_label: str | None
    names: list[str] = field(default_factory=list)

    def encode(self, column: Column, split: str) -> np.ndarray:
        return np.array([*(UNLABELLED * (value == self.no_label) for value in column.values), UNLABELLED])[
            column.indices
        ]


def distinct(names: list[str]) -> list[str]:
    """Add the class id to a name that several classes share, since `label2id` could hold only one of them."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)]


def _tidy(value: str, exact: bool) -> str:
    # An accent can be one character or two; either way it is the same class.
    value = unicodedata.normalize("NFC", value)
    return value if exact else re.sub(r"^\+?(-?\d+)([.,]0+)?$", r"\1", " ".join(value.split()))


def _minus_one(sizes: dict[str, int]) -> set[str]:
    """{"-1"} where that marks a row without a label."""
    others = sizes.keys() - {"-1"}
    if "-1" not in sizes or len(others) == 1 or any(re.fullmatch(r"-[\d.]+", key) for key in others):
        return set()
    if others != {"0", "1"}:
        return {"-1"}
    if sizes["-1"] < 0.1 * sum(sizes.values()):
        raise ValueError(
            f"The labels are 0, 1 and, on {sizes['-1']:,} rows, -1. If -1 marks a row without a label, add "
            f"--no_label=-1. {_EXACT}"
        )
    logger.warning("Taking -1 for a class beside 0 and 1. If it marks a row without a label, add --no_label=-1.")
    return set()


def _refuse_doubtful_classes(column: str, sizes: dict[str, int], one_a_row: bool) -> None:
    names, rows = list(sizes), sum(sizes.values())
    if sum(bool(re.fullmatch(r"-?\d*[.,]\d+", name)) for name in names) > max(_MOST_RATINGS, len(names) / 2):
        raise ValueError(f"The column {column!r} holds real numbers such as {names[0]}, and a recipe needs classes.")
    several = [name for name in names if re.search(rf"{_SEPARATORS}|^\[.*\]$", name)] if one_a_row else []
    pieces = {piece.strip(" []'\"") for name in names for piece in re.split(_SEPARATORS, name)}
    if several and (len(pieces) < len(names) or all(name.startswith("[") for name in names)):
        raise ValueError(
            f"The column {column!r} holds lists of labels, such as {max(several, key=len)[:60]!r}. Use the recipe "
            f"multi_label_classification. {_EXACT}"
        )
    if len(names) > max(20, rows / 2):
        raise ValueError(
            f"The column {column!r} has {len(names):,} different values in {rows:,} rows, like an id or a text. "
            f"Check --label_column. {_EXACT}"
        )
    for name in names:
        bare = "".join(char for char in unicodedata.normalize("NFD", name) if not unicodedata.combining(char))
        if bare != name and bare in sizes and len(name) > 1:
            raise ValueError(f"The labels {name!r} and {bare!r} differ only in accents. Spell them alike. {_EXACT}")


def label_settings(class_names: list[str], kind: Kind = "single_label") -> dict[str, Any]:
    """A classifier's config entries."""
    return {
        "num_labels": len(class_names),
        "id2label": dict(enumerate(class_names)),
        "label2id": {name: index for index, name in enumerate(class_names)},
        "problem_type": None if kind == "token" else f"{kind}_classification",
    }
