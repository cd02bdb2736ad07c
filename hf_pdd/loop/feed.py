"""Serving rounds from the user's own train loader: its data set, sampler, collator and workers."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import gather_object, send_to_device
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Sampler
from transformers import TrainingArguments

from .batches import Geometry, Round
from .fetch import Fetched, Fetcher, Ticket

_WORKER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def refuse_streams(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or (dataset is not None and not hasattr(dataset, "__len__")):
        raise ValueError(
            "PDD picks rows by number, which a streaming (iterable) data set does not allow. Load it without "
            "streaming=True, or give it __len__ and __getitem__."
        )


class _Tickets(Sampler[Ticket]):
    """The batches that this process has yet to fetch."""

    def __init__(self) -> None:
        self.rows, self.epoch, self.seed = np.empty(0, np.int32), 0, 0
        self.spans: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[Ticket]:
        for start, stop in self.spans:
            yield Ticket(self.rows[start:stop].tolist(), start, self.epoch, (self.seed + start) % 2**32)

    def __len__(self) -> int:
        return len(self.spans)


def _as_is(fetched: Any) -> Any:
    return fetched


class Feed:
    """Stands in for the train loader during a round. It reads no batch ahead, so a checkpoint's RNG state is true."""

    def __init__(self, loader: Any, accelerator: Accelerator, args: TrainingArguments, keys: list[str]) -> None:
        prepared = isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
        if not prepared and getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
            raise TypeError(
                f"PDD cannot choose the rows of a {type(loader).__name__}, which has its own way to iterate. Return "
                "a torch DataLoader from get_train_dataloader, and do the extra work in its collate_fn."
            )
        refuse_streams(loader.dataset)
        self.source, self.accelerator = loader, accelerator
        self.device = accelerator.device if prepared else None

        takes_lists = loader.batch_sampler is None
        batcher = loader.sampler if takes_lists else loader.batch_sampler
        processes = accelerator.num_processes
        sharded = isinstance(batcher, BatchSamplerShard)
        split = (sharded or isinstance(loader, DataLoaderDispatcher)) and accelerator.split_batches
        # A loader that accelerate has not sharded yields this process's share only.
        self.local = not isinstance(loader, DataLoaderDispatcher) and not (sharded and batcher.num_processes > 1)
        self.batcher = batcher.batch_sampler if sharded else batcher
        self.uniform = type(self.batcher) is BatchSampler
        self.split = processes if split else 1
        self.geometry = Geometry(
            batch_size=(self.batcher.batch_size if self.uniform else args.train_batch_size) // self.split,
            processes=processes,
            accumulation=args.gradient_accumulation_steps,
            drop_last=self.uniform and self.batcher.drop_last,
        )

        self.fetcher = Fetcher(loader.dataset, loader.collate_fn, takes_lists, keys, loader.worker_init_fn)
        self.served: deque[Fetched] = deque()
        self._tickets = _Tickets()
        self._loader = DataLoader(
            self.fetcher,
            batch_size=None,
            sampler=self._tickets,
            collate_fn=_as_is,
            worker_init_fn=self.fetcher.init_worker,
            generator=torch.Generator(),
            **{option: getattr(loader, option) for option in _WORKER_OPTIONS},
        )

    @property
    def generators(self) -> list[torch.Generator]:
        """The loader's own random generators, which Trainer's checkpoints leave out."""
        owners = self.source, self.batcher, getattr(self.batcher, "sampler", None)
        return [found for owner in owners if isinstance(found := getattr(owner, "generator", None), torch.Generator)]

    @property
    def shuffles(self) -> bool:
        """Whether an epoch is every row once, in an order that means nothing."""
        sampler: Any = self.batcher.sampler if self.uniform else None
        if type(sampler) not in (RandomSampler, SeedableRandomSampler) or (self.local and self.geometry.processes > 1):
            return False
        return not sampler.replacement and len(sampler) == len(self.fetcher.dataset)

    def draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """This epoch of a full run: its rows in order, and its batches' sizes. The same on every process."""
        for owner in (self.source, self.batcher):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        if epoch == 0 or not self.source.persistent_workers:
            # A DataLoader draws one seed as it starts; so do we, to stay on Trainer's random sequence.
            torch.empty((), dtype=torch.int64).random_(generator=self.source.generator)

        if self.uniform:
            rows, size = np.fromiter(self.batcher.sampler, np.int32), self.geometry.batch_size
            sizes = np.diff(np.append(np.arange(0, len(rows), size), len(rows)))
        else:
            batches = list(self.batcher)
            if np.ndim(batches[0]) != 1:
                raise TypeError("PDD cannot choose among ready-made batches. Give the DataLoader a batch_size.")
            rows = np.concatenate(batches).astype(np.int32)
            sizes = np.array([len(part) for batch in batches for part in np.array_split(batch, self.split)])
        if self.geometry.processes == 1:
            return rows, sizes

        drawn = gather_object([(rows, sizes)] if self.local or self.accelerator.is_main_process else [])
        # Take the processes' batches in turn, so that each gets its own back while nothing is dropped.
        turn_of_row = np.concatenate([np.repeat(np.arange(len(sizes)), sizes) for _, sizes in drawn])
        turn_of_batch = np.concatenate([np.arange(len(sizes)) for _, sizes in drawn])
        rows, sizes = (np.concatenate(parts) for parts in zip(*drawn, strict=True))
        return rows[np.argsort(turn_of_row, kind="stable")], sizes[np.argsort(turn_of_batch, kind="stable")]

    def load(self, round_: Round, epoch: int, seed: int) -> None:
        """Serve what remains of `round_` next."""
        self.served.clear()
        self.fetcher.set_epoch(epoch)
        self._tickets.rows, self._tickets.epoch = round_.rows, epoch
        self._tickets.spans = round_.remaining(self.geometry, self.accelerator.process_index)
        self._tickets.seed = int(np.random.SeedSequence([seed, epoch, round_.offset]).generate_state(1)[0])

    def close(self) -> None:
        """Stop persistent workers now. Left to the garbage collector, each takes five seconds to give up."""
        del self._loader

    def __len__(self) -> int:
        return len(self._tickets)

    def __iter__(self) -> Iterator[Any]:
        for fetched in self._loader:
            # The model never sees row numbers: they wait here for the step that takes this batch.
            self.served.append(fetched._replace(batch=None))
            if self.device is None or self.device.type == "cpu":
                yield fetched.batch
            else:
                yield send_to_device(fetched.batch, self.device, non_blocking=self.accelerator.non_blocking)
