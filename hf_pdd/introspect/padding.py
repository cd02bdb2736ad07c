"""Padding: how much of a row it is, and the columns that no row of a batch needs, as under `padding="max_length"`."""

import copy
from bisect import bisect_right
from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from .labels import label_key

# Four to an octave, so that there are few to check. Tensor cores want multiples of 8.
_WIDTHS = sorted({8, 16, 24, *(quarters * 2**octave for quarters in (4, 5, 6, 7) for octave in range(3, 20))})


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


def is_text(inputs: Any, rows: int) -> bool:
    """Whether this is a batch that `trimmed` can cut. Reading a mask on the device would make the host wait."""
    mask = _mask(inputs, rows)
    return mask is not None and mask.is_cpu and isinstance(inputs, dict | UserDict) and "input_ids" in inputs


def needed_width(inputs: Any, rows: int, label_keys: list[str]) -> int | None:
    """The least of the usual widths past which a batch holds only padding. `None` if it has none to spare."""
    if not is_text(inputs, rows) or (mask := inputs["attention_mask"])[:, -1].any() or not mask.any():
        return None
    width = _WIDTHS[bisect_right(_WIDTHS, int(mask.any(0).nonzero()[-1]))]
    if width >= mask.shape[1]:
        return None
    tails = {key: value[:, width:] for key, value in _aligned(inputs).items()}
    # A decoder's labels can go on past the mask, and a label on padding is part of the loss.
    labelled = (key := label_key(inputs, label_keys)) in tails and (tails[key] >= 0).any()
    return None if labelled or any((tail != tail[0, 0]).any() for tail in tails.values()) else width


def widths(inputs: Any, needed: int | None) -> list[int]:
    """All that a batch with this `needed_width` can be cut to."""
    return [width for width in _WIDTHS if needed and needed <= width < inputs["attention_mask"].shape[1]]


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
