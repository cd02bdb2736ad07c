"""Which split a name stands for."""

import re
from collections.abc import Callable

from datasets import Dataset

Sources = dict[str, Callable[[], Dataset]]
"""Each split's loader. A split that is not used is not read."""

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}


def split_of(word: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if word.lower() in names), None)


def split_in(name: str) -> str | None:
    """The split that a word of `name` stands for, as in `seg_train`, `testset` or `trainLabels`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name)
    return next(filter(None, (split_of(re.sub("(set|data)$", "", word)) for word in words)), None)
