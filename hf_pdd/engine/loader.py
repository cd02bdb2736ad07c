"""Fetching rows by index as the user's loader would: its data set, its collator and its workers."""

import pickle
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..introspect import rows as row_facts
from ..introspect.collator import Collator
from ..introspect.padding import unpadded_lengths
from ..rng import seed_all

WORKER_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")


class Request(NamedTuple):
    """An order for some rows. It carries all that changes, so workers need no other news."""

    rows: list[int]
    epoch: int
    seed: int
    start: int | None = None
    """The batch's position in its window. `None` asks for the rows one by one, without the collator."""


class Batch(NamedTuple):
    inputs: Any
    positions: np.ndarray
    """Where each row of `inputs` stands in its window."""
    classes: list[int] | None
    """Each row's class before the collator, which may mix labels."""
    fingerprints: np.ndarray
    lengths: np.ndarray
    row_bytes: int
    lost: bool = False
    """The collator has moved rows in a way that cannot be followed, so `positions` is a guess."""


class Fetcher(Dataset[Any]):
    """Serves requests, in a worker or in the main process."""

    def __init__(self, loader: Any, keys: list[str]) -> None:
        self.dataset, self.collator = loader.dataset, Collator(loader.collate_fn, keys)
        self.worker_init_fn = loader.worker_init_fn
        # Under `DataLoader(batch_size=None)`, the data set is indexed with a whole batch of rows.
        self.takes_lists = loader.batch_sampler is None
        self.epoch: int | None = None
        # A sample of the rows is enough to notice a changed data set.
        self.hashed_every = min(len(self.dataset) // 256 + 1, 256)

    def init_worker(self, worker_id: int) -> None:
        # The user's code looks for its own data set here.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.epoch = epoch

    def __getitem__(self, request: Request | None) -> Any:
        if request is None:
            return None
        rows, in_worker = request.rows, get_worker_info() is not None
        if in_worker or request.start is None:
            # No checkpoint holds a worker's random state or a screened view, so each request has its own seed.
            seed_all(request.seed)
            self.set_epoch(request.epoch)
        if self.takes_lists:
            items = self.dataset[rows]
        else:
            # For one row, a ready-made batch could not be told from the row itself.
            batched = (request.start is not None or len(rows) > 1) and getattr(self.dataset, "__getitems__", None)
            items = batched(rows) if batched else [self.dataset[row] for row in rows]
        if request.start is not None:
            return self.collate(items, rows, request.start)
        items = items if _one_each(items, rows) else [_row_of(items, index) for index in range(len(rows))]
        # As bytes: each tensor would take a file descriptor on its way out of a worker.
        return pickle.dumps(recursively_apply(Tensor.clone, items)) if in_worker else items

    def collate(self, items: Any, rows: list[int], start: int) -> Batch:
        one_each, fingerprints = _one_each(items, rows), np.zeros(len(rows), np.uint8)
        for index in [index for index, row in enumerate(rows) if row % self.hashed_every == 0]:
            fingerprints[index] = row_facts.fingerprint(items[index] if one_each else _row_of(items, index))
        lengths = row_facts.lengths(items) if one_each else np.zeros(len(rows))
        inputs, order, classes = (
            self.collator(items) if one_each else (self.collator.collate(items), np.arange(len(rows)), None)
        )
        size = max(row_facts.size_in_bytes(inputs) // len(rows), row_facts.size_in_bytes(items[0]) if one_each else 0)
        lengths = lengths[order]
        # Rows that are all as long may have been padded to that length, or not be tokenised yet.
        if not np.ptp(lengths) and (unpadded := unpadded_lengths(inputs, len(order))).any():
            lengths = unpadded
        return Batch(inputs, start + order, classes, fingerprints[order], lengths, size, self.collator.lost)


def _one_each(items: Any, rows: list[int]) -> bool:
    """Whether the data set gave a list of rows, and not a ready-made batch."""
    return isinstance(items, list) and len(items) == len(rows)


def _row_of(batch: Any, index: int) -> Any:
    batch = batch[0] if isinstance(batch, list) and len(batch) == 1 else batch
    values = batch if isinstance(batch, Mapping) else dict(enumerate(batch))
    return {name: value[index] for name, value in values.items() if getattr(value, "ndim", 0) and len(value) > index}


class Loader:
    """A queue of requests in front of a `DataLoader`, whose workers stay up from window to window.

    Without workers nothing is read ahead, so a checkpoint's random state is true.
    """

    def __init__(self, loader: Any, keys: list[str]) -> None:
        self.fetcher, self.persistent = Fetcher(loader, keys), loader.persistent_workers
        self.options = {name: getattr(loader, name) for name in WORKER_OPTIONS}
        self.requests: deque[Request] = deque()
        self.owed = 0
        self._results: Iterator[Any] | None = None

    def submit(self, requests: list[Request]) -> None:
        self.requests.extend(requests)
        self.owed += len(requests)

    def take(self) -> Any:
        """The result of the oldest request."""
        if self._results is None:
            fetcher = self.fetcher
            options: dict[str, Any] = {
                "collate_fn": _as_is,
                "worker_init_fn": fetcher.init_worker,
                "generator": torch.Generator(),
            }
            self._results = iter(DataLoader(fetcher, None, sampler=_endless(self.requests), **options, **self.options))
        while (result := next(self._results)) is None:
            pass
        self.owed -= 1
        return pickle.loads(result) if isinstance(result, bytes) else result

    def end_epoch(self) -> None:
        if self.owed or not self.persistent:
            self.close()

    def close(self) -> None:
        """Stop the workers now. Left to the garbage collector, each takes five seconds to give up."""
        self._results, self.owed = None, 0
        self.requests.clear()


def _endless(requests: deque[Request]) -> Iterator[Request | None]:
    """A `DataLoader` stops asking once its sampler ends, so an empty queue gives blanks."""
    while True:
        yield requests.popleft() if requests else None


def _as_is(result: Any) -> Any:
    return result
