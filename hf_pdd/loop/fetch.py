"""Fetching and collating one batch as the user's loader would, while keeping track of its rows."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info
from transformers import set_seed

from .labels import class_ids, filled, find_labels, label_key, label_sums

# Sorting shows at once. Summing every mask of every batch would cost more than it could find.
_ROWS_SUMMED = 64


class Ticket(NamedTuple):
    """An order for one batch. It carries all that changes, so persistent workers need no other news."""

    rows: list[int]
    start: int
    epoch: int
    seed: int


class Fetched(NamedTuple):
    batch: Any
    slots: np.ndarray
    """Where each row of the batch stands in its round."""
    classes: list[int] | None
    """Each row's class before the collator, which may mix labels."""


@dataclass
class Fetcher(Dataset[Fetched]):
    dataset: Any
    collate: Callable[[Any], Any]
    takes_lists: bool
    """The data set is indexed with a whole batch of rows, as under `DataLoader(batch_size=None)`."""
    keys: list[str]
    worker_init: Callable[[int], None] | None
    epoch: int | None = None
    reorders: bool = False
    summed: int = 0

    def init_worker(self, worker_id: int) -> None:
        # The user's code looks for its own data set here.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init is not None:
            self.worker_init(worker_id)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch

    def __getitem__(self, ticket: Ticket) -> Fetched:
        if get_worker_info() is not None:
            # No checkpoint holds a worker's random state, so each batch has its own.
            set_seed(ticket.seed)
            self.set_epoch(ticket.epoch)
        items = self._items(ticket.rows)
        slots = np.arange(ticket.start, ticket.start + len(ticket.rows))
        if not isinstance(items, list) or len(items) != len(slots):
            return Fetched(self.collate(items), slots, None)

        # A data set may return None for a broken row, for its collator to leave out.
        present = [item for item in items if item is not None]
        if len(present) < len(items):
            slots = slots[[item is not None for item in items]]
        classes = class_ids(present, self.keys) if present else None
        batch = self._collate(items, present)
        labels = find_labels(batch, self.keys)
        if classes is not None and isinstance(labels, Tensor) and labels.ndim == 1:
            order = self._collated_order(present, classes, labels.tolist())
            if order is not None:
                slots, classes = slots[order], [classes[i] for i in order]
        elif classes is None and isinstance(labels, Tensor) and labels.ndim > 1:
            order = self._order_by_sums(present, labels)
            slots = slots if order is None else slots[order]
        return Fetched(batch, slots, classes)

    def _order_by_sums(self, items: list[Any], labels: Tensor) -> list[int] | None:
        """`_collated_order`, for rows that have many labels each."""
        if self.summed >= _ROWS_SUMMED and not self.reorders and len(labels) == len(items):
            return None
        self.summed += len(items)
        before = label_sums([find_labels(item, self.keys) for item in items])
        return self._collated_order(items, before, label_sums(labels)) if before else None

    def _items(self, rows: list[int]) -> Any:
        if self.takes_lists:
            return self.dataset[rows]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(rows)
        return [self.dataset[row] for row in rows]

    def _collate(self, items: list[Any], present: list[Any]) -> Any:
        label = find_labels(present[0], self.keys) if present else None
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

    def _collated_order(self, items: list[Any], before: list[int], after: list[int]) -> list[int] | None:
        """Which item each row of the batch came from, if the collator sorts or filters them.

        `before` and `after` tell the rows apart: each one's class, or the sum of its labels.
        """
        same_size = len(before) == len(after)
        if not self.reorders and (before == after or (same_size and sorted(before) != sorted(after))):
            return None
        # Collate again with places for labels, and see where they end up. A collator that looks labels up may fail.
        with suppress(LookupError, TypeError, ValueError):
            tagged = [self._relabelled(item, place) for place, item in enumerate(items)]
            places = find_labels(self.collate(tagged), self.keys)
            order = [int(place.max()) for place in places]
            if places.ndim > 1 and order == list(range(len(items))):
                return None  # It rewrites the labels, and their sums only seemed to swap.
            if min(order) >= 0 and [before[place] for place in order] == after:
                self.reorders = True
                return order
        one_each = class_ids(items, self.keys) is not None
        if one_each and same_size and len(set(zip(before, after, strict=True))) == len(set(before)):
            return None  # It only renames the classes.
        raise ValueError(
            "The collator reorders or removes rows in a way that cannot be repeated, so PDD cannot tell which "
            "prediction is whose. Keep the rows in the order given; shuffle in the sampler."
        )

    def _relabelled(self, item: Any, place: int) -> Any:
        label = filled(find_labels(item, self.keys), place)
        if isinstance(item, Mapping):
            return {**item, label_key(item, self.keys) or self.keys[0]: label}
        return (*item[:-1], label)
