"""A streaming data set as numbered rows, so that a run over it is one round in which each row comes once."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, Dataset

from ..errors import Unsupported
from ..rng import preserved_rng, seed_all
from .loader import WORKER_OPTIONS
from .processes import rank_and_count

# Each takes some 40 bytes, in memory and in every checkpoint.
_MOST_ROWS = 20_000_000


class StreamRows(Dataset[Any]):
    """Row `i` is the stream's `i`th, and a stream that ends starts again. Only the open window's rows are held."""

    def __init__(self, loader: Any, length: int, seed: int) -> None:
        options: Any = {name: getattr(loader, name) for name in (*WORKER_OPTIONS, "worker_init_fn")} | {
            "pin_memory": False
        }
        options["drop_last"] = loader.drop_last
        generator = torch.Generator().manual_seed(seed)
        self._loader: Any = DataLoader(
            loader.dataset, loader.batch_size, collate_fn=list, generator=generator, **options
        )
        self._length, self._seed, self._rows = length, seed, self._endless()
        self._held: dict[int, Any] = {}
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        while self._end <= index:
            # A random transform must give the same rows after a resume, whenever they are read.
            with preserved_rng():
                seed_all((self._seed + self._end) % 2**32)
                rows = next(self._rows)
            self._held.update((at, row) for at, row in enumerate(rows, self._end) if at >= self._start)
            self._end += len(rows)
        return self._held[index]

    def release(self, start: int) -> None:
        """No row before `start` will be asked for again."""
        self._start, self._held = start, {at: row for at, row in self._held.items() if at >= start}

    def _endless(self) -> Iterator[list[Any]]:
        last: list[Any] = []
        for epoch in count():
            getattr(self._loader.dataset, "set_epoch", lambda _: None)(epoch)
            before = self._end
            for last in self._loader:
                yield last
            if self._end == before:
                if not last or self._length - self._end >= self._loader.batch_size * rank_and_count()[1]:
                    raise ValueError("The train data set's stream has no rows, or cannot be read a second time.")
                yield last  # to fill the run's last batch


def numbered(loader: Any, batches: int | None, seed: int, accelerator: Any) -> Any:
    """A map-style loader with each process's next `batches` of the stream. Every process reads all of it."""
    processes, dispatched = rank_and_count()[1], isinstance(loader, DataLoaderDispatcher)
    if batches is None or loader.batch_size is None or hasattr(loader.dataset, "__len__"):
        raise Unsupported("PDD chooses among a stream's rows only with max_steps, a batch size, and no __len__.")
    if processes > 1 and not (dispatched and accelerator):
        raise Unsupported("On several processes, PDD chooses among a stream's rows only with dispatch_batches=True.")
    length = batches * loader.batch_size * (1 if getattr(loader, "split_batches", False) else processes)
    if length > _MOST_ROWS:
        raise Unsupported(f"PDD chooses among at most {_MOST_ROWS:,} rows of a stream, and this run has {length:,}.")
    rows = DataLoader(StreamRows(loader, length, seed), loader.batch_size, collate_fn=loader.collate_fn)
    return accelerator.prepare(rows) if accelerator else rows
