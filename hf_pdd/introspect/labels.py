"""Finding the labels in a row, a batch or a data set."""

import hashlib
import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset


def label_keys(label_names: list[Any]) -> list[str]:
    """Where to look for the labels, best first. Several `label_names` do not say which one the logits are for."""
    return [*(label_names if len(label_names) == 1 else []), "labels", "label", "label_ids"]


def label_key(holder: Any, keys: list[str]) -> str | int | None:
    """The key of the labels in a row or a batch. In a tuple they come last, unless an index is given."""
    if isinstance(holder, Mapping):
        return next((key for key in keys if holder.get(key) is not None), None)
    index = keys[0] if isinstance(keys[0], int) else -1
    return index if isinstance(holder, tuple | list) and len(holder) > 1 else None


def find_labels(holder: Any, keys: list[str]) -> Any:
    key = label_key(holder, keys)
    return None if key is None else holder[key]


def scalar_labels(items: list[Any], keys: list[str]) -> list[Any] | None:
    """Each fetched row's label, if rows have one number or string for a label."""
    key = label_key(items[0], keys)
    first = None if key is None else items[0][key]
    if isinstance(first, Tensor | np.ndarray | np.generic) and math.prod(first.shape) == 1:
        return [np.asarray(item[key]).item() for item in items]
    return [item[key] for item in items] if isinstance(first, Real | str) else None


def label_sums(rows: Any) -> list[int]:
    """The sum of each row's labels, which padding leaves as it is. Empty unless each is an array of numbers."""
    try:
        return [round(float(np.fmax(np.asarray(labels), 0).sum())) for labels in rows]
    except TypeError, ValueError:
        return []


def filled(labels: Any, value: int) -> Any:
    """Labels of the same shape and container, all set to `value`."""
    array = np.full(np.shape(labels), value)
    if array.ndim == 0 or isinstance(labels, list):
        return array.tolist()
    return torch.from_numpy(array) if isinstance(labels, Tensor) else array


def label_digest(dataset: Any, keys: list[str]) -> str | None:
    """A hash of all labels in order, where each is one value that can be read without fetching its row."""
    labels = _stored_labels(dataset, keys)
    if labels is None:
        return None
    text = json.dumps(labels, default=lambda value: value.tolist() if hasattr(value, "tolist") else None)
    return hashlib.sha256(text.encode()).hexdigest()


def _stored_labels(dataset: Any, keys: list[str]) -> list[Any] | None:
    if isinstance(dataset, Subset):
        labels = _stored_labels(dataset.dataset, keys)
        return None if labels is None else [labels[i] for i in dataset.indices]
    if isinstance(dataset, list):
        first = find_labels(dataset[0], keys)
        scalar = isinstance(first, Real | str) or getattr(first, "ndim", None) == 0
        return [find_labels(item, keys) for item in dataset] if scalar else None
    if isinstance(dataset, datasets.Dataset):
        key = label_key(dataset.features, keys)
        if isinstance(dataset.features.get(key), datasets.Value | datasets.ClassLabel):
            return dataset.select_columns(key).with_format("arrow")[:][key].to_pylist()
    for name in ("labels", "targets"):  # the usual names, torchvision's among them
        labels = getattr(dataset, name, None)
        if isinstance(labels, Tensor | np.ndarray) and labels.shape == (len(dataset),):
            return labels.tolist()
    return None
