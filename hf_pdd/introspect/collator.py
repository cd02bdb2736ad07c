"""Running the user's collator, and finding which fetched row became which row of the batch."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch import Tensor
from torch.utils.data import default_collate
from transformers.trainer_utils import RemoveColumnsCollator

from ..rng import preserved_rng
from .labels import filled, find_labels, label_key, label_sums, scalar_labels
from .rows import copied

# These only stack and pad. Following the rows through any other takes a pass over all their labels.
_IN_ORDER = (
    default_collate,
    transformers.default_data_collator,
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorForSeq2Seq,
)


@dataclass
class Collator:
    collate: Callable[[Any], Any]
    keys: list[str]
    reorders: bool = False
    lost: bool = False
    """It has moved rows in a way that cannot be followed."""

    def __call__(self, items: list[Any]) -> tuple[Any, np.ndarray, list[int] | None]:
        """The batch; for each of its rows, the index in `items`; and its class before any mixing, if it had one."""
        # A data set may return None for a broken row, for its collator to leave out.
        order = np.flatnonzero([item is not None for item in items])
        present = [items[index] for index in order]
        if not present or self.lost:
            return self.collate(items), order, None
        scalars = scalar_labels(present, self.keys)
        before = [] if self._only_stacks else scalars or label_sums(find_labels(item, self.keys) for item in present)
        batch = self._collate(items, find_labels(present[0], self.keys))
        labels = find_labels(batch, self.keys)
        rows = isinstance(labels, Tensor) and labels.ndim and not (len(labels) == 1 < len(order) <= labels.numel())
        if before and rows and (not scalars or labels.numel() == len(labels)):  # Packed rows are not followed.
            after = labels.reshape(-1).tolist() if scalars else label_sums(labels.cpu().numpy())
            if (moved := self._moved(present, batch, before, after, bool(scalars))) is not None:
                order, scalars = order[moved], scalars and [scalars[index] for index in moved]
        return batch, order, scalars if scalars and isinstance(scalars[0], int) else None

    @property
    def _only_stacks(self) -> bool:
        inner = self.collate.data_collator if isinstance(self.collate, RemoveColumnsCollator) else self.collate
        return inner in _IN_ORDER or type(inner) in _IN_ORDER

    def _collate(self, items: list[Any], label: Any) -> Any:
        if not self._only_stacks:  # Collators often pop keys, and a screened row is collated again for training.
            items = [copy.copy(item) if isinstance(item, Mapping) else item for item in items]
        label = label[0] if isinstance(label, list) and label else label
        if not isinstance(label, str):
            return self.collate(items)
        problem = ValueError(
            f"The labels are strings, such as {label!r}, and the collator does not turn them into class ids. "
            "Encode them first, for example with dataset.class_encode_column('label')."
        )
        try:
            batch = self.collate(items)
        except (TypeError, ValueError) as error:
            raise problem from error
        if not isinstance(find_labels(batch, self.keys), Tensor):
            raise problem
        return batch

    def _moved(
        self, items: list[Any], batch: Any, before: list[Any], after: list[Any], scalar: bool
    ) -> list[int] | None:
        """Which item each row of the batch came from, if the collator sorts or filters them.

        `before` and `after` tell the rows apart: each one's label, or the sum of its labels.
        """
        same_size = len(before) == len(after)
        renamed = scalar and same_size and _maps(before, after)
        if not self.reorders and same_size:
            rewritten = isinstance(before[0], str) or sorted(before) != sorted(after)
            if before == after or (rewritten and (renamed or not scalar)):
                return None
        # Collate again with indices for labels, and see where they end up. A collator that looks labels up may fail.
        with suppress(LookupError, TypeError, ValueError), preserved_rng():
            indices = find_labels(self.collate([self._relabelled(*pair) for pair in enumerate(items)]), self.keys)
            order = [int(index.max()) for index in indices]
            if not scalar and order == list(range(len(items))):
                return None  # It rewrites the labels, and their sums only seemed to swap.
            if min(order) >= 0 and [before[index] for index in order] == after:
                self.reorders = True
                return order
        self.lost = not (renamed or (same_size and self._inputs_in_order(items, batch)))
        return None

    def _inputs_in_order(self, items: list[Any], batch: Any) -> bool:
        """Whether every input that the collator only stacks or pads is still in its row. There must be one."""
        if not isinstance(items[0], Mapping) or not isinstance(batch, Mapping):
            return False
        names = [name for name in items[0] if name not in self.keys and isinstance(batch.get(name), Tensor)]
        return bool(names) and all(
            np.allclose(given := np.ravel(item[name]), row.reshape(-1)[: len(given)].cpu())
            for name in names
            for item, row in zip(items, batch[name], strict=True)
            if np.asarray(item[name]).size <= row.numel()
        )

    def _relabelled(self, index: int, item: Any) -> Any:
        label = filled(find_labels(item, self.keys), index)
        key: Any = label_key(item, self.keys)
        if isinstance(item, Mapping):
            return {**copied(item), key or self.keys[0]: label}
        return (*item[:key], label, *item[key:][1:])


def _maps(before: list[Any], after: list[Any]) -> bool:
    """Whether equal labels stayed equal."""
    return len(set(zip(before, after, strict=True))) == len(set(before))
