"""Cheap facts about a fetched row, whatever it is made of."""

import copy
import zlib
from collections import UserDict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import datasets
import numpy as np
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Subset

_SEQUENCES = ("input_ids", "input_values")
_VALUES_HASHED = 1024
_LARGEST_ARRAY, _LARGEST_NESTED = 2**24, 1024


def fingerprint(item: Any) -> int:
    """A hash from 1 to 255 of a sample of the row's values."""
    checksum = 0
    for value in _values(item):
        with suppress(TypeError, ValueError):  # ragged, or not numbers
            array = np.asarray(value.encode() if isinstance(value, str) else value).reshape(-1)
            if not array.dtype.hasobject:
                checksum = zlib.crc32(array[:: len(array) // _VALUES_HASHED | 1].tobytes(), checksum)
    return checksum % 255 + 1


def lengths(items: list[Any]) -> np.ndarray:
    """The length of each row's sequence; 0 for a row without one."""
    key = next((name for name in _SEQUENCES if name in items[0]), None) if isinstance(items[0], Mapping) else None
    return np.array([len(item[key]) if key and item is not None else 0 for item in items])


def characters(item: Any) -> int:
    return sum(len(value) for value in _values(item) if isinstance(value, str))


def size_in_bytes(holder: Any) -> int:
    """Of the arrays and images in a row or a batch."""
    return sum(
        3 * value.width * value.height if isinstance(value, Image) else value.nbytes
        for value in _values(holder)
        if isinstance(value, Tensor | np.ndarray | Image)
    )


def copied(value: Any) -> Any:
    """A copy of what the user's code may change in place: containers, arrays, images and meters.

    `deepcopy` would take too long over token ids, and would copy all that a tensor is a view of.
    """
    if isinstance(value, Tensor):
        return value.clone() if value.numel() <= _LARGEST_ARRAY and not value.requires_grad else value
    if isinstance(value, np.ndarray | Image):
        return value.copy() if np.prod(value.size) <= _LARGEST_ARRAY else value
    if type(value) is tuple:
        return tuple(map(copied, value))
    meter = hasattr(value, "update") and hasattr(value, "reset") and not hasattr(value, "close")
    if not meter and not isinstance(value, list | dict | UserDict | set | deque):
        return value
    value = copy.copy(value)
    entries = getattr(value, "__dict__", {}) if meter else value
    if isinstance(entries, list | Mapping) and 0 < len(entries) <= _LARGEST_NESTED:
        for key in (
            list(entries) if isinstance(entries, Mapping) else () if np.isscalar(entries[0]) else range(len(entries))
        ):
            entries[key] = copied(entries[key])  # type: ignore[index]
    return value


def has_fixed_rows(dataset: Any) -> bool:
    """Whether the data set is sure to have no random transform."""
    if isinstance(dataset, Subset):
        return has_fixed_rows(dataset.dataset)
    return type(dataset) is list or (type(dataset) is datasets.Dataset and dataset.format["type"] != "custom")


def _values(holder: Any) -> Any:
    return holder.values() if isinstance(holder, Mapping) else holder if isinstance(holder, tuple | list) else [holder]
