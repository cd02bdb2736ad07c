"""The source of rows: which ones a full run would train on, as the user's own sampler draws them."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from ..errors import Unsupported
from ..introspect.labels import label_digest
from .batches import BatchLayout, cut
from .processes import gather, rank_and_count
from .stream import StreamRows


def check_loader(loader: Any) -> None:
    prepared = isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
    if not prepared and getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        raise Unsupported(
            f"PDD cannot choose the rows of a {type(loader).__name__}, which has its own way to iterate. Use a "
            "plain torch DataLoader, and do the extra work in its collate_fn."
        )


class Source:
    """Reads a `DataLoader`'s sampler. `batch_size` stands in where a batch sampler has no fixed one."""

    def __init__(self, loader: Any, keys: list[str], accumulation: int, batch_size: int | None) -> None:
        self.loader, self.keys, self.num_rows = loader, keys, len(loader.dataset)
        self.epoch_batches, self.streams = len(loader), isinstance(loader.dataset, StreamRows)
        self.device: torch.device | None = None
        if isinstance(loader, DataLoaderShard | DataLoaderDispatcher):
            self.device = getattr(loader, "device", None) or loader.state.device

        batcher = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.rank, processes = rank_and_count()
        sharded = isinstance(batcher, BatchSamplerShard)
        self.split = processes if getattr(batcher if sharded else loader, "split_batches", False) else 1
        # A loader that accelerate has not sharded yields this process's share only.
        self.local = not isinstance(loader, DataLoaderDispatcher) and not (sharded and batcher.num_processes > 1)
        self.batcher = batcher.batch_sampler if sharded else batcher
        self.uniform = type(self.batcher) is BatchSampler
        size = self.batcher.batch_size if self.uniform else batch_size or -(-self.num_rows // len(self.batcher))
        self.layout = BatchLayout(size // self.split, processes, accumulation, self.uniform and self.batcher.drop_last)

    @cached_property
    def digest(self) -> str | None:
        return "stream" if self.streams else label_digest(self.loader.dataset, self.keys)

    def release(self, start: int) -> None:
        """The rows of the epoch before `start` are done with."""
        if self.streams:
            self.loader.dataset.release(start)

    @property
    def generators(self) -> list[torch.Generator]:
        """The loader's own random generators, which Trainer's checkpoints leave out."""
        owners = self.loader, self.batcher, getattr(self.batcher, "sampler", None)
        return [found for owner in owners if isinstance(found := getattr(owner, "generator", None), torch.Generator)]

    @property
    def shuffles(self) -> bool:
        """Whether an epoch is every row once, in an order that means nothing."""
        sampler: Any = self.batcher.sampler if self.uniform else None
        if type(sampler) not in (RandomSampler, SeedableRandomSampler) or (self.local and self.layout.processes > 1):
            return False
        return not sampler.replacement and len(sampler) == self.num_rows

    @property
    def any_order(self) -> bool:
        """Whether a window's rows may change places."""
        return self.shuffles or self.streams

    def draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """This epoch of a full run: its rows in order, and its batches' sizes. The same on every process."""
        if (length := len(self.loader.dataset)) != self.num_rows:
            raise ValueError(
                f"The train data set went from {self.num_rows} to {length} rows during training. PDD remembers rows "
                "by number, so keep the data set fixed and let a sampler choose from it."
            )
        for owner in (self.loader, self.batcher):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        if epoch == 0 or not self.loader.persistent_workers:
            # A DataLoader draws one seed as it starts; so do we, to stay on Trainer's random sequence.
            torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)

        if self.uniform:
            rows = np.fromiter(self.batcher.sampler, np.int32)
            sizes = np.array(cut(len(rows), self.layout.batch_size))
        else:
            batches = list(self.batcher)
            if np.ndim(batches[0]) != 1:
                raise TypeError("PDD cannot choose among ready-made batches. Give the DataLoader a batch_size.")
            rows = np.concatenate(batches).astype(np.int32)
            sizes = np.array([len(part) for batch in batches for part in np.array_split(batch, self.split)])
        if self.layout.processes == 1:
            return rows, sizes

        drawn = [part for part in gather((rows, sizes) if self.local or self.rank == 0 else None) if part]
        # Take the processes' batches in turn, so that each gets its own back while nothing is dropped.
        turn_of_row = np.concatenate([np.repeat(np.arange(len(sizes)), sizes) for _, sizes in drawn])
        turn_of_batch = np.concatenate([np.arange(len(sizes)) for _, sizes in drawn])
        rows, sizes = (np.concatenate(parts) for parts in zip(*drawn, strict=True))
        return rows[np.argsort(turn_of_row, kind="stable")], sizes[np.argsort(turn_of_batch, kind="stable")]
