"""Padding: how much of a row it is, and the columns that no row of a batch needs, as under `padding="max_length"`."""

import copy
from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from .labels import label_key

_MULTIPLE = 8  # tensor cores want it, and there are fewer widths to check


def tokens(item: Any) -> int:
    """A row's length without its padding; 0 for a row without a mask."""
    with suppress(TypeError, ValueError):  # ragged, as a row's choices are
        if isinstance(item, Mapping) and "attention_mask" in item:
            return int(np.count_nonzero(np.asarray(item["attention_mask"])))
    return 0


def unpadded_lengths(inputs: Any, rows: int) -> np.ndarray:
    """The same for each of a batch's `rows`, for a collator that tokenises."""
    mask = _mask(inputs, rows)
    return np.zeros(rows, int) if mask is None else mask.count_nonzero(1).cpu().numpy()


def needed_width(inputs: Any, rows: int, label_keys: list[str]) -> int | None:
    """The width from which on a batch of text holds only padding. `None` if it has none to spare."""
    mask = _mask(inputs, rows) if isinstance(inputs, dict | UserDict) and "input_ids" in inputs else None
    # Reading a mask on the device would make the host wait in every step.
    if mask is None or not mask.is_cpu or mask[:, -1].any() or not mask.any():
        return None
    width = (int(mask.any(0).nonzero()[-1]) // _MULTIPLE + 1) * _MULTIPLE
    if width >= mask.shape[1]:
        return None
    tails = {key: value[:, width:] for key, value in _aligned(inputs).items()}
    # A decoder's labels can go on past the mask, and a label on padding is part of the loss.
    labelled = (key := label_key(inputs, label_keys)) in tails and (tails[key] >= 0).any()
    return None if labelled or any((tail != tail[0, 0]).any() for tail in tails.values()) else width


def trimmed(inputs: Any, width: int) -> Any:
    """A copy of a batch with its first `width` columns, at least as many as `needed_width` gave."""
    inputs = copy.copy(inputs)
    inputs.update({key: value[:, :width].contiguous() for key, value in _aligned(inputs).items()})
    return inputs


def _mask(inputs: Any, rows: int) -> Tensor | None:
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows else None


def _aligned(inputs: Any) -> dict[Any, Tensor]:
    shape = inputs["attention_mask"].shape
    return {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.shape == shape}
