"""Finding the labels in a row, a batch or a data set."""

import hashlib
import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset


def label_keys(label_names: list[str]) -> list[str]:
    """Where to look for the labels, best first. Several `label_names` do not say which one the logits are for."""
    return [*(label_names if len(label_names) == 1 else []), "labels", "label", "label_ids"]


def label_key(holder: Any, keys: list[str]) -> str | int | None:
    """The key of the labels in a row or a batch. In a tuple they come last."""
    if isinstance(holder, Mapping):
        return next((key for key in keys if holder.get(key) is not None), None)
    return -1 if isinstance(holder, tuple | list) and len(holder) > 1 else None


def find_labels(holder: Any, keys: list[str]) -> Any:
    key = label_key(holder, keys)
    return None if key is None else holder[key]


def class_ids(items: list[Any], keys: list[str]) -> list[int] | None:
    """Each fetched row's class, if rows have one whole number for a label."""
    key = label_key(items[0], keys)
    first = None if key is None else items[0][key]
    if isinstance(first, Integral) or (
        isinstance(first, Tensor) and first.ndim == 0 and not first.is_floating_point()
    ):
        return [int(item[key]) for item in items]
    return None


def label_sums(rows: Any) -> list[int]:
    """The sum of each row's labels, which padding leaves as it is. Empty unless each is an array of numbers."""
    try:
        return [round(float(torch.as_tensor(labels).double().clamp(min=0).nansum())) for labels in rows]
    except (TypeError, ValueError, RuntimeError):
        return []


def filled(labels: Any, value: int) -> Any:
    """Labels of the same shape and container, all set to `value`."""
    array = np.full(np.shape(labels), value)
    if array.ndim == 0 or isinstance(labels, list):
        return array.tolist()
    return torch.from_numpy(array) if isinstance(labels, Tensor) else array


def label_digest(dataset: Any, keys: list[str]) -> str | None:
    """A hash of all labels in order, where they can be read without running a transform or decoding an image."""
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
        # Masks are as large as the images; a row's first label is enough to tell a changed order.
        labels = [find_labels(item, keys) for item in dataset]
        return [label.reshape(-1)[:1] if getattr(label, "ndim", 0) > 1 else label for label in labels]
    if isinstance(dataset, datasets.Dataset):
        key = label_key(dataset.features, keys)
        feature = dataset.features.get(key)
        if isinstance(getattr(feature, "feature", feature), datasets.Value | datasets.ClassLabel):
            return dataset.select_columns(key).with_format("arrow")[:][key].to_pylist()
    for name in ("labels", "targets"):  # the usual names, torchvision's among them
        labels = getattr(dataset, name, None)
        if isinstance(labels, Tensor | np.ndarray) and labels.shape == (len(dataset),):
            return labels.tolist()
    return None
