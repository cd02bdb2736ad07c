"""Padding that no row of a batch needs, as when a tokenizer pads to `max_length`."""

from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from .rows import copied

_MULTIPLE = 8  # tensor cores want it, and a compiled model meets fewer shapes


def tokens(item: Any) -> int:
    """A row's length without its padding; 0 for a row without a mask."""
    with suppress(TypeError, ValueError):  # ragged, as a row's choices are
        if isinstance(item, Mapping) and "attention_mask" in item:
            return int(np.count_nonzero(np.asarray(item["attention_mask"])))
    return 0


def trimmed(inputs: Any) -> Any | None:
    """A copy of a batch without the last columns, where they are all padding. `None` if there are none."""
    mask = inputs.get("attention_mask") if isinstance(inputs, dict | UserDict) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.any():
        return None
    width = (int(mask.any(0).nonzero()[-1]) // _MULTIPLE + 1) * _MULTIPLE
    aligned = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.shape == mask.shape}
    # A decoder's labels can have the mask's shape, and go on past it.
    if width >= mask.shape[1] or any((value[:, width:] != value[0, -1]).any() for value in aligned.values()):
        return None
    inputs = copied(inputs)
    inputs.update({key: value[:, :width].clone() for key, value in aligned.items()})
    return inputs
